// The questions that wait for a person, each whole, in a place that it keeps.

import { addressOf } from "./address.js";
import { button, onEnter, typed } from "./buttons.js";
import { h } from "./dom.js";
import { jobName } from "./format.js";
import { marked } from "./log-lines.js";
import { grantLine } from "./parts.js";
import { act, Failure, read } from "./server.js";

/** @typedef {QuestionRow & QuestionDetails & {height?: number, goneAt?: number}} Card */

const VACANT_MS = 2000;

/** @param {Card} card */
function wording({ text, tool, parts, grants, project }) {
  if (grants.length) {
    const lines = grants.map((grant) => h("li", {}, grantLine(grant)));
    const lasting = ["An approval is remembered for ", h("code", {}, project), ", until you revoke it under Grants."];
    return [h("ul.grants", {}, lines), h("p.sub", {}, lasting)];
  }
  if (!tool) return h("pre", {}, marked(text));
  const shown = parts.map(({ name, spans }) => [h("span.sub", {}, name), h("pre.text", {}, marked(spans))]);
  return h("div.arguments", {}, shown);
}

/**
 * @param {Card} card
 * @param {Circumstances} circumstances
 */
function replies({ run_id: run, job, id, kind, grants }, { may_approve, by_person }) {
  const answer = (/** @type {boolean} */ approved) => (/** @type {Element} */ pressed) =>
    act({ op: "answer", run, job, question: id, approved, text: typed(pressed.closest(".question"), "answer") });
  if (kind !== "approval") {
    const field = { name: "answer", rows: 1, "aria-label": "Your answer", placeholder: "Your answer" };
    return [
      h("textarea", { ...field, onkeydown: onEnter(answer(true)) }),
      button("Answer", answer(true), "primary at-once"),
    ];
  }
  if (!(grants.length ? by_person : may_approve)) {
    const why = "Approvals are not taken inside a conversation, where the model could give them too. Run ";
    return h(
      "p",
      {},
      why,
      h("code", {}, `mur-mcp approve ${run} --job ${job}`),
      " or ",
      h("code", {}, "mur-mcp ui"),
      ".",
    );
  }
  const field = { name: "answer", "aria-label": "Why it is denied", placeholder: "Or say why not, and press Enter" };
  return [
    button("Approve", answer(true), "primary at-once"),
    button("Deny", answer(false), "at-once"),
    h("input", { ...field, onkeydown: onEnter(answer(false)) }),
  ];
}

/**
 * @param {Card} card
 * @param {Circumstances} circumstances
 */
function drawCard(card, circumstances) {
  const { id, run_id, tool, grants, height } = card;
  if (card.goneAt) return h("p.vacant", { key: id, style: { height: `${height}px` } }, "No longer waiting.");
  const drawn = (/** @type {Element} */ element) => {
    card.height = element.getBoundingClientRect().height;
  };
  const wish = tool ? [" wants to call ", h("code", {}, tool)] : " needs your approval";
  const what = card.kind !== "approval" ? " asks you" : grants.length ? " asks for more access" : wish;
  const asker = h("a", { href: addressOf(run_id, card.job) }, jobName(card));
  return h(
    "section.question",
    { key: id, drawn, "data-state": "blocked", "aria-label": `Question of ${jobName(card)}` },
    h("div.toolbar", {}, h("strong", {}, asker, what), h("span.sub", {}, run_id)),
    wording(card),
    h("div.actions", {}, replies(card, circumstances)),
  );
}

/** A new card goes last. One that was answered leaves its place vacant while the pointer is among those below it. */
export function questionList() {
  /** @type {Card[]} */
  let cards = [];
  /** @type {(open: QuestionRow[], circumstances: Circumstances) => Promise<() => import("./dom.js").Child>} */
  return async (open, circumstances) => {
    const arrived = /** @type {Card[]} */ ([]);
    for (const question of open.filter(({ id }) => !cards.some((card) => card.id === id && !card.goneAt))) {
      try {
        arrived.push({
          ...question,
          ...(await read("question", { run: question.run_id, job: question.job, question: question.id })),
        });
      } catch (error) {
        // A refusal means that it was answered meanwhile.
        if (!(error instanceof Failure && error.kind === "refused")) throw error;
      }
    }
    for (const card of cards) if (!open.some(({ id }) => id === card.id)) card.goneAt ??= Date.now();
    const [lastOpen, pointedAt] = [
      cards.findLastIndex((card) => !card.goneAt),
      document.querySelector(".questions:hover"),
    ];
    const kept = cards
      .slice(0, lastOpen + 1)
      .filter(({ goneAt }) => !goneAt || pointedAt || Date.now() < goneAt + VACANT_MS);
    cards = [...kept.filter((card) => !arrived.some(({ id }) => id === card.id)), ...arrived];
    return () =>
      cards.length > 0 &&
      h(
        "div.questions",
        {},
        cards.map((card) => drawCard(card, circumstances)),
      );
  };
}
