// The dashboard's entry point. It chooses the page, refreshes it, and draws the frame around it.
//
// A page is an object with these functions:
//
// - `load(isCurrent)` fetches the page's data. It must discard the data if `isCurrent()` has become
//   false, which means that a newer refresh has begun.
// - `view()` builds the page's elements from that data.
// - `title()` returns the start of the window's title.

import { getJson } from "./api.js";
import { h, render } from "./dom.js";
import { TIME_ZONE, formatTime, now } from "./format.js";
import { forgetAim, keepingPlace, resetPlace } from "./keep_place.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { nodePage } from "./pages/node.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { signInForm } from "./pages/sign_in.js";
import { usagePage } from "./pages/usage.js";
import { card, withInlineCode } from "./parts/widgets.js";
import { Refresher } from "./refresher.js";
import { beginSession, endSession, onSignOutElsewhere, sessionToken } from "./session.js";

const TOKEN_LINK_PREFIX = "#token=";
const TYPING_PAUSE_MS = 200;
const SECTIONS = { "": "Overview", jobs: "Jobs", nodes: "Nodes", usage: "Usage" };

const header = document.querySelector("header");
const main = document.querySelector("main");
const footer = document.querySelector("footer");
const alertBar = document.querySelector("#alert");

let page;
let section = "";
let loadedAt = null; // When the page's data was last fetched.
let loadError = null;
let notice = null; // What came of the user's last action: its `text` and its `tone`.
let isActing = false;
const refresher = new Refresher(loadPage, drawStatus);

// What a page may use of the application.
const app = {
  identity: undefined, // The signed-in user, from /me.
  query: new URLSearchParams(), // The query in the page's address.
  setQuery,
  open,
  redraw,
  runAction,
};

// Goes to another page at once, so that a notice which is set afterwards is shown there.
function open(address) {
  history.pushState(null, "", address);
  route();
}

// Changes the query in the address, and refreshes the page. An empty value removes its parameter,
// and a list repeats it. Back returns to the old query, except with `replace`, as for typing.
function setQuery(changes, { replace = false } = {}) {
  for (const [name, value] of Object.entries(changes)) {
    app.query.delete(name);
    for (const item of [value].flat()) if (item) app.query.append(name, item);
  }
  const path = location.hash.split("?")[0] || "#/";
  const address = app.query.size ? `${path}?${app.query}` : path;
  history[replace ? "replaceState" : "pushState"](null, "", address);
  forgetAim();
  refresher.restart(replace ? TYPING_PAUSE_MS : 0);
}

// Runs something that the user asked for, such as holding a job. It may return a list of warnings.
async function runAction(action) {
  if (isActing) return;
  isActing = true;
  try {
    const warnings = await action();
    notice = warnings?.length ? { text: warnings.join("; "), tone: "minor" } : null;
  } catch (error) {
    notice = { text: error.message, tone: "serious", isAboutOutage: error.isOutage };
  }
  isActing = false;
  drawStatus();
  refresher.restart();
}

async function loadPage(isCurrent) {
  try {
    app.identity ??= await getJson("me");
    await page.load(isCurrent);
    if (!isCurrent()) return;
    // An action's complaint about an outage is no longer true once the outage is over.
    if (notice?.isAboutOutage) notice = null;
    loadError = null;
    loadedAt = now();
  } catch (error) {
    if (!isCurrent()) return;
    if (error.status === 401) {
      signOut(error.message, { everywhere: false });
      return;
    }
    // A job that was purged, or a node that was deleted, must not stay on show.
    if (error.status === 404) loadedAt = null;
    loadError = error;
  }
  drawHeader();
  redraw();
}

// Draws the page again from the data that it already has.
function redraw() {
  if (loadedAt) {
    keepingPlace(() => render(main, page.view()));
  } else if (loadError) {
    const hasBadQuery = loadError.status === 400 && app.query.size > 0;
    const advice = h("a", { href: location.hash.split("?")[0] }, "Open it without the filters");
    const cause = h("p", {}, withInlineCode(loadError.message));
    render(main, card("This page cannot be shown", null, cause, hasBadQuery && advice));
  }
}

