// Reads and actions, by whatever way leads to the server. ../api.py lists them, and ../shapes.py their answers.

import { notify } from "./notices.js";
import { redraw, refresh } from "./signals.js";

/** The server said no, could not be reached, or does not know the token. */
export class Failure extends Error {
  /**
   * @param {"refused" | "lost" | "locked"} kind
   * @param {string} message
   */
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

/** @type {(request: object, patient: boolean) => Promise<any>} Rejects with a Failure. */
let send;
let acting = false;

/** @param {typeof send} sender */
export function sendWith(sender) {
  send = sender;
}

export function isActing() {
  return acting;
}

/** @type {<Op extends keyof Answers>(op: Op, fields: Requests[Op]) => Promise<Answers[Op]>} */
export const read = (op, fields) => send({ op, ...fields }, false);

/**
 * Shows its result, if it has words, and resolves to its error, if any.
 * @param {ActionRequest} request
 */
export async function tell(request) {
  try {
    const { said, warnings } = /** @type {ActionResult} */ (await send(request, true));
    if (said) notify(warnings.length ? "stopped" : "done", said, ...warnings);
    return null;
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    return error.kind === "lost" ? "The connection was lost, so this may or may not have been done." : error.message;
  } finally {
    refresh();
  }
}

/**
 * As `tell`, and no other action starts meanwhile.
 * @param {ActionRequest} request
 */
export function attempt(request) {
  acting = true;
  redraw();
  return tell(request).finally(() => {
    acting = false;
    redraw();
  });
}

/**
 * Shows its result or its error.
 * @param {ActionRequest} request
 */
export async function act(request) {
  const error = !acting && (await attempt(request));
  if (error) notify("failed", error);
}
