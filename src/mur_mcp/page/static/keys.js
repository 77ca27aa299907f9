// Shortcuts. Each only moves the focus or presses something that Tab also reaches.

import { h } from "./dom.js";

/** @param {string} selector */
function all(selector) {
  return /** @type {HTMLElement[]} */ ([...document.querySelectorAll(selector)]);
}

/** @param {number} step */
function moveAmongRows(step) {
  const rows = all("[data-row]");
  const current = rows.findIndex((row) => row.contains(document.activeElement));
  rows[Math.max(0, current + step)]?.focus();
}

/** @type {Record<string, () => void>} */
const SHORTCUTS = {
  j: () => moveAmongRows(1),
  k: () => moveAmongRows(-1),
  "/": () => all("input[type=search]")[0]?.focus(),
  f: () => all("[data-follow]")[0]?.click(),
  u: () => all(".trail a").at(-1)?.click(),
};

export function obeyKeys() {
  document.addEventListener("keydown", (event) => {
    const { target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || !(target instanceof HTMLElement)) return;
    if (target.closest("dialog")) return;
    if (target.matches("input:not([type=checkbox]), textarea")) {
      if (event.key === "Escape") target.blur();
    } else if (Object.hasOwn(SHORTCUTS, event.key)) {
      event.preventDefault();
      SHORTCUTS[event.key]();
    }
  });
}

export function keyHelp() {
  const help = [
    ["j k", "move"],
    ["Enter", "open"],
    ["u", "up"],
    ["/", "search"],
    ["f", "follow"],
  ];
  return h(
    "footer.keys",
    {},
    help.map(([keys, meaning]) => h("span", {}, h("kbd", {}, keys), ` ${meaning}`)),
  );
}
