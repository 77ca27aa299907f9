// Buttons that act, and the dialogs that some of them open. A request is fixed when its button is drawn, or
// its dialog opened, so it names what was on show then.

import { h } from "./dom.js";
import { notify } from "./notices.js";
import { attempt, isActing } from "./server.js";
import { redraw } from "./signals.js";

/**
 * @typedef {object} Confirmation
 * @property {string} title
 * @property {import("./dom.js").Child} body
 * @property {string} label
 * @property {(dialog: Element) => ActionRequest} request
 * @property {string | null} [error]
 */

// Longer than it takes to notice a change and hold back a click.
const HELD_MS = 800;

/** @type {WeakMap<Element, number>} */
const heldUntil = new WeakMap();
/** @type {Confirmation | null} */
let asked = null;

/** @param {Element} element */
function hold(element) {
  heldUntil.set(element, performance.now() + HELD_MS);
  setTimeout(redraw, HELD_MS + 10);
}

/**
 * A button that acts at once takes no click for a moment after `draw` has made or moved it.
 * @param {() => void} draw
 */
export function drawSteadily(draw) {
  const places = () =>
    [...document.querySelectorAll(".at-once")].map((element) => ({ element, box: element.getBoundingClientRect() }));
  const before = places();
  draw();
  for (const { element, box } of places()) {
    const was = before.find((place) => place.element === element)?.box;
    if (!was || Math.hypot(box.x - was.x, box.y - was.y) > 2) hold(element);
  }
  for (const element of document.querySelectorAll(".action")) {
    element.ariaDisabled = String(isActing() || performance.now() < (heldUntil.get(element) ?? 0));
  }
}

// A host moves its frame when it changes its size.
window.addEventListener("resize", () => {
  document.querySelectorAll(".at-once").forEach(hold);
  redraw();
});

/**
 * @param {string} label
 * @param {(button: HTMLElement) => unknown} press
 * @param {string} look Its classes: "primary", and "at-once" if no dialog comes between.
 */
export function button(label, press, look) {
  // The second click of a double one could land on something that nobody has read.
  const onclick = (/** @type {MouseEvent & {currentTarget: HTMLElement}} */ { detail, currentTarget }) =>
    detail < 2 && currentTarget.ariaDisabled !== "true" && press(currentTarget);
  return h("button.action", { key: label, class: look, onclick }, label);
}

/** @param {Confirmation} confirmation */
export function dialogButton(confirmation, look = "") {
  const open = () => {
    asked = { ...confirmation };
    redraw();
  };
  return button(`${confirmation.label}…`, open, look);
}

/**
 * @param {Element | null} within
 * @param {string} name
 */
export function typed(within, name) {
  return /** @type {HTMLInputElement | null} */ (within?.querySelector(`[name=${name}]`))?.value || undefined;
}

/** @param {(field: HTMLInputElement) => unknown} submit On Enter. Shift-Enter starts a new line. */
export function onEnter(submit) {
  return (/** @type {KeyboardEvent & {target: HTMLInputElement}} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit(event.target);
  };
}

export function closeDialog() {
  asked = null;
}

/** A host's frame may forbid forms and confirm(), but not a dialog element. An error leaves it open as it was. */
export function dialog() {
  const open = asked;
  if (!open) return null;
  const drawn = (/** @type {HTMLDialogElement} */ element) => element.open || element.showModal();
  const close = () => {
    if (asked === open) closeDialog();
    redraw();
  };
  const confirm = async (/** @type {Element} */ pressed) => {
    open.error = await attempt(open.request(pressed.closest("dialog") ?? pressed));
    if (!open.error) close();
    else if (asked === open) redraw();
    else notify("failed", open.error);
  };
  return h(
    "dialog",
    { "aria-label": open.title, drawn, oncancel: close },
    h("h2", {}, open.title),
    open.body,
    open.error && h("p.error", { role: "alert" }, open.error),
    h("div.actions", {}, h("button", { onclick: close }, "Back"), button(open.label, confirm, "primary")),
  );
}
