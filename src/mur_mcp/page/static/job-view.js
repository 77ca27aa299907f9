// One job: how it ended and what to do, then its output, turns, changes and trace.

import { jobActions, serviceCard, terminalInput } from "./actions.js";
import { addressOf, numberParam, param, trailTo, withParams } from "./address.js";
import { changeStrip, changesPanel } from "./changes.js";
import { h } from "./dom.js";
import { bytes, dollars, duration, isLive, jobName, latest, stateWord, timeTaken } from "./format.js";
import { logPanel } from "./log-pane.js";
import { banner, facts, folderLink, icon, serverTrouble, settlement, tabs, title } from "./parts.js";
import { questionList } from "./questions.js";
import { read } from "./server.js";
import { turnsPanel } from "./turns.js";

/** @type {(answer: JobAnswer, shown: AttemptRow) => import("./dom.js").Child} */
const attemptLinks = ({ job }, shown) => {
  const links = job.attempts.map((attempt) => {
    const href = withParams({
      attempt: attempt === latest(job) ? null : attempt.attempt,
      at: null,
      file: null,
      page: null,
      step: null,
    });
    const label = [icon(attempt.shown_as), `Attempt ${attempt.attempt}`, h("span.sub", {}, timeTaken(attempt))];
    return h("a.chip", { href, "aria-current": attempt === shown && "true" }, label);
  });
  return links.length > 1 && h("nav.chips", { "aria-label": "Attempts" }, links);
};

/**
 * @param {JobAnswer} answer
 * @param {AttemptRow} attempt
 */
function overview({ job }, attempt) {
  const leaders = job.leaders.map((leader, index) => [
    index > 0 && ", ",
    h("a", { href: addressOf(leader.run_id, leader.job) }, jobName(leader)),
  ]);
  return facts([
    ["Capsule", attempt.agent],
    ["Time", timeTaken(attempt)],
    ["Deadline", attempt.seconds_left && `in ${duration(attempt.seconds_left)}`],
    ["Exit code", attempt.exit_code?.toString()],
    ["CPU", attempt.cpu_seconds && duration(attempt.cpu_seconds)],
    ["Peak memory", attempt.peak_memory_bytes && bytes(attempt.peak_memory_bytes)],
    ["Cost", attempt.cost_usd && dollars(attempt.cost_usd)],
    ["Turns", attempt.turns || null],
    ["After", leaders.length > 0 && leaders],
    ["Ready when", job.service && h("code", {}, job.service)],
    ["Folder", job.cwd && folderLink(job.cwd)],
    ["Branch", attempt.branch && h("code", {}, attempt.branch)],
    ["Waiting for", attempt.activity],
    ["Flaky", attempt.flaky && "it passed only on a retry"],
    ["Refused calls", attempt.refused_calls?.join("; ")],
    ["Denied hosts", attempt.denied_hosts?.join(", ")],
    ["Processes left behind, and killed", attempt.killed_leftovers],
    ["Ignored files", attempt.ignored],
  ]);
}

/** @param {AttemptRow} attempt */
function ending({ state, shown_as, settlement: card, advice, error, first_errors }) {
  if (!card || (state === "done" && !advice)) return null;
  const errors = first_errors?.map(({ offset, line }) =>
    h("a.first-error", { href: withParams({ tab: "output", at: offset, find: null }) }, line),
  );
  // A card cuts a long error short.
  const whole = error && error.length > card.length + 40 && h("p", {}, error);
  return settlement(shown_as, card, whole, advice && h("p", {}, advice), errors);
}

/**
 * @param {string} tab
 * @param {{run: string, job: number, attempt: number}} name
 */
function panelFor(tab, name) {
  if (tab === "turns") return turnsPanel(name);
  if (tab === "changes") return changesPanel(name);
  return logPanel({ ...name, what: tab === "trace" ? "trace" : "output" });
}

/** @type {(run: string, job: number) => import("./page.js").View} */
export const jobView = (id, number) => {
  /** @type {{key: string, load: import("./parts.js").Panel} | undefined} */
  let panel;
  const loadQuestions = questionList();
  return async () => {
    const answer = await read("job", { run: id, job: number });
    const { run, job } = answer;
    const tab = param("tab") || (job.is_agent ? "turns" : "output");
    const attempt = job.attempts.find((each) => each.attempt === numberParam("attempt")) ?? latest(job);
    const [key, state] = [`${tab} ${attempt.attempt}`, latest(job).shown_as];
    if (panel?.key !== key) panel = { key, load: panelFor(tab, { run: id, job: number, attempt: attempt.attempt }) };
    const drawPanel = await panel.load();
    const questions = await loadQuestions(job.question ? [job.question] : [], answer);
    const changes = job.changes.find((set) => set.attempt === attempt.attempt);
    const body = () => [
      title(jobName(job), jobActions(answer), state),
      questions(),
      h("pre.text.task", { tabindex: 0, "aria-label": "Task" }, job.task),
      attemptLinks(answer, attempt),
      overview(answer, attempt),
      state === "dead" && serverTrouble(run),
      job.service && ["running", "ready"].includes(attempt.shown_as) && serviceCard(run, job),
      ending(attempt),
      attempt.note && banner("stopped", "Note", attempt.note),
      changes && changeStrip(changes),
      tabs(tab, {
        turns: job.is_agent && "Turns",
        output: "Output",
        changes: changes !== undefined && "Changes",
        trace: "Trace",
      }),
      h("div", { key }, drawPanel()),
      job.terminal && attempt === latest(job) && terminalInput(answer),
    ];
    return { title: `${stateWord(state)}: ${jobName(job)}`, answer, trail: trailTo(id), live: isLive(run), body };
  };
};
