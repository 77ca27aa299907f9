// One run: its questions, its jobs on a timeline, and a fleet's budget, channel and changes.

import { questionCard, runActions } from "./actions.js";
import { Changes } from "./changes.js";
import { h } from "./dom.js";
import { addressOf, clock, counted, dollars, duration, isLive } from "./format.js";
import {
  banner,
  facts,
  heading,
  jobCount,
  runFacts,
  searchBox,
  serverTrouble,
  settlement,
  stateWord,
  tabs,
  tally,
} from "./parts.js";
import { timeline } from "./timeline.js";

/** @import { Answers, Run } from "./shapes.d.ts" */
/** @import { Connection, Shown } from "./connection.js" */

const CHANNEL_LINES = 100;

/**
 * @param {string} name
 * @param {number} left
 * @param {number} whole
 * @param {string} words
 */
function gauge(name, left, whole, words) {
  const meter = h("meter", { "aria-label": name, max: whole, low: whole / 5, optimum: whole, value: left });
  return h("span.gauge", {}, words, meter);
}

/**
 * @param {Run} run
 * @param {number} now
 */
function overview(run, now) {
  const { costCap, endsAt } = run;
  const money = Math.max(0, (costCap ?? 0) - (run.cost ?? 0));
  return facts([
    ...runFacts(run, now),
    ["Budget", costCap ? gauge("Budget left", money, costCap, `${dollars(money)} left of ${dollars(costCap)}`) : null],
    [
      "Deadline",
      endsAt ? gauge("Time left", endsAt - now, endsAt - run.startedAt, `${duration(endsAt - now)} left`) : null,
    ],
    ["Now", run.activity],
  ]);
}

/** A run. */
export class RunView {
  /** @type {Answers["run"] | null} */
  #answer = null;
  /** @type {Answers["channel"]} */
  #channel = { events: [], more: false };

  /**
   * @param {Connection} connection
   * @param {string} run
   */
  constructor(connection, run) {
    this.connection = connection;
    this.run = run;
    this.changes = new Changes(connection, { run, what: "diff" });
  }

  get #tab() {
    return this.connection.text("tab");
  }

  async refresh() {
    const { connection, run } = this;
    const chosen = { state: connection.text("state"), find: this.#tab ? "" : connection.text("find") };
    this.#answer = await connection.read("run", { run, ...chosen, page: connection.number("page") });
    if (this.#tab === "channel") {
      this.#channel = await connection.read("channel", { run, last: connection.number("last") ?? CHANNEL_LINES });
    } else if (this.#tab === "changes") await this.changes.refresh();
  }

  /** @returns {Shown | null} */
  draw() {
    const answer = this.#answer;
    if (!answer) return null;
    const { connection } = this;
    const { run, now } = answer;
    const canCompare = !run.fleet && run.isolation !== "none" && jobCount(run) > 1;
    const unseen = isLive(run) ? (run.counts.blocked ?? 0) - run.questions.length : 0;
    const body = [
      heading(run.state, run.title, [
        canCompare && h("a.button", { href: `${addressOf(run.id)}/compare` }, "Compare"),
        runActions(connection, run),
      ]),
      overview(run, now),
      serverTrouble(run),
      run.settlement && run.state !== "done" && settlement(run.state, run.settlement),
      run.questions.map((question) => questionCard(connection, run.id, question, answer.mayApprove)),
      unseen > 0 && banner("blocked", `${counted(unseen, "more job")} waiting for you`),
      run.warnings.length > 0 &&
        h(
          "details.warnings",
          { "data-state": "stopped" },
          h("summary", {}, counted(run.warnings.length, "warning")),
          run.warnings.map((warning) => h("p", {}, warning)),
        ),
      run.fleet &&
        tabs(connection, this.#tab, [
          ["", "Rounds"],
          ["channel", "Channel"],
          run.result !== null && ["result", "Result"],
          run.hasDiff && ["changes", "Changes"],
        ]),
      h("div", { key: this.#tab }, this.#panel(answer)),
    ];
    const title = `${stateWord(run.state)}: ${run.title}`;
    return { title, trail: [["Runs", "#/"]], live: isLive(run), storeProblem: answer.storeProblem, body };
  }

  /** @param {Answers["run"]} answer */
  #panel(answer) {
    if (this.#tab === "channel") return this.#messages();
    if (this.#tab === "result") return h("pre.text", {}, answer.run.result);
    return this.#tab === "changes" ? this.changes.draw() : this.#jobs(answer);
  }

  /** @param {Answers["run"]} answer */
  #jobs({ run, jobs, paging, now }) {
    const { connection } = this;
    const all = { state: "", shownAs: "", count: jobCount(run) };
    const filters = [all, ...tally(run).filter(({ state }) => state !== "abandoned")].map(({ state, shownAs, count }) =>
      h(
        "a.chip",
        {
          key: state,
          href: connection.address({ state, page: null }),
          "data-state": shownAs || null,
          "aria-current": state === connection.text("state") && "true",
        },
        state ? `${count.toLocaleString()} ${stateWord(shownAs)}` : `All ${count.toLocaleString()}`,
      ),
    );
    const { page, pages, size, total } = paging;
    const turn = (/** @type {string} */ label, /** @type {number} */ to) =>
      h("a.button", { href: connection.address({ page: to || null }), "aria-disabled": String(to === page) }, label);
    const range = [page * size + 1, page * size + jobs.length].map((number) => number.toLocaleString()).join("–");
    return [
      h(
        "div.toolbar",
        {},
        h("nav.chips", { "aria-label": "Jobs by state" }, filters),
        searchBox(connection, "Find a job"),
      ),
      pages > 1 &&
        h(
          "nav.pages",
          { "aria-label": "Pages" },
          h("span", {}, `${range} of ${total.toLocaleString()}`),
          turn("First", 0),
          turn("Previous", Math.max(0, page - 1)),
          turn("Next", Math.min(pages - 1, page + 1)),
          turn("Last", pages - 1),
        ),
      jobs.length ? timeline(run, jobs, now) : h("p.none", {}, all.count ? "No job matches." : "No job has begun."),
    ];
  }

  #messages() {
    const { events, more } = this.#channel;
    const earlier = this.connection.address({ last: events.length + CHANNEL_LINES });
    const lines = events.map(({ at, kind, sender, text }) =>
      h(
        "li.step",
        { key: `${at} ${kind} ${sender}` },
        h("div.line", {}, h("strong", {}, sender), h("span.tag", {}, kind), h("span.sub", {}, clock(at))),
        // The fences are there for models.
        h("pre", {}, text.replace(/\n`{3,}$/gm, "")),
      ),
    );
    return [
      more && h("nav.pages", {}, h("a.button", { href: earlier }, "Earlier")),
      events.length ? h("ol.rows", { "aria-label": "Channel" }, lines) : h("p.none", {}, "Nothing has been said yet."),
    ];
  }
}
