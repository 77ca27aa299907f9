// A log of any size. It holds a few windows of lines, and fetches others as they scroll into view.

import { go, numberParam, param, withParams } from "./address.js";
import { h } from "./dom.js";
import { bytes } from "./format.js";
import { logLine } from "./log-lines.js";
import { searchBox } from "./parts.js";
import { read } from "./server.js";
import { refresh } from "./signals.js";

/** @import { Described } from "./dom.js" */

const MOST_WINDOWS = 4;
const NEAR_PX = 600;
const AT_END_PX = 8;
const SEARCH_AGAIN_MS = 1500;
const NOT_SEARCHED = { find: "", offsets: [], total: 0, stamp: "", dropped: 0, at: 0 };

/** Follows, scrolls and searches one log. The address holds the search (`find`) and the chosen offset (`at`). */
class LogPane {
  /** @type {LogWindow[]} Next to each other, in order. */
  #windows = [];
  /** @type {LogWindow | null} The latest, which knows the file's size. */
  #heard = null;
  /** @type {SearchAnswer & {find: string, at: number}} */
  #found = NOT_SEARCHED;
  /** @type {number | undefined} */
  #at;
  #mustReveal = false;
  /** @type {HTMLElement | null} */
  #element = null;
  #scrolledTo = 0;
  /** @type {{line: Element, top: number} | null} Kept in place while lines come and go above it. */
  #anchor = null;
  /** @type {{look: string, rows: WeakMap<object, Described>}} */
  #drawn = { look: "", rows: new WeakMap() };

  /** @param {Omit<Requests["search"], "find">} name */
  constructor(name) {
    this.name = name;
    this.following = name.what !== "diff";
  }

