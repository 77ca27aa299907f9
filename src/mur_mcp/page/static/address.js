// The address holds all that a person has chosen, so that a reload or a shared link shows the same.

import { refresh } from "./signals.js";

export const address = { path: "#/", params: new URLSearchParams() };
/** @type {Map<string, {to: string, scrolled: number}>} How each view was when it was left. */
const left = new Map();
/** @type {(to: string, replace: boolean) => void} */
let remember;

/** @param {typeof remember} keeper Keeps each new address: in a tab's history, or with a host. */
export function rememberWith(keeper) {
  remember = keeper;
}

/** @param {string} to */
export function show(to) {
  const [path, ...query] = to.split("?");
  if (path !== address.path) left.set(address.path, { to: withParams({}), scrolled: window.scrollY });
  Object.assign(address, { path, params: new URLSearchParams(query.join("?")) });
  refresh();
}

/** @param {string} to With `replace`, it leaves no step in the history. */
export function go(to, replace = false) {
  remember(to, replace);
  show(to);
}

/** @param {string} name */
export function param(name) {
  return address.params.get(name) ?? "";
}

/** @param {string} name */
export function numberParam(name) {
  return /^\d{1,15}$/.test(param(name)) ? Number(param(name)) : undefined;
}

/** @param {Record<string, string | number | null>} changes To this view's parameters. An empty one is left out. */
export function withParams(changes) {
  const params = new URLSearchParams(address.params);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === "") params.delete(name);
    else params.set(name, String(value));
  }
  return params.size ? `${address.path}?${params}` : address.path;
}

/**
 * @param {string} run
 * @param {number} [job]
 */
export function addressOf(run, job) {
  return `#/runs/${encodeURIComponent(run)}${job === undefined ? "" : `/jobs/${job}`}`;
}

/** @param {string} path Gives its address with the filter that it last had. */
export function backTo(path) {
  return left.get(path)?.to ?? path;
}

/** How far this view was scrolled, if it was left at this very address. */
export function lastScroll() {
  const last = left.get(address.path);
  return last?.to === withParams({}) ? last.scrolled : 0;
}

/** @type {(run: string) => [string, string][]} */
export const trailTo = (run) => [
  ["Runs", "#/"],
  [run, addressOf(run)],
];
