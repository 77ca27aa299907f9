// One line of a log or of a diff.

import { h } from "./dom.js";

/** @type {[RegExp, string][]} */
const DIFF_LINES = [
  [/^diff --git /, "file"],
  [/^(index |similarity |(\+\+\+|---) ("?[ab]\/|\/dev\/null))/, "about"],
  [/^@@/, "hunk"],
  [/^\+/, "added"],
  [/^-/, "removed"],
];

/** @param {string} colour Keeps its hue, at a lightness that can be read on either theme's ground. */
function readable(colour) {
  return `light-dark(oklch(from ${colour} min(l, 0.45) c h), oklch(from ${colour} max(l, 0.8) c h))`;
}

/** @param {LogSpan[]} spans Text in which marks stand for what cannot be seen. */
export function marked(spans) {
  return spans.map(({ text, effects }) => (effects ? h("span", { class: effects }, text) : text));
}

/**
 * Spans split where a match starts or ends, since one may cross a change of colour.
 * @param {LogLine} line
 * @param {string} text
 * @param {string} find
 */
function pieces(line, text, find) {
  const pattern = new RegExp(find.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  const edges = find ? [...text.matchAll(pattern)].flatMap(({ index, 0: found }) => [index, index + found.length]) : [];
  let [position, passed] = [0, 0];
  return line.spans.map(({ text: { length }, colour, ground, effects }) => {
    const end = position + length;
    const parts = [];
    while (position < end) {
      while (edges[passed] <= position) passed++;
      const part = text.slice(position, Math.min(end, edges[passed] ?? end));
      parts.push(passed % 2 ? h("mark", {}, part) : part);
      position += part.length;
    }
    if (!(colour || ground || effects)) return parts;
    // The theme's colours are all as bright as each other, so none can be read on another at full strength.
    const style = {
      color: colour ? readable(colour) : "",
      background: ground ? `color-mix(in srgb, ${ground} 25%, transparent)` : "",
    };
    return h("span", { class: effects, style }, parts);
  });
}

/**
 * @param {LogLine} line
 * @param {{isDiff: boolean, find?: string, isChosen?: boolean}} look
 */
export function logLine(line, { isDiff, find = "", isChosen }) {
  const text = line.spans.map((span) => span.text).join("");
  const kind = isDiff && DIFF_LINES.find(([pattern]) => pattern.test(text))?.[1];
  return h(
    "div.log-line",
    { key: line.offset, class: kind, "data-number": isDiff ? null : line.number, "aria-current": isChosen && "true" },
    h("span", {}, pieces(line, text, find)),
  );
}