function drawHeader() {
  const { identity } = app;
  document.title = [loadedAt && page.title(), identity?.server, "Torsion"]
    .filter(Boolean)
    .join(" · ");
  const links = Object.entries(SECTIONS).map(([name, label]) =>
    h("a", { href: `#/${name}`, "aria-current": name === section && "page" }, label),
  );
  render(
    header,
    h("img", { src: "icon.svg", alt: "" }),
    h("strong", {}, identity?.server ?? "Torsion"),
    identity && [
      h("nav", {}, links),
      h("span.faint", {}, identity.user, identity.operator && " (admin)"),
      h("button", { onclick: () => signOut("", { everywhere: true }) }, "Sign out"),
    ],
  );
}

// Shows how fresh the data is, and what came of the last action.
function drawStatus() {
  const isWaiting = refresher.isOverdue && !loadedAt && !loadError;
  const isStale = Boolean(loadedAt && (loadError || refresher.isOverdue));
  document.body.classList.toggle("stale", isStale);
  const cause = loadError?.message ?? "An answer from torsion web is overdue";
  const staleText = `${cause}. What you see is from ${formatTime(loadedAt)}, and may be out of date.`;
  const dismiss = () => {
    notice = null;
    drawStatus();
  };
  render(
    alertBar,
    isWaiting && h("p.minor", {}, "Waiting for an answer from torsion web."),
    isActing && h("p.minor", { key: "acting" }, "Waiting for your last action to finish."),
    isStale && h("p.serious", { key: "stale" }, h("span", {}, withInlineCode(staleText))),
    notice &&
      h(
        `p.${notice.tone}`,
        { key: "notice" },
        h("span", {}, withInlineCode(notice.text)),
        h("button", { onclick: dismiss }, "Dismiss"),
      ),
  );
  render(footer, loadedAt && `Updated at ${formatTime(loadedAt)}. Times are in ${TIME_ZONE}.`);
}

// Shows the form for a token, with the reason if there is one.
function signOut(reason, options) {
  endSession(options);
  refresher.stop();
  app.identity = undefined;
  loadedAt = loadError = null;
  notice = reason ? { text: reason, tone: "serious" } : null;
  drawHeader();
  drawStatus();
  render(main, signInForm(signIn));
}

// A token that is refused leaves the user signed in as before.
async function signIn(token) {
  try {
    await beginSession(token);
    app.identity = undefined;
    route();
  } catch (error) {
    route();
    const outcome = sessionToken() ? ". You are still signed in as before." : "";
    notice = { text: error.message + outcome, tone: "serious" };
    drawStatus();
  }
}

// Shows the page that the address names, or signs in with the token in the address.
function route() {
  if (location.hash.startsWith(TOKEN_LINK_PREFIX)) {
    const token = location.hash.slice(TOKEN_LINK_PREFIX.length);
    history.replaceState(null, "", "#/");
    signIn(token);
    return;
  }
  if (!sessionToken()) {
    signOut("", { everywhere: false });
    return;
  }
  const [path, ...query] = location.hash.split("?");
  const [, givenSection = "", encodedName] = path.split("/");
  section = Object.hasOwn(SECTIONS, givenSection) ? givenSection : "";
  app.query = new URLSearchParams(query.join("?"));
  page = pageFor(encodedName);
  loadedAt = loadError = notice = null;
  main.replaceChildren();
  resetPlace();
  refresher.restart();
}

function pageFor(encodedName) {
  if (section === "jobs") return encodedName ? jobPage(app, encodedName) : jobsPage(app);
  if (section === "nodes") return encodedName ? nodePage(app, encodedName) : nodesPage(app);
  return section === "usage" ? usagePage(app) : overviewPage(app);
}

addEventListener("hashchange", route);
onSignOutElsewhere(() => signOut("You have signed out in another tab.", { everywhere: false }));
route();
