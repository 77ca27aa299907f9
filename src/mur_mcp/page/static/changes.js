// What a job or a fleet changed: the files, and the diff.

import { h } from "./dom.js";
import { LogPane } from "./log-pane.js";
import { lineCounts } from "./parts.js";

/** @import { Answers, LogName } from "./shapes.d.ts" */
/** @import { Connection } from "./connection.js" */

/** A diff, under a list of its files that lead into it. */
export class Changes {
  /** @type {Answers["changes"]} */
  #changes = { files: [], more: false };

  /**
   * @param {Connection} connection
   * @param {LogName} name
   */
  constructor(connection, name) {
    this.connection = connection;
    this.diff = new LogPane(connection, name);
  }

  async refresh() {
    this.#changes = await this.connection.read("changes", this.diff.name);
    await this.diff.refresh();
  }

  draw() {
    const { files, more } = this.#changes;
    const rows = files.map((patch) => {
      const href = this.connection.address({ at: patch.start });
      return h("li", {}, h("a.row.file", { href, "data-row": true }, h("code", {}, patch.path), lineCounts(patch)));
    });
    return [
      files.length > 0 && h("ul.rows.files", { "aria-label": "Changed files" }, rows),
      more && h("p.sub", {}, `Only the first ${files.length} files are listed; the diff has them all.`),
      this.diff.draw(),
    ];
  }
}
