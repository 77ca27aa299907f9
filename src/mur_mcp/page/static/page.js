// The frame around the views: it chooses one by the address, keeps it current, and says when it cannot.

import { address, backTo, go, lastScroll, show } from "./address.js";
import { closeDialog, dialog, drawSteadily } from "./buttons.js";
import { changesView } from "./changes-view.js";
import { compareView } from "./compare-view.js";
import { h, render } from "./dom.js";
import { clock } from "./format.js";
import { grantsView } from "./grants-view.js";
import { jobView } from "./job-view.js";
import { keyHelp, obeyKeys } from "./keys.js";
import { notices } from "./notices.js";
import { banner, blank } from "./parts.js";
import { runView } from "./run-view.js";
import { runsView } from "./runs-view.js";
import { Failure } from "./server.js";
import { refresh, signals } from "./signals.js";

/**
 * @typedef {() => Promise<Shown>} View Asks the server, and says how to draw its answer.
 * @typedef {object} Shown
 * @property {string} title
 * @property {Circumstances} answer
 * @property {boolean} live Whether it is likely to change.
 * @property {[string, string][]} trail The name and address of each view above this one.
 * @property {() => import("./dom.js").Child} body
 */

const HIDDEN_SLOWDOWN = 5;
const SECTIONS = { Runs: "#/", Changes: "#/changes", Grants: "#/grants" };
const FAILURES = { lost: "Connection lost", locked: "This page is locked", refused: "This cannot be shown" };

const root = /** @type {HTMLElement} */ (document.getElementById("page"));
/** @type {{path: string, view: View, shown?: Shown, arriving: boolean}} */
let current = { path: "#/", view: runsView(), arriving: false };
/** @type {Failure | null} */
let failure = null;
let heardAt = 0;

/** @param {string} path */
function viewFor(path) {
  const [, run, job, compare] = /^#\/runs\/([\w.-]+)(?:\/jobs\/(-?\d{1,9})|\/(compare))?$/.exec(path) ?? [];
  if (job) return jobView(run, Number(job));
  if (compare) return compareView(run);
  if (run) return runView(run);
  return { "#/changes": changesView, "#/grants": grantsView }[path] ?? runsView();
}

function header() {
  const kind = failure?.kind;
  const link = kind === "lost" ? "Offline" : kind === "locked" ? "Locked" : heardAt ? "Live" : "Connecting";
  const section = Object.values(SECTIONS).includes(current.path) ? current.path : "#/";
  const sections = Object.entries(SECTIONS).map(([name, path]) =>
    h("a", { href: backTo(path), "aria-current": path === section && "page" }, name),
  );
  return h(
    "header.top",
    {},
    h("a.brand", { href: "#/" }, "mur-mcp"),
    h("nav.tabs", { "aria-label": "Sections" }, sections),
    h("span.link", { "data-link": link }, link),
  );
}

/** @param {Circumstances} answer */
function trouble({ store_problem }) {
  if (!failure) return store_problem && banner("stopped", "This may be out of date", store_problem);
  const { kind, message } = failure;
  if (kind === "refused") return banner("failed", FAILURES[kind], message);
  const asOf = `This is how things stood at ${clock(heardAt)}.`;
  return banner("dead", FAILURES[kind], `${message} ${asOf}`, kind === "lost" && " Trying again…");
}

function draw() {
  if (address.path !== current.path) {
    current = { path: address.path, view: viewFor(address.path), arriving: heardAt > 0 };
    if (failure?.kind === "refused") failure = null;
    closeDialog();
  }
  const { path, shown } = current;
  const nothing = failure ? blank(FAILURES[failure.kind], failure.message) : h("p.none", {}, "Loading…");
  document.title = shown ? `${shown.title} · mur-mcp` : "mur-mcp";
  const above = shown?.trail.map(([name, to]) => h("a", { href: backTo(to) }, name));
  const content = [
    header(),
    h("div.troubles", { role: "alert" }, shown && trouble(shown.answer)),
    h(
      "main",
      { key: path, class: failure && failure.kind !== "refused" && "cut-off" },
      above?.length ? h("nav.trail", { "aria-label": "Views above this one" }, above) : null,
      shown?.body() ?? nothing,
    ),
    keyHelp(),
    notices(),
    dialog(),
  ];
  drawSteadily(() => render(root, content));
  if (shown && current.arriving) {
    current.arriving = false;
    // A host's frame must not take the keys from its conversation.
    if (document.hasFocus()) root.querySelector("h1")?.focus({ preventScroll: true });
    window.scrollTo(0, lastScroll());
  }
}

async function look() {
  const asked = current;
  try {
    asked.shown = await asked.view();
    [failure, heardAt] = [null, Date.now() / 1000];
  } catch (error) {
    if (asked === current) failure = error instanceof Failure ? error : new Failure("refused", `${error}`);
  }
  draw();
}

/** @param {MouseEvent} event */
function followLink(event) {
  const to = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
  if (to && to[0] === "#" && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(to);
  }
}

/**
 * @param {string} first The address to show.
 * @param {{live: number, idle: number}} pause Between two looks, in milliseconds.
 * @param {AbortSignal} [closed]
 */
export async function runPage(first, pause, closed) {
  signals.addEventListener("redraw", draw);
  signals.addEventListener("refresh", draw);
  document.addEventListener("click", followLink);
  document.addEventListener("visibilitychange", refresh);
  obeyKeys();
  show(first);
  while (!closed?.aborted) {
    const { promise: due, resolve } = Promise.withResolvers();
    signals.addEventListener("refresh", resolve);
    await look();
    const wait = current.shown?.live === false ? pause.idle : pause.live;
    setTimeout(resolve, wait * (document.hidden ? HIDDEN_SLOWDOWN : 1));
    await due;
    signals.removeEventListener("refresh", resolve);
  }
}
