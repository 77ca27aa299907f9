// What a person can do to a run or a job: cancel, resume, restart, and type into a terminal.

import { addressOf } from "./address.js";
import { button, dialogButton, onEnter, typed } from "./buttons.js";
import { h } from "./dom.js";
import { dollars, duration, isUnfinished, jobName, latest } from "./format.js";
import { notify } from "./notices.js";
import { icon } from "./parts.js";
import { act, tell } from "./server.js";

/**
 * @param {RunDetails} run
 * @param {JobRow} [job]
 */
function named(run, job) {
  return { run: run.run_id, job: job?.job, attempt: job ? latest(job).attempt : run.attempt };
}

/**
 * @param {RunDetails} run
 * @param {JobDetails} [job]
 */
function resumeButton(run, job) {
  const hearsWords = job ? job.is_agent : Boolean(run.fleet);
  const label = job && ["done", "failed"].includes(latest(job).state) ? "Rerun" : "Resume";
  const message = !job && run.state === "done" ? "Message" : "Message (optional)";
  const cap = `New spending cap, in dollars (optional; ${dollars(run.cost_usd ?? 0)} is spent)`;
  const body = [
    hearsWords && h("label", {}, message, h("textarea", { name: "message", rows: 3 })),
    h("label", {}, "New deadline (optional)", h("input", { name: "deadline", placeholder: "such as 30m" })),
    run.cost_usd !== undefined && h("label", {}, cap, h("input", { name: "cap", inputmode: "decimal" })),
  ];
  /** @type {(dialog: Element) => ActionRequest} */
  const request = (dialog) => {
    const [message, deadline, cost_usd] = ["message", "deadline", "cap"].map((name) => typed(dialog, name));
    return { op: "resume", ...named(run, job), version: job ? undefined : run.version, message, deadline, cost_usd };
  };
  return dialogButton({ title: `${label} ${job ? jobName(job) : "this run"}`, body, label, request });
}

/**
 * @param {RunDetails} run
 * @param {JobDetails} [job]
 */
function cancelButton(run, job) {
  const title = `Cancel ${job ? jobName(job) : "this run"}?`;
  const body = h("p", {}, "Its processes are stopped. The output so far is kept, and it can be resumed.");
  const label = job ? "Cancel job" : "Cancel run";
  return dialogButton({ title, body, label, request: () => ({ op: "cancel", ...named(run, job) }) });
}

/** @param {RunDetails} run */
export function runActions(run) {
  const rerun = () => act({ op: "resume", ...named(run), version: run.version, failed: true });
  return [
    run.can_rerun_failed && button("Rerun failed", rerun, "primary at-once"),
    run.can_resume && resumeButton(run),
    run.liveness !== "n/a" && cancelButton(run),
  ];
}

/** @param {JobAnswer} answer */
export function jobActions({ run, job }) {
  return isUnfinished(latest(job)) ? cancelButton(run, job) : job.can_resume && resumeButton(run, job);
}

/**
 * @param {RunDetails} run
 * @param {JobRow} job A service that is running.
 */
export function serviceCard(run, job) {
  const { shown_as: state, url, seconds_left: left, wrong_port } = latest(job);
  const title = `Restart ${jobName(job)}?`;
  const body = h("p", {}, "It is stopped and started again, at the same address. Jobs that use it go on.");
  const isLocal = /^https?:\/\/(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(\/|$)/.test(url ?? "");
  return h(
    "section.strip",
    { key: job.job, "aria-label": `Service ${jobName(job)}` },
    icon(state),
    h("a.name", { href: addressOf(run.run_id, job.job) }, jobName(job)),
    state === "ready" ? "ready" : h("span", {}, "not ready: it waits for ", h("code", {}, job.service)),
    url && h(isLocal ? "a" : "span", { href: isLocal && url, target: "_blank", rel: "noreferrer" }, h("code", {}, url)),
    wrong_port && h("span.trouble", {}, wrong_port),
    left !== undefined && h("span.sub", {}, `${duration(left)} left`),
    h(
      "div.actions",
      {},
      dialogButton({
        title,
        body,
        label: "Restart",
        request: () => ({ op: "restart", ...named(run), job: job.job, attempt: latest(job).attempt }),
      }),
    ),
  );
}

/** @type {Requests["type"][]} Lines go one at a time, so that they arrive in order. */
const unsent = [];

/**
 * Resolves to the lines that were not typed: after a refusal, none of those behind it are.
 * @param {Requests["type"]} line
 */
async function type(line) {
  if (unsent.push(line) > 1) return [];
  while (unsent.length) {
    const error = await tell({ op: "type", ...unsent[0] });
    if (error) {
      notify("failed", error);
      return unsent.splice(0).map(({ text }) => text);
    }
    unsent.shift();
  }
  return [];
}

/** @param {JobAnswer} answer */
export function terminalInput({ run, job }) {
  const { attempt, state, secret_input } = latest(job);
  const to = { run: run.run_id, job: job.job, attempt };
  const onkeydown = onEnter(async (field) => {
    const text = field.value.replace(/\n$/, "");
    field.value = "";
    const refused = await type({ ...to, text });
    if (refused.length && !secret_input) field.value = [...refused, field.value].join("\n").trimEnd();
  });
  const label = "Type a line into its terminal";
  const open = state === "running";
  const placeholder = !open ? "Its terminal is closed" : secret_input ? "It asks for a password" : label;
  const keys = Object.entries({ "Ctrl-C": "\x03", "Ctrl-D": "\x04" }).map(([name, text]) =>
    h("button", { disabled: !open, onclick: () => type({ ...to, text }) }, name),
  );
  // The field stays when the job ends, or the rest of a line would go to the shortcuts.
  const look = {
    class: secret_input && "secret",
    rows: 1,
    spellcheck: "false",
    autocomplete: "off",
    autocapitalize: "off",
  };
  return h(
    "div.actions",
    { key: attempt },
    h("textarea.terminal-input", { "aria-label": label, placeholder, readonly: !open, onkeydown, ...look }),
    keys,
  );
}
