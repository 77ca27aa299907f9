// Isolated jobs side by side: how each ended, which files it changed, and how.

import { addressOf, go, numberParam, param, trailTo, withParams } from "./address.js";
import { changeButtons, changesAddress } from "./changes.js";
import { h } from "./dom.js";
import { dollars, duration, isLive, jobName, stateWord } from "./format.js";
import { logLine } from "./log-lines.js";
import { badge, fileChange, icon, pager, title } from "./parts.js";
import { read } from "./server.js";

/** @import { Child } from "./dom.js" */

/** @param {CompareAnswer} answer */
function choiceBoxes({ columns, choices, most }) {
  const chosen = columns.map(({ attempt }) => attempt.job);
  const boxes = choices.map((choice) => {
    const checked = chosen.includes(choice.job);
    const others = checked ? chosen.filter((job) => job !== choice.job) : [...chosen, choice.job].sort((a, b) => a - b);
    const onchange = () => go(withParams({ jobs: others.join("-"), page: null }), true);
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

/** @param {CompareAnswer} answer */
function table({ run, columns, files, shown }) {
  const row = (/** @type {Child} */ name, /** @type {(column: CompareColumn, index: number) => Child} */ cell) => {
    const cells = columns.map((column, index) => h("td", { key: column.attempt.job }, cell(column, index)));
    return h("tr", {}, h("th", { scope: "row" }, name), cells);
  };
  const fileRows = files.map(({ key, path, cells }) => {
    const link = { href: withParams({ file: key }), "data-row": true, "aria-current": key === shown?.key && "true" };
    return row(h("a", link, h("code", {}, path)), (_, index) => {
      const file = cells[index];
      const twin = cells.findIndex((other) => other?.digest === file?.digest);
      if (!file) return h("span.sub", {}, "–");
      return [fileChange(file), twin < index && h("span.sub", {}, ` same as ${jobName(columns[twin].attempt)}`)];
    });
  });
  const names = columns.map(({ set, attempt }) =>
    h(
      "th",
      { scope: "col" },
      h("a", { href: addressOf(run.run_id, attempt.job), title: set.summary }, jobName(attempt)),
    ),
  );
  const rows = [
    row("Ended", ({ attempt }) => h("span.line", {}, icon(attempt.shown_as), stateWord(attempt.shown_as))),
    row("Time", ({ attempt }) => duration(attempt.seconds ?? 0)),
    run.cost_usd !== undefined && row("Cost", ({ attempt }) => dollars(attempt.cost_usd ?? 0)),
    row("Changes", ({ set }) => (set.state ? h("div.actions", {}, badge(set.state), changeButtons(set)) : "none")),
    fileRows,
  ];
  return h("div.comparison", {}, h("table", {}, h("thead", {}, h("tr", {}, h("td", {}), names)), h("tbody", {}, rows)));
}

/**
 * @param {CompareColumn} column
 * @param {FileRow | null} file
 */
async function patchOf({ set, attempt }, file) {
  const name = { run: set.run_id, job: set.job, attempt: set.attempt };
  const window = file && (await read("log", { ...name, what: "diff", file: file.key, start: 0 }));
  const [lines, cut] = window && "lines" in window ? [window.lines, window.end < window.size] : [[], false];
  const rest = `${changesAddress(set)}&${new URLSearchParams({ file: file?.key ?? "" })}`;
  return h(
    "section.log",
    { key: attempt.job, "aria-label": `Patch of ${jobName(attempt)}` },
    h("div.toolbar", {}, h("strong", {}, jobName(attempt)), file && fileChange(file)),
    h(
      "div.log-lines",
      { tabindex: 0 },
      file ? lines.map((line) => logLine(line, { isDiff: true })) : h("p.none", {}, "Not changed."),
      cut && h("p.none", {}, h("a", { href: rest }, "Read the rest")),
    ),
  );
}

/**
 * The address holds the `jobs`, the `page` of files, and the `file` whose patches are shown.
 * @type {(run: string) => import("./page.js").View}
 */
export const compareView = (run) => {
  /** @type {{key: string, drawn: Child}} */
  let patches = { key: "", drawn: null };
  return async () => {
    const jobs = [...new Set(param("jobs").match(/\d{1,9}/g))].map(Number);
    const answer = await read("compare", { run, jobs, page: numberParam("page"), file: param("file") });
    const { columns, shown } = answer;
    const key = JSON.stringify([shown, columns.map(({ set }) => set.id)]);
    if (key !== patches.key) {
      const sides = await Promise.all(shown?.cells.map((file, index) => patchOf(columns[index], file)) ?? []);
      patches = { key, drawn: shown && [h("h2.path", {}, shown.path), h("div.side-by-side", {}, sides)] };
    }
    const { drawn } = patches;
    const body = () => [
      title("Compare changes"),
      columns.length
        ? [choiceBoxes(answer), pager(answer.paging), table(answer), drawn]
        : h("p.none", {}, "No isolated job of this run has ended yet."),
    ];
    return { title: `Compare: ${answer.run.title}`, answer, trail: trailTo(run), live: isLive(answer.run), body };
  };
};
