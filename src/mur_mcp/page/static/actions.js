// All that a person can do to a run: the buttons, and the dialogs that some of them open.

import { addressOf } from "./address.js";
import { h } from "./dom.js";
import { isLive, isUnfinished, jobName, latest } from "./format.js";
import { act, attempt, isActing } from "./server.js";
import { redraw } from "./signals.js";

/** @import { Child } from "./dom.js" */

/**
 * @param {string} label
 * @param {(button: HTMLElement) => unknown} press
 * @param {string} [look]
 */
function button(label, press, look) {
  // The second click of a double one could land on a question that nobody has read.
  const onclick = (/** @type {MouseEvent & {currentTarget: HTMLElement}} */ event) =>
    event.detail < 2 && !isActing() && press(event.currentTarget);
  return h("button.action", { key: label, class: look, "aria-disabled": String(isActing()), onclick }, label);
}

/**
 * @param {Element} within
 * @param {string} name
 */
function typed(within, name) {
  return /** @type {HTMLInputElement | null} */ (within.querySelector(`[name=${name}]`))?.value || undefined;
}

/** @type {{title: string, body: Child, label: string, request(dialog: Element): ActionRequest, error?: string | null} | null} */
let asked = null;

export function closeDialog() {
  asked = null;
}

/** A host's frame may forbid forms and confirm(), but not a dialog element. An error leaves it open as it was. */
export function dialog() {
  if (!asked) return null;
  const open = asked;
  const drawn = (/** @type {HTMLDialogElement} */ element) => element.open || element.showModal();
  const close = () => {
    closeDialog();
    redraw();
  };
  const confirm = async (/** @type {Element} */ pressed) => {
    open.error = await attempt(open.request(pressed.closest("dialog") ?? pressed));
    if (open.error) redraw();
    else close();
  };
  return h(
    "dialog",
    { "aria-label": open.title, drawn, oncancel: close },
    h("h2", {}, open.title),
    open.body,
    open.error && h("p.error", { role: "alert" }, open.error),
    h("div.actions", {}, h("button", { onclick: close }, "Back"), button(open.label, confirm, "primary")),
  );
}

/**
 * @param {NonNullable<typeof asked>} question
 * @param {string} [look]
 */
function dialogButton(question, look) {
  const open = () => {
    asked = question;
    redraw();
  };
  return button(`${question.label}…`, open, look);
}

/**
 * @param {RunRow} run
 * @param {JobDetails} [job]
 */
function resumeButton(run, job) {
  const hearsWords = job ? job.is_agent : Boolean(run.fleet);
  const label = job && ["done", "failed"].includes(latest(job).state) ? "Rerun" : "Resume";
  const body = [
    hearsWords && h("label", {}, "Message (optional)", h("textarea", { name: "message", rows: 3 })),
    h("label", {}, "New deadline (optional)", h("input", { name: "deadline", placeholder: "such as 30m" })),
    run.cost_usd !== undefined &&
      h("label", {}, "New spending cap, in dollars (optional)", h("input", { name: "cap", inputmode: "decimal" })),
  ];
  /** @type {(dialog: Element) => ActionRequest} */
  const request = (dialog) => {
    const [message, deadline, cost_usd] = ["message", "deadline", "cap"].map((name) => typed(dialog, name));
    return { op: "resume", run: run.run_id, job: job?.job, message, deadline, cost_usd };
  };
  return dialogButton({ title: `${label} ${job ? jobName(job) : "this run"}`, body, label, request });
}

/**
 * @param {RunRow} run
 * @param {JobDetails} [job]
 */
function cancelButton(run, job) {
  const label = job ? "Cancel job" : "Cancel run";
  const title = `Cancel ${job ? jobName(job) : "this run"}?`;
  const body = h("p", {}, "Its processes are stopped. The output so far is kept, and it can be resumed.");
  return dialogButton({ title, body, label, request: () => ({ op: "cancel", run: run.run_id, job: job?.job }) });
}

