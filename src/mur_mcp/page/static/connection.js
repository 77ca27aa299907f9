// What the views know of the page around them: the server, the address, and the results of actions.

/** @import { Answers, Outcome, Surroundings, Verb } from "./shapes.d.ts" */
/** @import { Child } from "./dom.js" */

/**
 * @typedef {object} View
 * @property {() => Promise<void>} refresh Asks the server again.
 * @property {() => Shown | null} draw Null until the first answer.
 *
 * @typedef {object} Shown
 * @property {string} title
 * @property {[string, string][]} trail The name and address of each view above this one.
 * @property {boolean} live Whether it is likely to change.
 * @property {string | null} storeProblem
 * @property {Child} body
 */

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

const NOTICE_MS = 8000;

/** A view's way to the server and to the address. */
export class Connection {
  path = "#/";
  params = new URLSearchParams();
  /** @type {{key: number, isError: boolean, said: string, warnings: string[]}[]} */
  notices = [];
  /** @type {(() => Child) | null} */
  dialog = null;
  /** Whether an action is under way. */
  acting = false;
  #noticesMade = 0;

  /**
   * @param {Surroundings} surroundings
   * @param {{redraw(): void, refresh(): void, show(address: string): void}} page
   */
  constructor(surroundings, page) {
    this.surroundings = surroundings;
    this.page = page;
  }

  /**
   * @template {keyof Answers} Op
   * @param {Op} op
   * @param {object} fields
   */
  async read(op, fields) {
    return /** @type {Answers[Op]} */ (await this.surroundings.send({ op, ...fields }, false));
  }

  /**
   * Shows its result, and resolves to its error, if any.
   * @param {Verb} op
   * @param {object} fields
   */
  async attempt(op, fields) {
    this.acting = true;
    this.page.redraw();
    try {
      this.notify(/** @type {Outcome} */ (await this.surroundings.send({ op, ...fields }, true)), false);
      return null;
    } catch (error) {
      if (!(error instanceof Failure)) throw error;
      return error.kind === "lost" ? "The connection was lost, so this may or may not have been done." : error.message;
    } finally {
      this.acting = false;
      this.page.refresh();
    }
  }

  /**
   * Shows its result or its error, and resolves to whether it was done.
   * @param {Verb} op
   * @param {object} fields
   */
  async act(op, fields) {
    if (this.acting) return false;
    const error = await this.attempt(op, fields);
    if (error) this.notify({ said: error, warnings: [] }, true);
    return !error;
  }

  /**
   * Errors and warnings stay until they are dismissed.
   * @param {Outcome} outcome
   * @param {boolean} isError
   */
  notify(outcome, isError) {
    const key = ++this.#noticesMade;
    this.notices = [...this.notices.slice(-2), { key, isError, ...outcome }];
    if (!isError && !outcome.warnings.length) setTimeout(() => this.dismiss(key), NOTICE_MS);
    this.page.redraw();
  }

  /** @param {number} key */
  dismiss(key) {
    this.notices = this.notices.filter((notice) => notice.key !== key);
    this.page.redraw();
  }

  /** @param {string} name */
  text(name) {
    return this.params.get(name) ?? "";
  }

  /** @param {string} name */
  number(name) {
    return /^\d{1,15}$/.test(this.text(name)) ? Number(this.text(name)) : undefined;
  }

  /**
   * This view's address, with parameters changed. An empty one is left out.
   * @param {Record<string, string | number | null>} changes
   */
  address(changes) {
    const params = new URLSearchParams(this.params);
    for (const [name, value] of Object.entries(changes)) {
      if (value === null || value === "") params.delete(name);
      else params.set(name, String(value));
    }
    return params.size ? `${this.path}?${params}` : this.path;
  }

  /**
   * @param {string} address
   * @param {boolean} [replace] Leaves no step in the history.
   */
  go(address, replace = false) {
    this.surroundings.remember(address, replace);
    this.page.show(address);
  }
}
