// What an agent was told, what it said, and the tools that it called.

import { numberParam, withParams } from "./address.js";
import { h } from "./dom.js";
import { icon, pageLinks } from "./parts.js";
import { read } from "./server.js";

/** @param {AgentStep} step */
function stepRow({ index, kind, title, gist, text, state, exit_code, arguments: given = {} }) {
  if (kind !== "call") {
    const line = h("div.line", {}, h("strong", {}, title), h("span.sub", {}, gist));
    return h("li.step", { key: index, class: kind }, line, text && h("p.words", {}, text));
  }
  const parts = [...Object.entries(given), ...(text ? [["result", text]] : [])];
  return h(
    "li.step.call",
    { key: index },
    h(
      "details",
      {},
      h(
        "summary",
        { "data-row": true },
        state && icon(state),
        h("span.tag", {}, title),
        h("code", {}, gist),
        exit_code ? h("span.trouble", {}, `exit\u00a0${exit_code}`) : null,
      ),
      parts.map(([name, value]) => [h("span.sub", {}, name), h("pre.text", {}, value)]),
    ),
  );
}

/**
 * A page of an agent's steps: the latest, or those from the address's `step` on.
 * @param {Requests["turns"]} name
 */
export function turnsPanel(name) {
  /** @type {StepsAnswer & {start?: number}} */
  let page = { steps: [], size: 0, stamp: "" };
  const link = (/** @type {string} */ label, /** @type {number | null} */ step) =>
    h("a.button", { href: withParams({ step }) }, label);
  return async () => {
    const start = numberParam("step");
    const answer = await read("turns", { ...name, start, unless: start === page.start ? page.stamp : "" });
    if (!("unchanged" in answer)) page = { ...answer, start };
    const { steps, size } = page;
    const first = steps[0]?.index ?? start ?? 0;
    return () => [
      pageLinks(
        first > 0 && link("Earlier", Math.max(0, first - size)),
        start !== undefined && [steps.length === size && link("Later", first + size), link("Latest", null)],
      ),
      steps.length ? h("ol.rows.turns", { "aria-label": "Turns" }, steps.map(stepRow)) : h("p.none", {}, "No turns."),
    ];
  };
}
