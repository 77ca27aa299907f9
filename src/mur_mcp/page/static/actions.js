// All that a person can do to a run: the buttons, and the dialogs that some of them open.

import { h } from "./dom.js";
import { addressOf, isLive, isUnfinished, jobName, latest } from "./format.js";

/** @import { Job, JobRow, Question, Run, RunRow, Verb } from "./shapes.d.ts" */
/** @import { Child } from "./dom.js" */
/** @import { Connection } from "./connection.js" */

/**
 * @param {Connection} connection
 * @param {string} label
 * @param {(button: HTMLElement) => unknown} press
 * @param {string} [look]
 */
function button(connection, label, press, look) {
  // The second click of a double one could land on a question that nobody has read.
  const onclick = (/** @type {MouseEvent & {currentTarget: HTMLElement}} */ event) =>
    event.detail < 2 && !connection.acting && press(event.currentTarget);
  return h("button.action", { key: label, class: look, "aria-disabled": String(connection.acting), onclick }, label);
}

/**
 * @param {Element} within
 * @param {string} name
 */
function typed(within, name) {
  return /** @type {HTMLInputElement | null} */ (within.querySelector(`[name=${name}]`))?.value || undefined;
}

/**
 * A host's frame may forbid forms and confirm(), but not a dialog element. An error leaves it open as it was.
 * @param {Connection} connection
 * @param {{title: string, body: Child, label: string, op: Verb, fields: (dialog: Element) => object}} asked
 */
function openDialog(connection, { title, body, label, op, fields }) {
  /** @type {string | null} */
  let error = null;
  /** @type {HTMLDialogElement | undefined} */
  let element;
  const drawn = (/** @type {HTMLDialogElement} */ dialog) => {
    if (!element) dialog.showModal();
    element = dialog;
  };
  const confirm = async () => {
    error = element ? await connection.attempt(op, fields(element)) : null;
    if (error) connection.page.redraw();
    else element?.close();
  };
  const onclose = () => {
    connection.dialog = null;
    connection.page.redraw();
  };
  connection.dialog = () =>
    h(
      "dialog",
      { "aria-label": title, drawn, onclose },
      h("h2", {}, title),
      body,
      error && h("p.error", { role: "alert" }, error),
      h(
        "div.actions",
        {},
        h("button", { onclick: () => element?.close() }, "Back"),
        button(connection, label, confirm, "primary"),
      ),
    );
  connection.page.redraw();
}

/**
 * @param {Connection} connection
 * @param {RunRow} run
 * @param {Job} [job]
 */
function resumeButton(connection, run, job) {
  const hearsWords = job ? job.isAgent : Boolean(run.fleet);
  const label = job && ["done", "failed"].includes(latest(job).state) ? "Rerun" : "Resume";
  const body = [
    hearsWords && h("label", {}, "Message (optional)", h("textarea", { name: "message", rows: 3 })),
    h("label", {}, "New deadline (optional)", h("input", { name: "deadline", placeholder: "such as 30m" })),
    run.cost !== null &&
      h("label", {}, "New spending cap, in dollars (optional)", h("input", { name: "cap", inputmode: "decimal" })),
  ];
  const fields = (/** @type {Element} */ dialog) => {
    const cap = typed(dialog, "cap");
    // What is no number goes as it is, to be refused.
    const cost_usd = Number.isFinite(Number(cap)) ? Number(cap) : cap;
    return {
      run: run.id,
      job: job?.job,
      message: typed(dialog, "message"),
      deadline: typed(dialog, "deadline"),
      cost_usd,
    };
  };
  const title = `${label} ${job ? jobName(job) : "this run"}`;
  return button(connection, `${label}…`, () => openDialog(connection, { title, body, label, op: "resume", fields }));
}

/**
 * @param {Connection} connection
 * @param {RunRow} run
 * @param {Job} [job]
 */
function cancelButton(connection, run, job) {
  const label = job ? "Cancel job" : "Cancel run";
  const title = `Cancel ${job ? jobName(job) : "this run"}?`;
  const body = h("p", {}, "Its processes are stopped. The output so far is kept, and it can be resumed.");
  const fields = () => ({ run: run.id, job: job?.job });
  return button(connection, `${label}…`, () => openDialog(connection, { title, body, label, op: "cancel", fields }));
}

/**
 * @param {Connection} connection
 * @param {Run} run
 * @param {JobRow & {cwd?: string | null}} [job]
 */
export function applyButton(connection, run, job) {
  const { diffstat } = job ?? run;
  if (!diffstat || diffstat === "no changes" || (job ? isUnfinished(latest(job)) : isLive(run))) return null;
  const title = `Apply the changes of ${job ? jobName(job) : "this fleet"}?`;
  const body = [
    h("p", {}, `${diffstat}.`),
    h("p", {}, "They are merged into the folder that was copied. If any conflicts, nothing is changed."),
  ];
  const fields = () => ({ run: run.id, job: job?.job });
  const open = () => openDialog(connection, { title, body, label: "Apply", op: "apply", fields });
  return button(connection, "Apply…", open, "primary");
}

/**
 * @param {Connection} connection
 * @param {Run} run
 */
export function runActions(connection, run) {
  const rerun = () => connection.act("resume", { run: run.id, failed: true });
  const resumable = run.fleet ? !isLive(run) : run.liveness === "dead" || (!isLive(run) && run.counts.stopped > 0);
  return [
    !run.fleet && run.counts.failed > 0 && button(connection, "Rerun failed", rerun, "primary"),
    resumable && resumeButton(connection, run),
    run.liveness !== "n/a" && cancelButton(connection, run),
    applyButton(connection, run),
  ];
}

/**
 * @param {Connection} connection
 * @param {Run} run
 * @param {Job} job
 */
export function jobActions(connection, run, job) {
  if (isUnfinished(latest(job))) return cancelButton(connection, run, job);
  if (run.fleet) return !isLive(run) && job.job >= 0 && resumeButton(connection, run, job);
  return [resumeButton(connection, run, job), applyButton(connection, run, job)];
}

/**
 * @param {Connection} connection
 * @param {string} run
 * @param {Question} question
 * @param {boolean} mayApprove
 */
export function questionCard(connection, run, question, mayApprove) {
  const answer = (/** @type {boolean} */ approved) => (/** @type {Element} */ pressed) => {
    const text = typed(pressed.closest(".question") ?? pressed, "answer");
    return connection.act("answer", { run, job: question.job, question: question.id, approved, text });
  };
  const onkeydown = (/** @type {KeyboardEvent & {target: Element}} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    void answer(true)(event.target);
  };
  const reply = [
    h("textarea", { name: "answer", rows: 1, "aria-label": "Your answer", placeholder: "Your answer", onkeydown }),
    button(connection, "Answer", answer(true), "primary"),
  ];
  const verdict = [
    button(connection, "Approve", answer(true), "primary"),
    button(connection, "Deny", answer(false)),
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
 * @param {Connection} connection
 * @param {string} run
 * @param {number} job
 */
export function terminalInput(connection, run, job) {
  const onkeydown = async (/** @type {KeyboardEvent & {target: HTMLInputElement}} */ event) => {
    const input = event.target;
    if (event.key !== "Enter" || event.isComposing) return;
    if (await connection.act("resume", { run, job, message: input.value })) input.value = "";
  };
  const label = "Type a line into its terminal";
  return h("input.terminal-input", { "aria-label": label, placeholder: label, onkeydown });
}
