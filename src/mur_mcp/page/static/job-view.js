// One job: how it ended and what to do, then its output, turns, changes and trace.

import { jobActions, questionCard, terminalInput } from "./actions.js";
import { Changes } from "./changes.js";
import { h } from "./dom.js";
import { addressOf, bytes, dollars, duration, isLive, jobName, latest, timeTaken } from "./format.js";
import { LogPane } from "./log-pane.js";
import { banner, facts, heading, icon, serverTrouble, settlement, stateWord, tabs } from "./parts.js";
import { Turns } from "./turns.js";

/** @import { Answers, Attempt, Job } from "./shapes.d.ts" */
/** @import { Connection, Shown } from "./connection.js" */

/** A job. */
export class JobView {
  /** @type {Answers["job"] | null} */
  #answer = null;
  /** @type {{key: string, content: LogPane | Changes | Turns} | null} */
  #panel = null;

  /**
   * @param {Connection} connection
   * @param {string} run
   * @param {number} job
   */
  constructor(connection, run, job) {
    this.connection = connection;
    this.names = { run, job };
  }

  async refresh() {
    const answer = await this.connection.read("job", this.names);
    const [tab, { attempt }] = [this.#tab(answer.job), this.#attempt(answer.job)];
    const key = `${tab} ${attempt}`;
    const panel = this.#panel?.key === key ? this.#panel : { key, content: this.#content(tab, attempt) };
    await panel.content.refresh();
    this.#answer = answer;
    this.#panel = panel;
  }

  /** @returns {Shown | null} */
  draw() {
    const answer = this.#answer;
    if (!answer || !this.#panel) return null;
    const { connection } = this;
    const { run, job, now } = answer;
    const [attempt, { state }] = [this.#attempt(job), latest(job)];
    const body = [
      heading(state, jobName(job), jobActions(connection, run, job)),
      h("pre.text.task", { tabindex: 0, "aria-label": "Task" }, job.task),
      this.#attempts(job, attempt, now),
      this.#facts(job, attempt, now),
      state === "dead" && serverTrouble(run),
      job.question && questionCard(connection, run.id, job.question, answer.mayApprove),
      this.#ending(job, attempt),
      attempt.facts.note && banner("stopped", "Note", attempt.facts.note),
      tabs(connection, this.#tab(job), [
        job.isAgent && ["turns", "Turns"],
        ["output", "Output"],
        job.hasDiff && ["changes", "Changes"],
        ["trace", "Trace"],
      ]),
      h("div", { key: this.#panel.key }, this.#panel.content.draw()),
      job.terminal && ["running", "ready"].includes(state) && terminalInput(connection, run.id, job.job),
    ];
    return {
      title: `${stateWord(state)}: ${jobName(job)}`,
      trail: [
        ["Runs", "#/"],
        [run.id, addressOf(run.id)],
      ],
      live: isLive(run),
      storeProblem: answer.storeProblem,
      body,
    };
  }

  /** @param {Job} job */
  #tab(job) {
    return this.connection.text("tab") || (job.isAgent ? "turns" : "output");
  }

  /** @param {Job} job */
  #attempt(job) {
    return job.attempts.find(({ attempt }) => attempt === this.connection.number("attempt")) ?? latest(job);
  }

  /**
   * @param {string} tab
   * @param {number} attempt
   */
  #content(tab, attempt) {
    const { connection, names } = this;
    if (tab === "turns") return new Turns(connection, names);
    if (tab === "changes") return new Changes(connection, { ...names, attempt, what: "diff" });
    return new LogPane(connection, { ...names, attempt, what: tab === "trace" ? "trace" : "output" });
  }

  /**
   * @param {Job} job
   * @param {Attempt} shown
   * @param {number} now
   */
  #attempts(job, shown, now) {
    const links = job.attempts.map((attempt) =>
      h(
        "a.chip",
        {
          href: this.connection.address({ attempt: attempt === latest(job) ? null : attempt.attempt, at: null }),
          "aria-current": attempt === shown && "true",
        },
        icon(attempt.state),
        `Attempt ${attempt.attempt}`,
        h("span.sub", {}, timeTaken(attempt, now)),
      ),
    );
    return links.length > 1 && h("nav.chips", { "aria-label": "Attempts" }, links);
  }

  /**
   * @param {Job} job
   * @param {Attempt} attempt
   * @param {number} now
   */
  #facts(job, attempt, now) {
    const noted = attempt.facts;
    const leaders = job.leaders.map(({ name, job: number }, index) => [
      index > 0 && ", ",
      h("a", { href: addressOf(this.names.run, number) }, name),
    ]);
    return facts([
      ["Capsule", job.agent],
      ["Time", timeTaken(attempt, now)],
      ["Deadline", job.endsAt ? `in ${duration(job.endsAt - now)}` : null],
      ["Exit code", attempt.exitCode?.toString()],
      ["CPU", noted.cpu_seconds ? duration(noted.cpu_seconds) : null],
      ["Peak memory", noted.peak_memory_bytes ? bytes(noted.peak_memory_bytes) : null],
      ["Cost", job.cost ? dollars(job.cost) : null],
      ["Turns", job.turns],
      ["After", leaders.length > 0 && leaders],
      ["Ready when", job.service && h("code", {}, job.service)],
      ["Address", noted.url && h("code", {}, noted.url)],
      ["Folder", job.cwd && h("code", {}, job.cwd)],
      ["Branch", job.branch && h("code", {}, job.branch)],
      ["Waiting for", !attempt.endedAt && noted.activity],
      ["Flaky", noted.flaky && "it passed only on a retry"],
      ["Refused calls", noted.refused_calls?.join("; ")],
      ["Denied hosts", noted.denied_hosts?.join(", ")],
      ["Processes left behind, and killed", noted.killed_leftovers],
      ["Ignored files", noted.ignored],
    ]);
  }

  /**
   * @param {Job} job
   * @param {Attempt} attempt
   */
  #ending(job, attempt) {
    const advice = attempt === latest(job) && job.advice;
    if (!attempt.settlement || (attempt.state === "done" && !advice)) return null;
    const errors = attempt.facts.first_errors?.map(({ offset, line }) =>
      h("a.first-error", { href: this.connection.address({ tab: "output", at: offset, find: null }) }, line),
    );
    // A card cuts a long error short.
    const error =
      attempt === latest(job) && job.error && job.error.length > attempt.settlement.length + 40 && job.error;
    return settlement(
      attempt.state,
      attempt.settlement,
      error && h("p", {}, error),
      advice && h("p", {}, advice),
      errors,
    );
  }
}
