// Starts the page in a browser's tab.

import { rememberWith, show } from "./address.js";
import { runPage } from "./page.js";
import { Failure, sendWith } from "./server.js";

const TOKEN = "mur-mcp token";
const PATIENCE_MS = 10_000;

/** Takes the token out of the address, so that an address can be shared. Storage is kept apart by port. */
function currentAddress() {
  const given = /^#token=([\w-]+)$/.exec(location.hash);
  if (given) localStorage.setItem(TOKEN, given[1]);
  if (!location.hash.startsWith("#/")) history.replaceState(null, "", "#/");
  return location.hash;
}

sendWith(async (request, patient) => {
  let response;
  let answer;
  try {
    response = await fetch("api", {
      method: "POST",
      headers: { Authorization: `Bearer ${localStorage.getItem(TOKEN)}`, "Content-Type": "application/json" },
      body: JSON.stringify(request),
      signal: patient ? null : AbortSignal.timeout(PATIENCE_MS),
    });
    answer = await response.json();
  } catch {
    throw new Failure("lost", "The server of this page does not answer. Runs of other servers go on.");
  }
  if (response.status === 401) {
    throw new Failure("locked", "It has no token, or its server has been restarted. Run “mur-mcp ui” to open it.");
  }
  if (!response.ok) throw new Failure("refused", answer.error);
  return answer;
});
// The page puts each view back where it was, once that has been drawn.
history.scrollRestoration = "manual";
rememberWith((to, replace) => history[replace ? "replaceState" : "pushState"](null, "", to));
window.addEventListener("popstate", () => show(currentAddress()));
void runPage(currentAddress(), { live: 500, idle: 1000 });
