// Every server's runs, with what needs a person first.

import { addressOf, numberParam, param, withParams } from "./address.js";
import { h } from "./dom.js";
import { ago, counted, dollars, isLive, stateWord, timeTaken } from "./format.js";
import { blank, icon, pageLinks, progress, searchBox, tally, title } from "./parts.js";
import { questionList } from "./questions.js";
import { read } from "./server.js";

/** @param {RunRow} run */
function groupOf(run) {
  if (run.questions.length || run.shown_as === "dead" || run.liveness === "stalled") return "Needs you";
  return isLive(run) ? "Running" : "Ended";
}

/**
 * @param {RunRow} run
 * @param {Circumstances} answer
 */
function row(run, { now }) {
  const counts = tally(run).map(({ shownAs, count }) => `${count.toLocaleString()} ${stateWord(shownAs)}`);
  const about = [run.run_id, run.fleet && `${run.fleet}, round ${run.round ?? 0}`, run.cwd?.split("/").at(-1)];
  const trouble = { dead: "its server is gone", stalled: "its server is stalled" }[run.liveness];
  const sub = h("span.sub", {}, trouble && h("span.trouble", {}, `${trouble} · `), about.filter(Boolean).join(" · "));
  const spent = h("span", {}, timeTaken(run), run.cost_usd ? ` · ${dollars(run.cost_usd)}` : "");
  const link = h(
    "a.row.run",
    { href: addressOf(run.run_id), "data-row": true },
    icon(run.questions.length ? "blocked" : run.shown_as),
    h("span.what", {}, h("span.name", {}, run.title), sub),
    h("span.how", {}, progress(run), h("span.sub", {}, counts.join(", "))),
    h("span.when", {}, spent, h("span.sub", {}, ago(run.started_at, now))),
  );
  return h("li", { key: run.run_id }, link);
}

/** @param {RunsAnswer} answer */
function list(answer) {
  const groups = ["Needs you", "Running", "Ended"].map((name) => {
    const rows = answer.runs.filter((run) => groupOf(run) === name).map((run) => row(run, answer));
    return rows.length > 0 && h("section", { "aria-label": name }, h("h2", {}, name), h("ul.rows", {}, rows));
  });
  return [
    answer.unapplied > 0 &&
      h(
        "p",
        {},
        h("a", { href: "#/changes?state=unapplied" }, `${counted(answer.unapplied, "change set")} not applied yet`),
      ),
    groups,
    answer.runs.length === 0 && h("p.none", {}, "No run matches."),
    pageLinks(
      param("before") && h("a.button", { href: withParams({ before: null }) }, "Newest"),
      answer.older !== null && h("a.button", { href: withParams({ before: answer.older }) }, "Older"),
    ),
  ];
}

/** @type {() => import("./page.js").View} */
export const runsView = () => {
  const loadQuestions = questionList();
  return async () => {
    const [find, before] = [param("find"), numberParam("before")];
    const answer = await read("runs", { find, before });
    const questions = await loadQuestions(
      answer.runs.flatMap((run) => run.questions),
      answer,
    );
    const needing = answer.runs.filter((run) => groupOf(run) === "Needs you").length;
    const hint = "A run appears here the moment a model or a terminal starts one. Try ";
    const empty = blank("No runs yet", hint, h("code", {}, "mur-mcp jobs 'echo hello'"), ".");
    const body = () =>
      answer.runs.length || find || before
        ? [title("Runs", searchBox("Find a run")), questions(), list(answer)]
        : empty;
    return { title: needing ? `(${needing}) Runs` : "Runs", answer, trail: [], live: answer.runs.some(isLive), body };
  };
};
