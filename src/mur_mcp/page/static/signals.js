// How any part tells the page that what is on show is out of date.

export const signals = new EventTarget();

/** Draws again from the last answers. */
export function redraw() {
  signals.dispatchEvent(new Event("redraw"));
}

/** Asks the server again, too. */
export function refresh() {
  signals.dispatchEvent(new Event("refresh"));
}
