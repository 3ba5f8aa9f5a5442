// Signing in, choosing the page, and keeping it fresh.
// A page has `load`, which fetches, and `view`, which builds what to show from that.

import { beginSession, get, token } from "./api.js";
import { card, h, prose, show } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { overviewPage } from "./overview.js";

const REFRESH_MS = 2000;
const [header, alert, main] = ["header", "#alert", "main"].map((it) => document.querySelector(it));
let page, me, timer;
let loaded = false;
let turn = 0;
let failedAction = "";

const shell = {
  get me() {
    return me;
  },
  draw: () => loaded && show(main, page.view()),
  refresh,
  async act(action) {
    failedAction = await action().then(() => "", (error) => error.message);
    await refresh();
  },
};

async function refresh() {
  clearTimeout(timer);
  if (!token.get()) return signIn("");
  const own = ++turn;
  const isCurrent = () => own === turn;
  const began = performance.now();
  let trouble = "";
  try {
    me ??= await get("me");
    await page.load(isCurrent);
  } catch (error) {
    if (error.status === 401 && isCurrent()) return signIn(error.message);
    trouble = error.message + (loaded ? ". What you see may be out of date." : "");
  }
  if (!isCurrent()) return;
  loaded ||= !trouble;
  drawHeader();
  show(alert, prose(trouble || failedAction));
  shell.draw();
  // A slow answer means a large cluster or a busy server, so it is asked less often.
  const took = trouble ? 0 : Math.min(3000, performance.now() - began);
  const pause = Math.max(REFRESH_MS, 10 * took);
  if (!document.hidden) timer = setTimeout(refresh, pause);
}

function drawHeader() {
  const onJobs = location.hash.startsWith("#/jobs");
  const link = (text, href, here) => h("a", { href, "aria-current": here && "page" }, text);
  document.title = `${page.title?.() ?? ""}${me?.server ?? ""} · Torsion`;
  show(
    header,
    h("img", { src: "icon.svg", alt: "" }),
    h("strong", {}, me?.server ?? "Torsion"),
    me && h("nav", {}, link("Overview", "#/", !onJobs), link("Jobs", "#/jobs", onJobs)),
    me && h("span.faint", {}, me.user, me.operator && " (admin)"),
    me && h("button", { onclick: () => signIn("") }, "Sign out"),
  );
}

function signIn(why) {
  token.forget();
  clearTimeout(timer);
  [me, loaded] = [undefined, false];
  turn += 1;
  const onsubmit = (event) => {
    event.preventDefault();
    signInWith(event.target.elements.token.value);
  };
  const field = h("input", { name: "token", type: "password", "aria-label": "Token", required: "" });
  drawHeader();
  show(alert, prose(why));
  show(
    main,
    card(
      "Sign in",
      null,
      h("p", {}, prose("Run `torsion api-token` on the cluster, and paste what it prints.")),
      h("form.tools", { onsubmit }, field, h("button", {}, "Sign in")),
    ),
  );
}

function signInWith(text) {
  clearTimeout(timer);
  me = undefined;
  turn += 1;
  beginSession(text).then(route, (error) => signIn(error.message));
}

function route() {
  if (location.hash.startsWith("#token=")) {
    const text = location.hash.slice("#token=".length);
    history.replaceState(null, "", "#/");
    return signInWith(text);
  }
  // Version 0.1.0 kept the API token itself.
  if (token.get()?.startsWith("torsion_")) return signInWith(token.get());
  const [path, query] = location.hash.split("?");
  const [, section, id] = path.split("/");
  if (section !== "jobs") page = overviewPage(shell);
  else page = id ? jobPage(shell, id) : jobsPage(shell, new URLSearchParams(query));
  [loaded, failedAction] = [false, ""];
  main.replaceChildren();
  refresh();
}

addEventListener("hashchange", route);
document.addEventListener("visibilitychange", () => document.hidden || !me || refresh());
route();