  async refresh() {
    const searched = await this.#search();
    const at = numberParam("at");
    const [first, last] = [this.#windows[0], this.#windows.at(-1)];
    const moved = at !== this.#at;
    this.#at = at;
    if (searched && at === undefined && this.#found.total) this.#goTo(this.#found.offsets[0]);
    else if (moved && at !== undefined) {
      this.following = false;
      await this.#load({ around: at }, (window) => [window]);
      this.#mustReveal = true;
    } else if (this.following) await this.#load({ unless: this.#heard?.stamp }, (window) => [window]);
    else if (!last?.lines.length) await this.#load({ start: 0 }, (window) => [window]);
    else await this.#loadNearby(first, last);
  }

  draw() {
    const [heard, isDiff] = [this.#heard, this.name.what === "diff"];
    const toggle = () => this.#follow(!this.following);
    const onkeydown = (/** @type {KeyboardEvent} */ event) => {
      if (event.key === "Enter") this.#step(event.shiftKey ? -1 : 1);
    };
    const size =
      heard && `${bytes(heard.size)}${heard.dropped ? ` kept, ${bytes(heard.dropped)} dropped from the middle` : ""}`;
    return h(
      "div.log",
      {},
      h(
        "div.toolbar",
        {},
        searchBox(`Search the ${this.name.what}`, onkeydown),
        this.#found.find && this.#matches(),
        h("span.sub.size", {}, size),
        h("button", { onclick: () => this.#goTo(0) }, "Top"),
        !isDiff &&
          h("button", { "aria-pressed": String(this.following), "data-follow": true, onclick: toggle }, "Follow"),
      ),
      h(
        "div.log-lines",
        {
          role: "region",
          "aria-label": `The ${this.name.what}`,
          tabindex: 0,
          onscroll: () => this.#scrolled(),
          drawn: (/** @type {HTMLElement} */ element) => this.#place(element),
        },
        this.#rows(isDiff),
        heard?.size === 0 && h("p.none", {}, isDiff ? "No lines to show." : `No ${this.name.what}.`),
      ),
    );
  }

  /** @param {boolean} isDiff */
  #rows(isDiff) {
    const lines = this.#windows.flatMap((window) => window.lines);
    const chosen = lines.findLast((line) => line.offset <= (this.#at ?? -1));
    const { find } = this.#found;
    const look = `${chosen?.offset} ${find}`;
    if (look !== this.#drawn.look) this.#drawn = { look, rows: new WeakMap() };
    const { rows } = this.#drawn;
    return lines.map((line) => {
      const isChosen = line === chosen && (this.#at ?? 0) < (this.#windows.at(-1)?.end ?? 0);
      if (!rows.has(line)) rows.set(line, logLine(line, { isDiff, find, isChosen }));
      return rows.get(line);
    });
  }

  #matches() {
    const { offsets, total, dropped } = this.#found;
    const place = offsets.indexOf(this.#at ?? -1) + 1;
    const limit = total > offsets.length ? ` (steps through the first ${offsets.length.toLocaleString()})` : "";
    const count = total ? `${place || "–"} of ${total.toLocaleString()}${limit}` : "No match";
    return [
      h("span.sub", { role: "status" }, count, dropped > 0 && " in what is kept"),
      h("button", { "aria-label": "Previous match", onclick: () => this.#step(-1) }, "↑"),
      h("button", { "aria-label": "Next match", onclick: () => this.#step(1) }, "↓"),
    ];
  }

  /** Resolves to whether it searched for new words. A log that changes is searched again. */
  async #search() {
    const [find, before] = [param("find"), this.#found];
    const isNew = find !== before.find;
    if (!find) this.#found = NOT_SEARCHED;
    else if (isNew || Date.now() > before.at + SEARCH_AGAIN_MS) {
      const found = await read("search", { ...this.name, find, unless: isNew ? "" : before.stamp });
      this.#found = { ...before, ...found, find, at: Date.now() };
    }
    return isNew && find === param("find");
  }

  /** @param {number} direction */
  #step(direction) {
    const { offsets } = this.#found;
    const at = numberParam("at") ?? -1;
    const next = direction > 0 ? offsets.find((offset) => offset > at) : offsets.findLast((offset) => offset < at);
    const offset = next ?? offsets.at(direction > 0 ? 0 : -1);
    if (offset !== undefined) this.#goTo(offset);
  }

  /** @param {number} offset */
  #goTo(offset) {
    this.#at = undefined;
    go(withParams({ at: offset }), true);
  }

  /** @param {boolean} following */
  #follow(following) {
    this.following = following;
    if (following && this.#heard) this.#heard = { ...this.#heard, stamp: "" };
    go(withParams(following ? { at: null } : {}), true);
  }

  /**
   * @param {object} where
   * @param {(window: LogWindow) => LogWindow[]} arrange
   */
  async #load(where, arrange) {
    const wasFollowing = this.following;
    const window = await read("log", { ...this.name, ...where });
    // The person may have scrolled away meanwhile.
    if ("unchanged" in window || wasFollowing !== this.following) return;
    // When a log loses its middle, the offsets of the windows on show mean something else.
    this.#windows = window.dropped === this.#heard?.dropped ? arrange(window) : [window];
    this.#heard = window;
    const top = this.#element?.getBoundingClientRect().top ?? 0;
    const line = [...(this.#element?.children ?? [])].find((each) => each.getBoundingClientRect().bottom > top);
    this.#anchor = line ? { line, top: line.getBoundingClientRect().top } : null;
  }

  /**
   * @param {LogWindow} first
   * @param {LogWindow} last
   */
  async #loadNearby(first, last) {
    const windows = this.#windows;
    if (this.#nearTop()) {
      await this.#load({ end: first.start }, (window) => [window, ...windows].slice(0, MOST_WINDOWS));
    } else if (this.#below() < NEAR_PX && last.end < last.size) {
      await this.#load({ start: last.end }, (window) => [...windows, window].slice(-MOST_WINDOWS));
    } else if (this.#below() < NEAR_PX) {
      // The last line may have grown, so the last window is read again.
      await this.#load({ start: last.start, unless: last.stamp }, (window) => [...windows.slice(0, -1), window]);
    }
  }

  #nearTop() {
    return this.#windows[0]?.start > 0 && (this.#element?.scrollTop ?? NEAR_PX) < NEAR_PX;
  }

  #below() {
    const element = this.#element;
    return element ? element.scrollHeight - element.scrollTop - element.clientHeight : 0;
  }

  #scrolled() {
    const [top, last] = [this.#element?.scrollTop ?? 0, this.#windows.at(-1)];
    if (top === this.#scrolledTo || !last) return;
    this.#scrolledTo = top;
    const atEnd = this.#below() < AT_END_PX;
    if (this.following && !atEnd) this.#follow(false);
    else if (this.#nearTop() || (this.#below() < NEAR_PX && last.end < last.size)) refresh();
  }

  /** @param {HTMLElement} element */
  #place(element) {
    this.#element = element;
    element.style.setProperty("--above", `${Math.round(element.getBoundingClientRect().top + window.scrollY)}px`);
    const [anchor, chosen] = [this.#anchor, element.querySelector("[aria-current]")];
    const fromTop = (/** @type {Element} */ line) => line.getBoundingClientRect().top;
    // A scroll whose event has yet to come must not be undone.
    if (this.following && element.scrollTop < this.#scrolledTo && this.#below() >= AT_END_PX && !anchor) return;
    if (this.following) element.scrollTop = element.scrollHeight;
    else if (this.#mustReveal && chosen) {
      element.scrollTop +=
        fromTop(chosen) - fromTop(element) - (this.name.what === "diff" ? 0 : element.clientHeight / 3);
      (chosen.querySelector("mark") ?? chosen).scrollIntoView({ block: "nearest" });
    } else if (anchor?.line.isConnected) element.scrollTop += fromTop(anchor.line) - anchor.top;
    else return;
    this.#scrolledTo = element.scrollTop;
    this.#mustReveal = false;
    this.#anchor = null;
  }
}

/** @param {Omit<Requests["search"], "find">} name */
export function logPanel(name) {
  const pane = new LogPane(name);
  return () => pane.refresh().then(() => () => pane.draw());
}
