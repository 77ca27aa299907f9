// Pieces that several views use.

import { go, param, withParams } from "./address.js";
import { h } from "./dom.js";
import { stateWord } from "./format.js";

/** @import { Child } from "./dom.js" */

/** @typedef {() => Promise<() => Child>} Panel A tab of a view: asks the server, and says how to draw its answer. */

const STATES = ["blocked", "failed", "stopped", "abandoned", "running", "queued", "done"];

/** @param {string} state */
export function icon(state) {
  return h("span.icon", { "data-state": state, role: "img", "aria-label": stateWord(state), title: stateWord(state) });
}

/** @param {string} state */
export function badge(state) {
  return h("span.badge", { "data-state": state }, h("span.icon", { "aria-hidden": "true" }), stateWord(state));
}

/**
 * @param {string} words
 * @param {Child} [actions]
 * @param {string} [state]
 */
export function title(words, actions, state) {
  return h("div.heading", {}, h("h1", { tabindex: -1 }, words), state && badge(state), h("div.actions", {}, actions));
}

/**
 * A link that sets one parameter of the address.
 * @param {string} name
 * @param {string} value
 * @param {Child[]} label
 */
export function chip(name, value, ...label) {
  const href = withParams({ [name]: value, page: null, before: null });
  return h("a.chip", { key: value, href, "aria-current": value === param(name) && "true" }, label);
}

/** @param {string} folder It leads to the changes of the project that it is in. */
export function folderLink(folder) {
  return h("a", { href: `#/changes?${new URLSearchParams({ project: folder })}` }, h("code", {}, folder));
}

/** @param {Paging} paging */
export function pager({ page, pages, first, last, total }) {
  const turns = { First: 0, Previous: Math.max(0, page - 1), Next: Math.min(pages - 1, page + 1), Last: pages - 1 };
  const links = Object.entries(turns).map(([label, to]) =>
    h("a.button", { href: withParams({ page: to || null }), "aria-disabled": String(to === page) }, label),
  );
  const [from, to, all] = [first, last, total].map((number) => number.toLocaleString());
  return pages > 1 && pageLinks(h("span", {}, `${from}–${to} of ${all}`), links);
}

/**
 * @param {string} state
 * @param {string} title
 * @param {Child[]} body
 */
export function banner(state, title, ...body) {
  return h("div.banner", { "data-state": state }, h("strong", {}, title), h("div", {}, body));
}

/**
 * @param {string} title
 * @param {Child[]} body
 */
export function blank(title, ...body) {
  return h("div.blank", {}, h("h1", { tabindex: -1 }, title), h("p", {}, body));
}

/** @param {[string, Child][]} pairs One without a value is left out. */
export function facts(pairs) {
  return h(
    "dl.facts",
    {},
    pairs.map(([name, value]) => (value ? h("div", {}, h("dt", {}, name), h("dd", {}, value)) : null)),
  );
}

/**
 * @param {RunRow} run
 * @returns {{state: string, shownAs: string, count: number}[]}
 */
export function tally({ counts, liveness }) {
  return STATES.filter((state) => counts[state]).map((state) => ({
    state,
    shownAs: liveness === "dead" && ["running", "blocked"].includes(state) ? "dead" : state,
    count: counts[state],
  }));
}

/** @param {RunRow} run */
export function progress(run) {
  const parts = tally(run).map(({ shownAs, count }) =>
    h("span", { "data-state": shownAs, style: { flexGrow: count } }),
  );
  return h("span.progress", { "aria-hidden": "true" }, parts);
}

/** @param {Child[]} links */
export function pageLinks(...links) {
  return h("nav.pages", { "aria-label": "Pages" }, links);
}

/** @param {RunRow} run */
export function serverTrouble({ liveness, pid }) {
  if (liveness === "stalled") {
    return banner("stopped", "Its server is stalled", `Process ${pid} is alive, but has stopped reporting.`);
  }
  const what = `Process ${pid} ended without settling this run, so nothing is running and output may be incomplete.`;
  return liveness === "dead" && banner("dead", "Its server is gone", `${what} Resume keeps the finished jobs.`);
}

/**
 * A card reads "✗ what happened · what to do".
 * @param {string} state
 * @param {string} card
 * @param {Child[]} more
 */
export function settlement(state, card, ...more) {
  const [what, ...remedy] = card.replace(/^[✓✗⚠] /, "").split(" · ");
  return banner(state, what, remedy.length > 0 && h("p", {}, remedy.join(" · ")), more);
}

/**
 * @param {string} current
 * @param {Record<string, string | false>} choices The name of each, by its parameter.
 */
export function tabs(current, choices) {
  const links = Object.entries(choices).map(([tab, name]) => {
    const href = withParams({ tab, at: null, find: null, page: null });
    return name && h("a", { href, "aria-current": tab === current && "page" }, name);
  });
  return h("nav.tabs", { "aria-label": "Parts of this view" }, links);
}

/**
 * Its words go into the address as `find`.
 * @param {string} label
 * @param {(event: KeyboardEvent) => void} [onkeydown]
 */
export function searchBox(label, onkeydown) {
  return h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    maxlength: 200,
    value: param("find"),
    onkeydown,
    oninput: (/** @type {{target: HTMLInputElement}} */ { target }) =>
      go(withParams({ find: target.value, page: null, before: null, at: null }), true),
  });
}

/** @param {FileRow} file */
export function fileChange({ how, added, removed }) {
  const counts = added + removed > 0 && [h("span.plus", {}, `+${added}`), " ", h("span.minus", {}, `−${removed}`)];
  return h("span.file-change", {}, how && h("span.sub", {}, how), how && counts && " ", counts);
}

/** @param {GrantRow} grant */
export function grantLine({ kind, value, opens }) {
  return h("span", {}, h("span.tag", {}, kind), " ", h("code", {}, value), " ", h("span.sub", {}, opens));
}
