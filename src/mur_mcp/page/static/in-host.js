// Starts the page in the frame of an MCP Apps host, to which it speaks JSON-RPC by postMessage.

import { addressOf, rememberWith, show } from "./address.js";
import { notify } from "./notices.js";
import { runPage } from "./page.js";
import { Failure, sendWith } from "./server.js";

/**
 * @typedef {{theme?: string, containerDimensions?: {maxHeight?: number}, viewState?: {address?: string}}} HostContext
 * @typedef {{isError?: boolean, content?: {text?: string}[], structuredContent?: {run_id?: string}}} ToolResult
 * @typedef {{hostContext?: HostContext, hostCapabilities?: {viewState?: {readOnly?: boolean}}}} Greeting
 */

const PATIENCE_MS = 15_000;
const [LEAST_HEIGHT, MOST_HEIGHT] = [340, 720];
const METHOD_NOT_FOUND = -32601;

/** @type {Map<number, (reply: {result?: unknown, error?: {message: string}}) => void>} */
const awaited = new Map();
let lastId = 0;
let mostHeight = MOST_HEIGHT;
const teardown = new AbortController();
let hasMoved = false;

/** @param {object} message */
function post(message) {
  window.parent.postMessage({ jsonrpc: "2.0", ...message }, "*");
}

/**
 * @param {string} method
 * @param {object} params
 * @param {boolean} patient
 * @returns {Promise<unknown>}
 */
function ask(method, params, patient) {
  const id = ++lastId;
  return new Promise((resolve, reject) => {
    awaited.set(id, ({ result, error }) => {
      awaited.delete(id);
      if (error) reject(new Failure("lost", `The host cannot reach mur-mcp (${error.message}).`));
      else resolve(result);
    });
    if (!patient) setTimeout(() => awaited.get(id)?.({ error: { message: "no answer" } }), PATIENCE_MS);
    // JSON has no undefined, but postMessage would carry it.
    post({ id, method, params: JSON.parse(JSON.stringify(params)) });
  });
}

sendWith(async (request, patient) => {
  const result = /** @type {ToolResult} */ (await ask("tools/call", { name: "mur_page", arguments: request }, patient));
  if (result.isError) throw new Failure("refused", result.content?.[0]?.text ?? "The host refused it.");
  return result.structuredContent;
});

function reportHeight() {
  const height = Math.min(mostHeight, Math.max(LEAST_HEIGHT, document.body.offsetHeight));
  post({ method: "ui/notifications/size-changed", params: { height } });
}

/** @param {HostContext} context */
function adopt({ theme, containerDimensions }) {
  if (theme) document.documentElement.dataset.theme = theme;
  if (containerDimensions) mostHeight = Math.min(MOST_HEIGHT, containerDimensions.maxHeight ?? MOST_HEIGHT);
}

/**
 * Until a call has returned, the list of runs is on show.
 * @param {ToolResult} result
 */
function showResult({ isError, content, structuredContent }) {
  if (isError) notify("failed", content?.[0]?.text ?? "The call failed.");
  else if (structuredContent?.run_id && !hasMoved) show(addressOf(structuredContent.run_id));
}

window.addEventListener("message", ({ source, data }) => {
  if (source !== window.parent || data?.jsonrpc !== "2.0") return;
  const { id, method, params } = data;
  if (!method) awaited.get(id)?.(data);
  else if (method === "ui/notifications/tool-result") showResult(params);
  else if (method === "ui/notifications/host-context-changed") adopt(params);
  else if (method === "ping" || method === "ui/resource-teardown") post({ id, result: {} });
  else if (id !== undefined) post({ id, error: { code: METHOD_NOT_FOUND, message: `${method} is not served` } });
  if (method === "ui/resource-teardown") teardown.abort();
});

// A frame may not open a tab.
document.addEventListener("click", (event) => {
  const url = event.target instanceof Element && event.target.closest("a[target]")?.getAttribute("href");
  if (!url) return;
  event.preventDefault();
  ask("ui/open-link", { url }, true).catch(() => notify("stopped", `The host did not open ${url}.`));
});

document.documentElement.dataset.inHost = "";
const hello = { protocolVersion: "2026-01-26", appInfo: { name: "mur-mcp", version: "1" }, appCapabilities: {} };
const { hostContext = {}, hostCapabilities = {} } = /** @type {Greeting} */ (await ask("ui/initialize", hello, true));
const saved = hostContext.viewState?.address;

rememberWith((address) => {
  hasMoved = true;
  if (hostCapabilities.viewState && !hostCapabilities.viewState.readOnly) {
    // Without it, a reload only comes back to the run.
    ask("ui/set-view-state", { state: { address } }, false).catch(() => {});
  }
});

adopt(hostContext);
hasMoved = Boolean(saved);
post({ method: "ui/notifications/initialized" });
void runPage(saved ?? "#/", { live: 1000, idle: 10_000 }, teardown.signal);
new ResizeObserver(reportHeight).observe(document.body);
