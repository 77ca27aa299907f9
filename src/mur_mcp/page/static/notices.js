// The results of actions. Errors and warnings stay until they are dismissed.

import { h } from "./dom.js";
import { redraw } from "./signals.js";

const NOTICE_MS = 8000;

/** @type {{key: number, state: string, lines: string[]}[]} */
let shown = [];
let made = 0;

/** @param {number} key */
function dismiss(key) {
  shown = shown.filter((notice) => notice.key !== key);
  redraw();
}

/**
 * @param {"done" | "stopped" | "failed"} state
 * @param {string[]} lines
 */
export function notify(state, ...lines) {
  const key = ++made;
  shown = [...shown.slice(-2), { key, state, lines }];
  if (state === "done") setTimeout(() => dismiss(key), NOTICE_MS);
  redraw();
}

export function notices() {
  const cards = shown.map(({ key, state, lines }) => {
    const close = h("button.quiet", { "aria-label": "Dismiss", onclick: () => dismiss(key) }, "×");
    return h("div.notice", { key, "data-state": state }, h("p", {}, lines.join("\n")), close);
  });
  return h("div.notices", { role: "status" }, cards);
}
