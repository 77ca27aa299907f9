// Pieces that several views use.

import { h } from "./dom.js";
import { ago, counted, dollars, timeTaken } from "./format.js";

/** @import { Run, RunRow } from "./shapes.d.ts" */
/** @import { Child } from "./dom.js" */
/** @import { Connection } from "./connection.js" */

/** @type {Record<string, string>} */
const WORDS = { blocked: "waiting for you", dead: "server gone" };
const STATES = ["blocked", "failed", "stopped", "abandoned", "running", "queued", "done"];

/** @param {string} state */
export function stateWord(state) {
  return WORDS[state] ?? state;
}

/** @param {string} state */
export function icon(state) {
  return h("span.icon", { "data-state": state, role: "img", "aria-label": stateWord(state), title: stateWord(state) });
}

/**
 * @param {string} state
 * @param {string} title
 * @param {Child} actions
 */
export function heading(state, title, actions) {
  return h(
    "div.heading",
    {},
    h("h1", { tabindex: -1 }, title),
    h("span.badge", { "data-state": state }, h("span.icon", { "aria-hidden": "true" }), stateWord(state)),
    h("div.actions", {}, actions),
  );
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

/** @param {RunRow} run */
export function jobCount(run) {
  return Object.values(run.counts).reduce((sum, count) => sum + count, 0);
}

/**
 * @param {Run} run
 * @param {number} now
 * @returns {[string, Child][]}
 */
export function runFacts(run, now) {
  return [
    ["Run", h("code", {}, run.id)],
    ["Started", h("span", { title: new Date(run.startedAt * 1000).toLocaleString() }, ago(run.startedAt, now))],
    ["Time", timeTaken(run, now)],
    ["Fleet", run.fleet && `${run.fleet}, ${counted(run.round ?? 0, "round")}`],
    ["Cost", run.cost !== null && dollars(run.cost)],
    ["Folder", run.cwd && h("code", {}, run.cwd)],
    ["Isolation", run.isolation !== "none" && run.isolation],
    ["Branch", run.branch && h("code", {}, run.branch)],
  ];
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
 * @param {Connection} connection
 * @param {string} current
 * @param {([string, string] | false)[]} choices The parameter and the name of each.
 */
export function tabs(connection, current, choices) {
  const links = choices.map(
    (choice) =>
      choice &&
      h(
        "a",
        {
          href: connection.address({ tab: choice[0], at: null, find: null }),
          "aria-current": choice[0] === current && "page",
        },
        choice[1],
      ),
  );
  return h("nav.tabs", { "aria-label": "Parts of this view" }, links);
}

/**
 * Its words go into the address as `find`.
 * @param {Connection} connection
 * @param {string} label
 * @param {(event: KeyboardEvent) => void} [onkeydown]
 */
export function searchBox(connection, label, onkeydown) {
  return h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    maxlength: 200,
    value: connection.text("find"),
    onkeydown,
    oninput: (/** @type {{target: HTMLInputElement}} */ { target }) =>
      connection.go(connection.address({ find: target.value, page: null, before: null, at: null }), true),
  });
}

/** @param {{added: number, removed: number}} patch */
export function lineCounts({ added, removed }) {
  return h("span.line-counts", {}, h("span.plus", {}, `+${added}`), " ", h("span.minus", {}, `−${removed}`));
}
