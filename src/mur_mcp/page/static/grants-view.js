// What a person has let each project's jobs reach.

import { dialogButton } from "./buttons.js";
import { h } from "./dom.js";
import { ago } from "./format.js";
import { grantLine, title } from "./parts.js";
import { read } from "./server.js";

/**
 * @param {RememberedRow} grant
 * @param {Circumstances} answer
 */
function row(grant, { now, by_person }) {
  const body = [
    h("p", {}, grantLine(grant)),
    h("p", {}, "The next call that needs it asks you again. Runs under way keep it."),
  ];
  const revoke = dialogButton({
    title: "Revoke this grant?",
    body,
    label: "Revoke",
    request: () => ({ op: "revoke", grant: grant.id }),
  });
  return h(
    "li.change",
    { key: grant.id },
    h("span.row", {}, grantLine(grant)),
    h("div.actions", {}, h("span.sub", {}, ago(grant.at, now)), by_person && revoke),
  );
}

/** @type {import("./page.js").View} */
export const grantsView = async () => {
  const answer = await read("grants", {});
  const projects = [...Map.groupBy(answer.grants, ({ project }) => project)];
  const body = () => [
    title("Grants"),
    projects.map(([project, grants]) =>
      h(
        "section",
        { key: project, "aria-label": project },
        h("h2.path", {}, project),
        h(
          "ul.rows",
          {},
          grants.map((grant) => row(grant, answer)),
        ),
      ),
    ),
    projects.length === 0 &&
      h("p.none", {}, "No grant is remembered. One that you approve for a project appears here."),
    projects.length > 0 && !answer.by_person && h("p", {}, "To revoke one, run ", h("code", {}, "mur-mcp ui"), "."),
  ];
  return { title: "Grants", answer, trail: [], live: false, body };
};
