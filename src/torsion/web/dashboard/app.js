// The dashboard's entry point. It signs the user in, chooses the page, and refreshes it.
//
// A page is an object with these functions:
//
// - `load(isCurrent)` fetches the page's data. It must discard the data if `isCurrent()` has become
//   false, which means that a newer refresh has begun.
// - `view()` builds the page's elements from that data.
// - `titlePrefix()`, which is optional, returns text for the start of the window's title.

import { beginSession, forgetToken, getJson, storedToken } from "./api.js";
import { card, h, render, withInlineCode } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { overviewPage } from "./overview.js";

const MIN_REFRESH_MS = 2000;
const MAX_REFRESH_MS = 30_000;
const TOKEN_LINK_PREFIX = "#token=";

const header = document.querySelector("header");
const alertBar = document.querySelector("#alert");
const main = document.querySelector("main");

let page;
let pageIsLoaded = false;
let identity; // The signed-in user, from /me.
let refreshTimer;
let latestRefresh = 0; // Increasing this makes every refresh that is in progress obsolete.
let actionError = ""; // Why the user's last action failed.

// What a page may use of the application.
const app = {
  get identity() {
    return identity;
  },
  redraw,
  refresh,
  runAction,
};

// Draws the page again from the data that it already has.
function redraw() {
  if (pageIsLoaded) render(main, page.view());
}

// Runs something that the user asked for, such as holding a job, and shows the result.
async function runAction(action) {
  try {
    await action();
    actionError = "";
  } catch (error) {
    actionError = error.message;
  }
  await refresh();
}

// Fetches the page's data, draws the page, and schedules the next refresh.
async function refresh() {
  clearTimeout(refreshTimer);
  if (!storedToken()) {
    showSignIn("");
    return;
  }
  latestRefresh += 1;
  const thisRefresh = latestRefresh;
  const isCurrent = () => thisRefresh === latestRefresh;
  const startedAt = performance.now();
  let loadError = "";
  try {
    identity ??= await getJson("me");
    await page.load(isCurrent);
  } catch (error) {
    if (error.status === 401 && isCurrent()) {
      showSignIn(error.message);
      return;
    }
    loadError = error.message;
    if (pageIsLoaded) loadError += ". What you see may be out of date.";
  }
  if (!isCurrent()) return;
  if (!loadError) pageIsLoaded = true;
  drawHeader();
  render(alertBar, withInlineCode(loadError || actionError));
  redraw();
  // A slow answer means a large cluster or a busy server, so the next refresh waits longer.
  const elapsedMs = loadError ? 0 : performance.now() - startedAt;
  const pauseMs = Math.max(MIN_REFRESH_MS, Math.min(MAX_REFRESH_MS, 10 * elapsedMs));
  if (!document.hidden) refreshTimer = setTimeout(refresh, pauseMs);
}

function drawHeader() {
  document.title = `${page?.titlePrefix?.() ?? ""}${identity?.server ?? ""} · Torsion`;
  const logo = [
    h("img", { src: "icon.svg", alt: "" }),
    h("strong", {}, identity?.server ?? "Torsion"),
  ];
  if (!identity) {
    render(header, logo);
    return;
  }
  const isOnJobs = location.hash.startsWith("#/jobs");
  render(
    header,
    logo,
    h(
      "nav",
      {},
      navigationLink("Overview", "#/", !isOnJobs),
      navigationLink("Jobs", "#/jobs", isOnJobs),
    ),
    h("span.faint", {}, identity.user, identity.operator && " (admin)"),
    h("button", { onclick: () => showSignIn("") }, "Sign out"),
  );
}

function navigationLink(text, href, isCurrentPage) {
  return h("a", { href, "aria-current": isCurrentPage && "page" }, text);
}

// Signs the user out, and shows the form for a token with the reason, if there is one.
function showSignIn(reason) {
  forgetToken();
  forgetIdentity();
  pageIsLoaded = false;
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.elements.token.value);
  };
  const tokenField = h("input", {
    name: "token",
    type: "password",
    "aria-label": "Token",
    required: "",
  });
  drawHeader();
  render(alertBar, withInlineCode(reason));
  render(
    main,
    card(
      "Sign in",
      null,
      h(
        "p",
        {},
        withInlineCode("Run `torsion api-token` on the cluster, and paste what it prints."),
      ),
      h("form.tools", { onsubmit }, tokenField, h("button", {}, "Sign in")),
    ),
  );
}

function signIn(token) {
  forgetIdentity();
  beginSession(token).then(route, (error) => showSignIn(error.message));
}

// Forgets who is signed in, and abandons the refreshes that were begun for that user.
function forgetIdentity() {
  clearTimeout(refreshTimer);
  identity = undefined;
  latestRefresh += 1;
}

// Shows the page that the URL's fragment names, or signs in with the token in the fragment.
function route() {
  if (location.hash.startsWith(TOKEN_LINK_PREFIX)) {
    const token = location.hash.slice(TOKEN_LINK_PREFIX.length);
    history.replaceState(null, "", "#/");
    signIn(token);
    return;
  }
  // Version 0.1.0 stored the API token itself, which must be exchanged for a session token.
  if (storedToken()?.startsWith("torsion_")) {
    signIn(storedToken());
    return;
  }
  page = pageFor(location.hash);
  pageIsLoaded = false;
  actionError = "";
  main.replaceChildren();
  refresh();
}

function pageFor(fragment) {
  const [path, query] = fragment.split("?");
  const [, section, jobId] = path.split("/");
  if (section !== "jobs") return overviewPage(app);
  if (jobId) return jobPage(app, jobId);
  return jobsPage(app, new URLSearchParams(query));
}

addEventListener("hashchange", route);
// A hidden tab is not refreshed, so it catches up when it is shown again.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && identity) refresh();
});
route();
