// What an agent was told, what it said, and the tools that it called.

import { h } from "./dom.js";
import { icon } from "./parts.js";

/** @import { Step } from "./shapes.d.ts" */
/** @import { Connection } from "./connection.js" */

/** @param {Step} step */
function stepRow({ index, kind, title, gist, text, state, arguments: given = {} }) {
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
      h("summary", { "data-row": true }, state && icon(state), h("span.tag", {}, title), h("code", {}, gist)),
      parts.map(([name, value]) => [h("span.sub", {}, name), h("pre.text", {}, value)]),
    ),
  );
}

/** A page of an agent's steps: the latest, or those from the address's `step` on. */
export class Turns {
  #page = { steps: /** @type {Step[]} */ ([]), size: 0, stamp: "" };
  /** @type {number | undefined} */
  #start;

  /**
   * @param {Connection} connection
   * @param {{run: string, job: number}} names
   */
  constructor(connection, names) {
    this.connection = connection;
    this.names = names;
  }

  async refresh() {
    const start = this.connection.number("step");
    const unless = start === this.#start ? this.#page.stamp : "";
    const page = await this.connection.read("turns", { ...this.names, start, unless });
    if (!("unchanged" in page)) this.#page = page;
    this.#start = start;
  }

  draw() {
    const { steps, size } = this.#page;
    const first = steps[0]?.index ?? this.#start ?? 0;
    const link = (/** @type {string} */ label, /** @type {number | null} */ step) =>
      h("a.button", { href: this.connection.address({ step }) }, label);
    return [
      h(
        "nav.pages",
        { "aria-label": "Pages" },
        first > 0 && link("Earlier", Math.max(0, first - size)),
        this.#start !== undefined && [steps.length === size && link("Later", first + size), link("Latest", null)],
      ),
      steps.length ? h("ol.rows.turns", { "aria-label": "Turns" }, steps.map(stepRow)) : h("p.none", {}, "No turns."),
    ];
  }
}
