// Isolated jobs side by side: how each ended, which files it changed, and how.

import { applyButton } from "./actions.js";
import { h } from "./dom.js";
import { addressOf, dollars, isLive, jobName, latest, timeTaken } from "./format.js";
import { logLine } from "./log-lines.js";
import { icon, lineCounts, stateWord } from "./parts.js";

/** @import { Answers, JobRow, LogWindow } from "./shapes.d.ts" */
/** @import { Connection, Shown } from "./connection.js" */
/** @import { Child } from "./dom.js" */

/** @param {Answers["compare"]} answer */
function pathsOf({ changes }) {
  return [...new Set(changes.flatMap(({ files }) => files.map(({ path }) => path)))].sort();
}

/**
 * @param {Answers["compare"]} answer
 * @param {string} path
 */
function patchesTo({ changes }, path) {
  return changes.map(({ files }) => files.find((patch) => patch.path === path));
}

/** A comparison. The address holds the `jobs`, and the `file` whose patches are shown. */
export class CompareView {
  /** @type {Answers["compare"] | null} */
  #answer = null;
  #path = "";
  /** @type {Map<string, LogWindow>} By the patch's digest. */
  #patches = new Map();

  /**
   * @param {Connection} connection
   * @param {string} run
   */
  constructor(connection, run) {
    this.connection = connection;
    this.run = run;
  }

  async refresh() {
    const { connection, run } = this;
    const jobs = [
      ...new Set(
        connection
          .text("jobs")
          .match(/\d{1,9}/g)
          ?.map(Number),
      ),
    ];
    const answer = await connection.read("compare", { run, jobs });
    const path = connection.text("file") || pathsOf(answer)[0];
    const patches = new Map();
    for (const [index, patch] of patchesTo(answer, path).entries()) {
      if (!patch || patches.has(patch.digest)) continue;
      const { digest, start, end } = patch;
      const where = { run, job: answer.jobs[index].job, what: "diff", start, end };
      patches.set(digest, this.#patches.get(digest) ?? (await connection.read("log", where)));
    }
    [this.#answer, this.#path, this.#patches] = [answer, path, patches];
  }

  /** @returns {Shown | null} */
  draw() {
    const answer = this.#answer;
    if (!answer) return null;
    const { run, storeProblem } = answer;
    const body = [
      h("div.heading", {}, h("h1", { tabindex: -1 }, "Compare changes")),
      answer.jobs.length
        ? [this.#choices(answer), this.#table(answer), this.#path && this.#sideBySide(answer)]
        : h("p.none", {}, "No isolated job of this run has ended yet."),
    ];
    return {
      title: `Compare: ${run.title}`,
      trail: [
        ["Runs", "#/"],
        [run.id, addressOf(run.id)],
      ],
      live: isLive(run),
      storeProblem,
      body,
    };
  }

  /** @param {Answers["compare"]} answer */
  #choices({ jobs, choices, most }) {
    const chosen = jobs.map(({ job }) => job);
    const boxes = choices.map((choice) => {
      const checked = chosen.includes(choice.job);
      const others = checked
        ? chosen.filter((job) => job !== choice.job)
        : [...chosen, choice.job].sort((a, b) => a - b);
      const onchange = () => this.connection.go(this.connection.address({ jobs: others.join("-") }), true);
      const disabled = others.length === 0 || others.length > most;
      return h(
        "label.chip",
        { key: choice.job },
        h("input", { type: "checkbox", checked, disabled, onchange }),
        jobName(choice),
      );
    });
    return h("div.chips", { role: "group", "aria-label": "Jobs to compare" }, boxes);
  }

  /** @param {Answers["compare"]} answer */
  #table(answer) {
    const { connection } = this;
    const { run, jobs, now } = answer;
    const row = (/** @type {Child} */ name, /** @type {(job: JobRow, index: number) => Child} */ cell) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, name),
        jobs.map((job, index) => h("td", { key: job.job }, cell(job, index))),
      );
    const files = pathsOf(answer).map((path) => {
      const patches = patchesTo(answer, path);
      const props = {
        href: connection.address({ file: path }),
        "data-row": true,
        "aria-current": path === this.#path && "true",
      };
      return row(h("a", props, h("code", {}, path)), (_, index) => {
        const patch = patches[index];
        const twin = patches.findIndex((other) => other?.digest === patch?.digest);
        if (!patch) return h("span.sub", {}, "–");
        return [lineCounts(patch), twin < index && h("span.sub", {}, ` same as ${jobName(jobs[twin])}`)];
      });
    });
    const names = jobs.map((job) =>
      h("th", { scope: "col" }, h("a", { href: addressOf(run.id, job.job), title: job.summary }, jobName(job))),
    );
    return h(
      "div.comparison",
      {},
      h(
        "table",
        {},
        h("thead", {}, h("tr", {}, h("td", {}), names)),
        h(
          "tbody",
          {},
          row("Ended", (job) => h("span.line", {}, icon(latest(job).state), stateWord(latest(job).state))),
          row("Time", (job) => timeTaken(latest(job), now)),
          run.cost !== null && row("Cost", (job) => dollars(job.cost)),
          files,
          answer.changes.some(({ more }) => more) &&
            row("Further files", (_, index) => answer.changes[index].more && "not listed"),
          row("", (job) => applyButton(connection, run, job) ?? h("span.sub", {}, job.diffstat)),
        ),
      ),
    );
  }

  /** @param {Answers["compare"]} answer */
  #sideBySide(answer) {
    const columns = patchesTo(answer, this.#path).map((patch, index) => {
      const [job, window] = [answer.jobs[index], patch && this.#patches.get(patch.digest)];
      const whole = patch && `${addressOf(this.run, job.job)}?tab=changes&at=${patch.start}`;
      return h(
        "section.log",
        { key: job.job, "aria-label": `Patch of ${jobName(job)}` },
        h("div.toolbar", {}, h("strong", {}, jobName(job)), patch && lineCounts(patch)),
        h(
          "div.log-lines",
          { tabindex: 0 },
          window?.lines.map((line) => logLine(line, { isDiff: true })) ?? h("p.none", {}, "Not changed."),
          patch &&
            window &&
            window.end - window.start < patch.end - patch.start &&
            h("p.none", {}, h("a", { href: whole }, "Read the rest")),
        ),
      );
    });
    return [h("h2.path", {}, this.#path), h("div.side-by-side", {}, columns)];
  }
}
