// One run: its questions, its jobs on a timeline, and a fleet's budget, channel and changes.

import { runActions, serviceCard } from "./actions.js";
import { addressOf, go, numberParam, param, withParams } from "./address.js";
import { changeStrip, changesPanel } from "./changes.js";
import { h } from "./dom.js";
import { ago, clock, counted, dollars, duration, isLive, stateWord, timeTaken } from "./format.js";
import {
  banner,
  facts,
  folderLink,
  pageLinks,
  pager,
  searchBox,
  serverTrouble,
  settlement,
  tabs,
  tally,
  title,
} from "./parts.js";
import { questionList } from "./questions.js";
import { read } from "./server.js";
import { timeline } from "./timeline.js";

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

/** @param {RunAnswer} answer */
function overview({ run, now }) {
  const { cost_cap: cap, ends_at: end, started_at: start } = run;
  const money = Math.max(0, (cap ?? 0) - (run.cost_usd ?? 0));
  return facts([
    ["Run", h("code", {}, run.run_id)],
    ["Started", h("span", { title: new Date(start * 1000).toLocaleString() }, ago(start, now))],
    ["Time", timeTaken(run)],
    ["Fleet", run.fleet && `${run.fleet}, ${counted(run.round ?? 0, "round")}`],
    ["Cost", run.cost_usd !== undefined && dollars(run.cost_usd)],
    ["Folder", run.cwd && folderLink(run.cwd)],
    ["Isolation", run.isolation !== "none" && run.isolation],
    ["Branch", run.branch && h("code", {}, run.branch)],
    ["Budget", cap && gauge("Budget left", money, cap, `${dollars(money)} left of ${dollars(cap)}`)],
    ["Deadline", end && gauge("Time left", end - now, end - start, `${duration(end - now)} left`)],
    ["Now", run.activity],
  ]);
}

/** @param {RunRow} run */
function jobCount(run) {
  return Object.values(run.counts).reduce((sum, count) => sum + count, 0);
}

/** @param {RunAnswer} answer */
function jobList({ run, jobs, paging, now }) {
  const all = { state: "", shownAs: "", count: jobCount(run) };
  const filters = [all, ...tally(run).filter(({ state }) => state !== "abandoned")].map(({ state, shownAs, count }) => {
    const look = { "data-state": shownAs || null, "aria-current": state === param("state") && "true" };
    const label = state ? `${count.toLocaleString()} ${stateWord(shownAs)}` : `All ${count.toLocaleString()}`;
    return h("a.chip", { key: state, href: withParams({ state, page: null }), ...look }, label);
  });
  return [
    h("div.toolbar", {}, h("nav.chips", { "aria-label": "Jobs by state" }, filters), searchBox("Find a job")),
    pager(paging),
    jobs.length ? timeline(run, jobs, now) : h("p.none", {}, all.count ? "No job matches." : "No job has begun."),
  ];
}

/** @param {string} run */
async function channelPanel(run) {
  const { events, more } = await read("channel", { run, last: numberParam("last") ?? CHANNEL_LINES });
  const lines = events.map(({ at, kind, sender, text }) => {
    const about = h("div.line", {}, h("strong", {}, sender), h("span.tag", {}, kind), h("span.sub", {}, clock(at)));
    // The fences are there for models.
    return h("li.step", { key: `${at} ${kind} ${sender}` }, about, h("pre", {}, text.replace(/\n`{3,}$/gm, "")));
  });
  return () => [
    more && pageLinks(h("a.button", { href: withParams({ last: events.length + CHANNEL_LINES }) }, "Earlier")),
    events.length ? h("ol.rows", { "aria-label": "Channel" }, lines) : h("p.none", {}, "Nothing has been said yet."),
  ];
}

/**
 * @param {RunAnswer} answer
 * @param {import("./dom.js").Child} questions
 */
function summary(answer, questions) {
  const { run } = answer;
  const canCompare = !run.fleet && run.isolation !== "none" && jobCount(run) > 1;
  const compare = canCompare && h("a.button", { href: `${addressOf(run.run_id)}/compare` }, "Compare");
  const unseen = isLive(run) ? (run.counts.blocked ?? 0) - run.questions.length : 0;
  const warnings = run.warnings.map((warning) => h("p", {}, warning));
  return [
    title(run.title, [compare, runActions(run)], run.shown_as),
    questions,
    unseen > 0 && banner("blocked", `${counted(unseen, "more job")} waiting for you`),
    overview(answer),
    serverTrouble(run) || (run.settlement && run.state !== "done" && settlement(run.state, run.settlement)),
    answer.services.map((job) => serviceCard(run, job)),
    answer.changes && changeStrip(answer.changes),
    warnings.length > 0 &&
      h(
        "details.warnings",
        { "data-state": "stopped" },
        h("summary", {}, counted(warnings.length, "warning")),
        warnings,
      ),
    run.fleet &&
      tabs(param("tab"), {
        "": "Rounds",
        channel: "Channel",
        result: run.result !== null && "Result",
        changes: answer.changes !== null && "Changes",
      }),
  ];
}

/** @type {(run: string) => import("./page.js").View} */
export const runView = (id) => {
  /** @type {Record<string, import("./parts.js").Panel>} */
  const panels = {
    channel: () => channelPanel(id),
    changes: changesPanel({ run: id, job: null, attempt: numberParam("attempt") }),
  };
  const loadQuestions = questionList();
  return async () => {
    const tab = param("tab");
    const chosen = { state: param("state"), find: tab ? "" : param("find"), page: numberParam("page") };
    const answer = await read("run", { run: id, ...chosen });
    const { run } = answer;
    // A filter that no job fits any more, as after a rerun, gives way to all.
    if (chosen.state === param("state") && chosen.state && !run.counts[chosen.state])
      go(withParams({ state: null }), true);
    const questions = await loadQuestions(run.questions, answer);
    const plain = () => (tab === "result" ? h("pre.text", {}, run.result) : jobList(answer));
    const panel = Object.hasOwn(panels, tab) ? await panels[tab]() : plain;
    const body = () => [summary(answer, questions()), h("div", { key: tab }, panel())];
    return {
      title: `${stateWord(run.shown_as)}: ${run.title}`,
      answer,
      trail: [["Runs", "#/"]],
      live: isLive(run),
      body,
    };
  };
};
