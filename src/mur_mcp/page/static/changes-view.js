// The change sets of a project, or of all, newest first: to find the command that broke something, and unapplied work.

import { numberParam, param, withParams } from "./address.js";
import { changeButtons, changesAddress, firstPaths, makerOf } from "./changes.js";
import { h } from "./dom.js";
import { ago } from "./format.js";
import { badge, chip, pageLinks, title } from "./parts.js";
import { read } from "./server.js";

/**
 * @param {ChangeRow} set
 * @param {number} now
 */
function row(set, now) {
  const where = [makerOf(set), set.run_id, set.in_place ? "in place" : "in a copy", !param("project") && set.project];
  const when = h("span.sub", { title: new Date(set.at * 1000).toLocaleString() }, ago(set.at, now));
  const link = h(
    "a.row.what",
    { href: changesAddress(set), "data-row": true },
    h("span.name", {}, set.summary),
    h("span.sub", {}, `${set.diffstat}: ${firstPaths(set)}`),
    h("span.sub", {}, where.filter(Boolean).join(" · ")),
  );
  return h(
    "li.change",
    { key: set.id },
    link,
    h("div.actions", {}, when, set.state && badge(set.state), changeButtons(set)),
  );
}

/** @type {import("./page.js").View} */
export const changesView = async () => {
  const [state, before] = [param("state"), numberParam("before")];
  const answer = await read("changes", { project: param("project"), state, before });
  const { project, projects, sets, older, now } = answer;
  const unapplied = projects.reduce((sum, each) => sum + (!project || each.path === project ? each.unapplied : 0), 0);
  const folders = projects.map(({ path, shown, unapplied: count }) =>
    chip(
      "project",
      path,
      h("span", { title: shown }, shown.split("/").at(-1)),
      count > 0 && h("span.sub", {}, `${count} unapplied`),
    ),
  );
  const body = () => [
    title("Changes"),
    h(
      "div.toolbar",
      {},
      h("nav.chips", { "aria-label": "Projects" }, chip("project", "", "All projects"), folders),
      h(
        "nav.chips",
        { "aria-label": "States" },
        chip("state", "", "All"),
        chip("state", "unapplied", `${unapplied} unapplied`),
      ),
    ),
    project && h("code", {}, projects.find(({ path }) => path === project)?.shown ?? project),
    sets.length
      ? h(
          "ol.rows",
          { "aria-label": "Change sets" },
          sets.map((set) => row(set, now)),
        )
      : h("p.none", {}, state ? "Nothing waits to be applied." : "No job has changed a project yet."),
    pageLinks(
      before !== undefined && h("a.button", { href: withParams({ before: null }) }, "Newest"),
      older !== null && h("a.button", { href: withParams({ before: older }) }, "Older"),
    ),
  ];
  return { title: "Changes", answer, trail: [], live: false, body };
};
