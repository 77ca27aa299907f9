// What a job or a fleet changed: the diff, under a list of its files that lead into it.

import { withParams } from "./address.js";
import { h } from "./dom.js";
import { logPanel } from "./log-pane.js";
import { lineCounts } from "./parts.js";
import { read } from "./server.js";

/** @param {Requests["changes"]} name */
export function changesPanel(name) {
  const loadDiff = logPanel(name);
  return async () => {
    const [{ files, more }, diff] = await Promise.all([read("changes", name), loadDiff()]);
    const row = (/** @type {FilePatch} */ patch) => {
      const href = withParams({ at: patch.start });
      return h("li", {}, h("a.row.file", { href, "data-row": true }, h("code", {}, patch.path), lineCounts(patch)));
    };
    return () => [
      files.length > 0 && h("ul.rows.files", { "aria-label": "Changed files" }, files.map(row)),
      more && h("p.sub", {}, `Only the first ${files.length} files are listed; the diff has them all.`),
      diff(),
    ];
  };
}