/**
 * @param {RunDetails} run
 * @param {JobRow} [job]
 */
export function applyButton(run, job) {
  const { diffstat } = job ? latest(job) : run;
  if (!diffstat || diffstat === "no changes" || (job ? isUnfinished(latest(job)) : isLive(run))) return null;
  const title = `Apply the changes of ${job ? jobName(job) : "this fleet"}?`;
  const body = [
    h("p", {}, `${diffstat}.`),
    h("p", {}, "They are merged into the folder that was copied. If any conflicts, nothing is changed."),
  ];
  return dialogButton(
    { title, body, label: "Apply", request: () => ({ op: "apply", run: run.run_id, job: job?.job }) },
    "primary",
  );
}

/**
 * @param {RunDetails} run
 */
export function runActions(run) {
  const rerun = () => act({ op: "resume", run: run.run_id, failed: true });
  const resumable = run.fleet ? !isLive(run) : run.liveness === "dead" || (!isLive(run) && run.counts.stopped > 0);
  return [
    !run.fleet && run.counts.failed > 0 && button("Rerun failed", rerun, "primary"),
    resumable && resumeButton(run),
    run.liveness !== "n/a" && cancelButton(run),
    applyButton(run),
  ];
}

/**
 * @param {RunDetails} run
 * @param {JobDetails} job
 */
export function jobActions(run, job) {
  if (isUnfinished(latest(job))) return cancelButton(run, job);
  if (run.fleet) return !isLive(run) && job.job >= 0 && resumeButton(run, job);
  return [resumeButton(run, job), applyButton(run, job)];
}

/**
 * @param {string} run
 * @param {OpenQuestion} question
 * @param {boolean} mayApprove
 */
export function questionCard(run, question, mayApprove) {
  const answer = (/** @type {boolean} */ approved) => (/** @type {Element} */ pressed) => {
    const text = typed(pressed.closest(".question") ?? pressed, "answer");
    return act({ op: "answer", run, job: question.job, question: question.id, approved, text });
  };
  const onkeydown = (/** @type {KeyboardEvent & {target: Element}} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    void answer(true)(event.target);
  };
  const reply = [
    h("textarea", { name: "answer", rows: 1, "aria-label": "Your answer", placeholder: "Your answer", onkeydown }),
    button("Answer", answer(true), "primary"),
  ];
  const verdict = [
    button("Approve", answer(true), "primary"),
    button("Deny", answer(false)),
    h("input", { name: "answer", "aria-label": "Why it is denied", placeholder: "If you deny it, say why (optional)" }),
  ];
  const elsewhere = h(
    "p",
    {},
    "Approvals are not taken inside a conversation, where the model could give them too. Run ",
    h("code", {}, `mur-mcp approve ${run} --job ${question.job}`),
    " or ",
    h("code", {}, "mur-mcp ui"),
    ".",
  );
  const isApproval = question.kind === "approval";
  return h(
    "section.question",
    { key: question.id, "data-state": "blocked", "aria-label": `Question of ${jobName(question)}` },
    h(
      "strong",
      {},
      h("a", { href: addressOf(run, question.job) }, jobName(question)),
      isApproval ? " needs your approval" : " asks you",
    ),
    h("pre", { tabindex: 0 }, question.text),
    h("div.actions", {}, !isApproval ? reply : mayApprove ? verdict : elsewhere),
  );
}

/**
 * @param {string} run
 * @param {number} job
 */
export function terminalInput(run, job) {
  const onkeydown = async (/** @type {KeyboardEvent & {target: HTMLInputElement}} */ event) => {
    const input = event.target;
    if (event.key !== "Enter" || event.isComposing) return;
    if (await act({ op: "resume", run, job, message: input.value })) input.value = "";
  };
  const label = "Type a line into its terminal";
  return h("input.terminal-input", { "aria-label": label, placeholder: label, onkeydown });
}
