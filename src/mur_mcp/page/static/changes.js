// A change set: its state, what can be done with it, its files and its diff.

import { addressOf, numberParam, param, withParams } from "./address.js";
import { dialogButton } from "./buttons.js";
import { h } from "./dom.js";
import { counted, jobName } from "./format.js";
import { logPanel } from "./log-pane.js";
import { badge, fileChange, pager } from "./parts.js";
import { read } from "./server.js";
import { redraw } from "./signals.js";

/** @type {Record<string, ("apply" | "undo" | "discard")[]>} */
const OFFERS = {
  unapplied: ["apply", "discard"],
  applied: ["undo"],
  undone: ["apply"],
  "half done": ["apply", "undo"],
  "partly applied": ["apply", "undo"],
};
const WORDING = {
  apply: ["Apply", "They are merged into this folder. If any conflicts with what changed since, nothing is changed."],
  undo: ["Undo", "They are taken back in this folder. What changed since stays; if it conflicts, nothing is changed."],
  discard: ["Discard", "They are deleted for good, and never reach this folder."],
};

/** @param {ChangeRow} set */
export function makerOf({ job, name, attempt }) {
  return job === null ? "the fleet" : `${jobName({ job, name })}${attempt > 1 ? `, attempt ${attempt}` : ""}`;
}

/** @param {ChangeRow} set */
export function changesAddress({ run_id, job, attempt }) {
  return `${addressOf(run_id, job ?? undefined)}?tab=changes&attempt=${attempt}`;
}

/** @param {ChangeRow} set */
export function firstPaths({ paths, count }) {
  return paths.join(", ") + (count > paths.length ? ` and ${(count - paths.length).toLocaleString()} more` : "");
}

/**
 * @param {ChangeRow} set
 * @param {string[]} [paths] Only these files.
 */
export function changeButtons(set, paths) {
  const { run_id: run, job, attempt, state, in_place } = set;
  const offers = (OFFERS[state] ?? []).filter((op) => op !== "discard" || (set.may_discard && !paths));
  return offers.map((op) => {
    const [verb, effect] = WORDING[op];
    const what = paths ? `${counted(paths.length, "file")} of` : in_place ? "what changed during" : "the changes of";
    const body = [
      h("p", {}, h("code", {}, paths?.join(", ") ?? firstPaths(set))),
      h("p", {}, effect),
      h("p", {}, h("code", {}, set.project)),
      op === "undo" &&
        in_place &&
        !paths &&
        h("p", {}, "Your own edits of that time are among them. To keep some, choose files under Changes."),
      op === "apply" &&
        paths &&
        h("p", {}, "A file that you choose is applied even if it would be held back otherwise."),
      set.notes.map((note) => h("p.caution", {}, note)),
    ];
    const label = paths ? `${verb} ${counted(paths.length, "file")}` : verb;
    const request = () => ({ op, run, job, attempt, state, ...(paths && { paths }) });
    return dialogButton(
      { title: `${verb} ${what} ${makerOf(set)}?`, body, label, request },
      op === "apply" && state !== "undone" ? "primary" : "",
    );
  });
}

/** @param {ChangeRow} set */
export function changeStrip(set) {
  return h(
    "section.strip",
    { "aria-label": "Its changes" },
    set.state && badge(set.state),
    h("a", { href: changesAddress(set) }, set.diffstat),
    h("span.sub", {}, set.in_place ? "changed in place while it ran" : "in a copy"),
    h("div.actions", {}, changeButtons(set)),
    set.notes.map((note) => h("p.caution", {}, note)),
  );
}

/** @param {FilesAnswer} answer */
function overlaps({ overlapping }) {
  const links = overlapping.map((other, index) => [
    index > 0 && ", ",
    h("a", { href: addressOf(other.run_id, other.job) }, `${jobName(other)} of ${other.run_id}`),
  ]);
  return links.length > 0 && h("p.sub", {}, "These ran in the same folder at the same time: ", links);
}

/**
 * The address holds the `files` page, and the `file` whose patch is shown in place of the whole diff.
 * @param {{run: string, job: number | null, attempt?: number}} name
 */
export function changesPanel(name) {
  /** @type {Set<string>} */
  const chosen = new Set();
  /** @type {{key: string, load: import("./parts.js").Panel} | undefined} */
  let diff;
  /** @param {FileRow} file */
  const row = (file) => {
    const onchange = () => {
      if (!chosen.delete(file.key)) chosen.add(file.key);
      redraw();
    };
    const box = h("input", {
      type: "checkbox",
      "aria-label": `Choose ${file.path}`,
      checked: chosen.has(file.key),
      onchange,
    });
    const isShown = file.key === param("file");
    const link = {
      href: withParams({ file: isShown ? null : file.key, at: null }),
      "data-row": true,
      "aria-current": isShown && "true",
    };
    return h("li.line", { key: file.key }, box, h("a.row.file", link, h("code", {}, file.path), fileChange(file)));
  };
  return async () => {
    const [answer, file] = [await read("files", { ...name, page: numberParam("page") }), param("file")];
    const { set, files } = answer;
    if (!set) return () => h("p.none", {}, "No changes are on record.");
    const key = `${set.attempt} ${file}`;
    if (diff?.key !== key) diff = { key, load: logPanel({ ...name, attempt: set.attempt, what: "diff", file }) };
    const drawDiff = await diff.load();
    const whole = file && h("a.button", { href: withParams({ file: null, at: null }) }, "Show the whole diff");
    return () => [
      overlaps(answer),
      pager(answer.paging),
      files.length > 0 && h("ul.rows.files", { "aria-label": "Changed files" }, files.map(row)),
      h("div.actions", {}, chosen.size > 0 && changeButtons(set, [...chosen]), whole),
      h("div", { key }, drawDiff()),
    ];
  };
}
