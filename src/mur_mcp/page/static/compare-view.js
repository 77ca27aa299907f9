// Isolated jobs side by side: how each ended, which files it changed, and how.

import { applyButton } from "./actions.js";
import { addressOf, go, param, withParams } from "./address.js";
import { h } from "./dom.js";
import { dollars, isLive, jobName, latest, stateWord, timeTaken } from "./format.js";
import { logLine } from "./log-lines.js";
import { icon, lineCounts, trailTo } from "./parts.js";
import { read } from "./server.js";

/** @import { Child } from "./dom.js" */

/** @param {CompareAnswer} answer */
function pathsOf({ changes }) {
  return [...new Set(changes.flatMap(({ files }) => files.map(({ path }) => path)))].sort();
}

/**
 * @param {CompareAnswer} answer
 * @param {string} path
 */
function patchesTo({ changes }, path) {
  return changes.map(({ files }) => files.find((patch) => patch.path === path));
}

/** @param {CompareAnswer} answer */
function choiceBoxes({ jobs, choices, most }) {
  const chosen = jobs.map(({ job }) => job);
  const boxes = choices.map((choice) => {
    const checked = chosen.includes(choice.job);
    const others = checked ? chosen.filter((job) => job !== choice.job) : [...chosen, choice.job].sort((a, b) => a - b);
    const onchange = () => go(withParams({ jobs: others.join("-") }), true);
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

/**
 * @param {CompareAnswer} answer
 * @param {string} chosen
 */
function table(answer, chosen) {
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
      href: withParams({ file: path }),
      "data-row": true,
      "aria-current": path === chosen && "true",
    };
    return row(h("a", props, h("code", {}, path)), (_, index) => {
      const patch = patches[index];
      const twin = patches.findIndex((other) => other?.digest === patch?.digest);
      if (!patch) return h("span.sub", {}, "–");
      return [lineCounts(patch), twin < index && h("span.sub", {}, ` same as ${jobName(jobs[twin])}`)];
    });
  });
  const names = jobs.map((job) =>
    h("th", { scope: "col" }, h("a", { href: addressOf(run.run_id, job.job), title: job.summary }, jobName(job))),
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
        row("Ended", (job) => h("span.line", {}, icon(latest(job).shown_as), stateWord(latest(job).shown_as))),
        row("Time", (job) => timeTaken(latest(job), now)),
        run.cost_usd !== undefined && row("Cost", (job) => dollars(latest(job).cost_usd ?? 0)),
        files,
        answer.changes.some(({ more }) => more) &&
          row("Further files", (_, index) => answer.changes[index].more && "not listed"),
        row("", (job) => applyButton(run, job) ?? h("span.sub", {}, latest(job).diffstat)),
      ),
    ),
  );
}

/**
 * @param {CompareAnswer} answer
 * @param {string} path
 * @param {Map<string, LogWindow>} windows
 */
function sideBySide(answer, path, windows) {
  const columns = patchesTo(answer, path).map((patch, index) => {
    const [job, window] = [answer.jobs[index], patch && windows.get(patch.digest)];
    const whole = patch && `${addressOf(answer.run.run_id, job.job)}?tab=changes&at=${patch.start}`;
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
  return [h("h2.path", {}, path), h("div.side-by-side", {}, columns)];
}

/**
 * The address holds the `jobs`, and the `file` whose patches are shown.
 * @type {(run: string) => import("./page.js").View}
 */
export const compareView = (run) => async () => {
  const jobs = [...new Set(param("jobs").match(/\d{1,9}/g))].map(Number);
  const answer = await read("compare", { run, jobs });
  const path = param("file") || pathsOf(answer)[0];
  const windows = new Map();
  for (const [index, patch] of patchesTo(answer, path).entries()) {
    if (!patch || windows.has(patch.digest)) continue;
    const { digest, start, end } = patch;
    windows.set(digest, await read("log", { run, job: answer.jobs[index].job, what: "diff", start, end }));
  }
  const body = () => [
    h("div.heading", {}, h("h1", { tabindex: -1 }, "Compare changes")),
    answer.jobs.length
      ? [choiceBoxes(answer), table(answer, path), path && sideBySide(answer, path, windows)]
      : h("p.none", {}, "No isolated job of this run has ended yet."),
  ];
  return { title: `Compare: ${answer.run.title}`, answer, trail: trailTo(run), live: isLive(answer.run), body };
};
