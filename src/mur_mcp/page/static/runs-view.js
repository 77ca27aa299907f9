// Every server's runs, with what needs a person first.

import { questionCard } from "./actions.js";
import { h } from "./dom.js";
import { addressOf, ago, dollars, isLive, timeTaken } from "./format.js";
import { blank, icon, progress, searchBox, stateWord, tally } from "./parts.js";

/** @import { Answers, RunRow } from "./shapes.d.ts" */
/** @import { Connection } from "./connection.js" */

/** @param {RunRow} run */
function groupOf(run) {
  if (run.questions.length || run.state === "dead" || run.liveness === "stalled") return "Needs you";
  return isLive(run) ? "Running" : "Ended";
}

/** The list of runs. */
export class RunsView {
  /** @type {Answers["runs"] | null} */
  #answer = null;
  #narrowed = false;

  /** @param {Connection} connection */
  constructor(connection) {
    this.connection = connection;
  }

  async refresh() {
    const [find, before] = [this.connection.text("find"), this.connection.number("before")];
    this.#answer = await this.connection.read("runs", { find, before });
    this.#narrowed = Boolean(find || before);
  }

  draw() {
    const answer = this.#answer;
    if (!answer) return null;
    const needing = answer.runs.filter((run) => groupOf(run) === "Needs you").length;
    const empty = blank(
      "No runs yet",
      "A run appears here the moment a model or a terminal starts one. Try ",
      h("code", {}, "mur-mcp jobs 'echo hello'"),
      ".",
    );
    return {
      title: needing ? `(${needing}) Runs` : "Runs",
      trail: [],
      live: answer.runs.some(isLive),
      storeProblem: answer.storeProblem,
      body: answer.runs.length || this.#narrowed ? this.#list(answer) : empty,
    };
  }

  /** @param {Answers["runs"]} answer */
  #list(answer) {
    const { connection } = this;
    const groups = ["Needs you", "Running", "Ended"].map((name) => {
      const runs = answer.runs.filter((run) => groupOf(run) === name);
      const rows = runs.map((run) => this.#row(run, answer));
      return runs.length > 0 && h("section", { "aria-label": name }, h("h2", {}, name), h("ul.rows", {}, rows));
    });
    return [
      h(
        "div.heading",
        {},
        h("h1", { tabindex: -1 }, "Runs"),
        h("div.actions", {}, searchBox(connection, "Find a run")),
      ),
      groups,
      answer.runs.length === 0 && h("p.none", {}, "No run matches."),
      h(
        "nav.pages",
        { "aria-label": "Pages" },
        connection.text("before") && h("a.button", { href: connection.address({ before: null }) }, "Newest"),
        answer.older !== null && h("a.button", { href: connection.address({ before: answer.older }) }, "Older"),
      ),
    ];
  }

  /**
   * @param {RunRow} run
   * @param {Answers["runs"]} answer
   */
  #row(run, { now, mayApprove }) {
    const state = run.questions.length ? "blocked" : run.state;
    const counts = tally(run).map(({ shownAs, count }) => `${count.toLocaleString()} ${stateWord(shownAs)}`);
    const about = [run.id, run.fleet && `${run.fleet}, round ${run.round ?? 0}`, run.cwd?.split("/").at(-1)];
    const trouble =
      run.liveness === "dead" ? "its server is gone" : run.liveness === "stalled" && "its server is stalled";
    return h(
      "li",
      { key: run.id },
      h(
        "a.row.run",
        { href: addressOf(run.id), "data-row": true },
        icon(state),
        h(
          "span.what",
          {},
          h("span.name", {}, run.title),
          h("span.sub", {}, trouble && h("span.trouble", {}, `${trouble} · `), about.filter(Boolean).join(" · ")),
        ),
        h("span.how", {}, progress(run), h("span.sub", {}, counts.join(", "))),
        h(
          "span.when",
          {},
          h("span", {}, timeTaken(run, now), run.cost ? ` · ${dollars(run.cost)}` : ""),
          h("span.sub", {}, ago(run.startedAt, now)),
        ),
      ),
      run.questions.map((question) => questionCard(this.connection, run.id, question, mayApprove)),
    );
  }
}
