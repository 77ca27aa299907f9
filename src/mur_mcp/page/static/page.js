// The frame around the views: it chooses one by the address, keeps it current, and says when it cannot.

import { CompareView } from "./compare-view.js";
import { Connection, Failure } from "./connection.js";
import { h, render } from "./dom.js";
import { clock } from "./format.js";
import { JobView } from "./job-view.js";
import { keyHelp, obeyKeys } from "./keys.js";
import { banner, blank } from "./parts.js";
import { RunView } from "./run-view.js";
import { RunsView } from "./runs-view.js";

/** @import { Surroundings } from "./shapes.d.ts" */
/** @import { Shown, View } from "./connection.js" */

const HIDDEN_SLOWDOWN = 5;

/**
 * @param {Connection} connection
 * @returns {View}
 */
function viewFor(connection) {
  const [, run, job, compare] = /^#\/runs\/([\w.-]+)(?:\/jobs\/(-?\d{1,9})|\/(compare))?$/.exec(connection.path) ?? [];
  if (job) return new JobView(connection, run, Number(job));
  if (compare) return new CompareView(connection, run);
  return run ? new RunView(connection, run) : new RunsView(connection);
}

/** The whole page. */
export class Page {
  #root = /** @type {HTMLElement} */ (document.getElementById("page"));
  /** @type {View} */
  #view;
  /** @type {Failure | null} */
  #failure = null;
  #heardAt = 0;
  #live = true;
  #arriving = false;
  #wake = () => {};
  #stale = false;
  #closed = false;

  /**
   * @param {Surroundings} surroundings
   * @param {string} address
   */
  constructor(surroundings, address) {
    this.connection = new Connection(surroundings, this);
    this.#view = viewFor(this.connection);
    this.show(address);
    this.#arriving = false;
    document.addEventListener("click", (event) => this.#followLink(event));
    document.addEventListener("visibilitychange", () => this.refresh());
    obeyKeys();
    void this.#keepCurrent();
  }

  /** @param {string} address */
  show(address) {
    const [path, ...query] = address.split("?");
    const { connection } = this;
    connection.params = new URLSearchParams(query.join("?"));
    if (path !== connection.path) {
      Object.assign(connection, { path, dialog: null });
      this.#view = viewFor(connection);
      this.#arriving = true;
      if (this.#failure?.kind === "refused") this.#failure = null;
    }
    this.refresh();
  }

  refresh() {
    this.#stale = true;
    this.#wake();
    this.redraw();
  }

  close() {
    this.#closed = true;
  }

  redraw() {
    const shown = this.#view.draw();
    const cutOff = this.#failure && this.#failure.kind !== "refused";
    this.#live = shown?.live ?? true;
    document.title = shown ? `${shown.title} · mur-mcp` : "mur-mcp";
    render(this.#root, [
      this.#header(shown),
      h("div.troubles", { role: "alert" }, this.#trouble(shown)),
      h("main", { key: this.connection.path, class: cutOff && "cut-off" }, shown?.body ?? this.#nothing()),
      keyHelp(),
      h("div.notices", { role: "status" }, this.#notices()),
      this.connection.dialog?.(),
    ]);
    if (shown && this.#arriving) {
      this.#arriving = false;
      // A host's frame must not take the keys from its conversation.
      if (document.hasFocus()) this.#root.querySelector("h1")?.focus();
    }
  }

  async #keepCurrent() {
    while (!this.#closed) {
      const view = this.#view;
      this.#stale = false;
      try {
        await view.refresh();
        this.#failure = null;
        this.#heardAt = Date.now() / 1000;
      } catch (error) {
        if (view === this.#view) this.#failure = error instanceof Failure ? error : new Failure("refused", `${error}`);
      }
      this.redraw();
      if (this.#stale) continue;
      const { pause } = this.connection.surroundings;
      await new Promise((resolve) => {
        this.#wake = () => resolve(null);
        setTimeout(resolve, (this.#live ? pause.live : pause.idle) * (document.hidden ? HIDDEN_SLOWDOWN : 1));
      });
    }
  }

  /** @param {MouseEvent} event */
  #followLink(event) {
    const address = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
    if (address && address[0] === "#" && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
      event.preventDefault();
      this.connection.go(address);
    }
  }

  /** @param {Shown | null} shown */
  #header(shown) {
    const kind = this.#failure?.kind;
    const link = kind === "lost" ? "Offline" : kind === "locked" ? "Locked" : this.#heardAt ? "Live" : "Connecting";
    const trail = shown?.trail ?? (this.connection.path === "#/" ? [] : [["Runs", "#/"]]);
    return h(
      "header.top",
      {},
      h("a.brand", { href: "#/" }, "mur-mcp"),
      h(
        "nav.trail",
        { "aria-label": "Views above this one" },
        trail.map(([name, href]) => h("a", { href }, name)),
      ),
      h("span.link", { "data-link": link }, link),
    );
  }

  /** @param {Shown | null} shown */
  #trouble(shown) {
    const failure = this.#failure;
    if (!shown) return null;
    if (!failure) return shown.storeProblem && banner("stopped", "This may be out of date", shown.storeProblem);
    const asOf = `This is how things stood at ${clock(this.#heardAt)}.`;
    if (failure.kind === "lost") return banner("dead", "Connection lost", `${failure.message} ${asOf} Trying again…`);
    if (failure.kind === "locked") return banner("dead", "This page is locked", `${failure.message} ${asOf}`);
    return banner("failed", "This cannot be shown", failure.message);
  }

  #nothing() {
    const failure = this.#failure;
    if (!failure) return h("p.loading", {}, "Loading…");
    const titles = { lost: "Connection lost", locked: "This page is locked", refused: "This cannot be shown" };
    return blank(titles[failure.kind], failure.message);
  }

  #notices() {
    return this.connection.notices.map(({ key, isError, said, warnings }) =>
      h(
        "div.notice",
        { key, "data-state": isError ? "failed" : warnings.length ? "stopped" : "done" },
        h(
          "div",
          {},
          [said, ...warnings].map((line) => h("p", {}, line)),
        ),
        h("button.quiet", { "aria-label": "Dismiss", onclick: () => this.connection.dismiss(key) }, "×"),
      ),
    );
  }
}
