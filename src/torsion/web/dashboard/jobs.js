// The list of jobs. The server searches and pages, so its length does not matter here.

import { get } from "./api.js";
import { card, choice, h, table } from "./dom.js";
import { count, duration, jobLink, moment, shortId } from "./format.js";

const PAGE_JOBS = 50;
const TYPING_MS = 150;
const STATES = {
  All: [],
  Running: ["running", "suspended", "exiting"],
  Queued: ["queued"],
  Held: ["held", "waiting"],
  Complete: ["complete"],
};

export function badge(job) {
  const outcome = job.exit_status === 0 ? "succeeded" : "failed";
  const deleted = job.exit_status === null || job.exit_status === 271;
  const word = job.state !== "complete" ? job.state : deleted ? "deleted" : outcome;
  if (word === "succeeded" && job.output_trouble) return h("span.badge.minor", {}, "output missing");
  return h(`span.badge.${word}`, {}, word);
}

export function progress({ total, succeeded, failed, running }) {
  const failures = failed ? `, ${count(failed)} failed` : "";
  return `${count(succeeded + failed)} of ${count(total)} ended, ${count(running)} running${failures}`;
}

// A table of what `path` lists, with buttons to move through its pages.
export function pagedJobs(shell, path, query = () => []) {
  let cursors = [];
  let found;
  const turn = (to) => () => ((cursors = to), shell.refresh());
  const row = (job) => {
    const ending = job.exit_status ? `exit status ${job.exit_status}` : job.nodes.join(", ");
    const remark = job.elements && !job.output_trouble ? progress(job.elements) : job.reason || ending;
    return [
      h("a", { href: jobLink(job.id) }, shortId(job.id)),
      h(".cut.name", { title: job.name }, job.name),
      job.user,
      job.queue,
      badge(job),
      count(job.slots),
      moment(job.submitted_at, "short"),
      job.started_at && duration(job.walltime_s),
      h(".cut.faint", { title: remark }, remark),
    ];
  };
  return {
    rewind: () => (cursors = []),
    async load(isCurrent) {
      const cursor = cursors.slice(-1).map((it) => ["cursor", it]);
      const fresh = await get(path, [...query(), ["limit", PAGE_JOBS], ...cursor]);
      if (isCurrent()) found = fresh;
    },
    view: () => [
      found.items.length
        ? table(["Job", "Name", "User", "Queue", "State", "Slots", "Submitted", "Ran", ""], found.items.map(row))
        : h("p.faint", {}, "No job matches."),
      h(
        ".tools",
        {},
        h("button", { disabled: !cursors.length && "", onclick: turn(cursors.slice(0, -1)) }, "Previous"),
        h("button", { disabled: found.next === null && "", onclick: turn([...cursors, found.next]) }, "Next"),
      ),
    ],
  };
}

export function jobsPage(shell, filters) {
  const state = () => (Object.hasOwn(STATES, filters.get("state")) ? filters.get("state") : "All");
  const list = pagedJobs(shell, "jobs", () => [
    ["text", filters.get("text")?.trim() ?? ""],
    ["user", filters.get("whose") === "Mine" ? shell.me.user : ""],
    ...STATES[state()].map((it) => ["state", it]),
  ]);
  let typing;

  function set(name, value, delay = 0) {
    filters.set(name, value);
    history.replaceState(null, "", `#/jobs?${filters}`);
    list.rewind();
    clearTimeout(typing);
    typing = setTimeout(shell.refresh, delay);
  }

  const tools = () =>
    h(
      ".tools",
      {},
      h("input", {
        type: "search",
        placeholder: "Name, number, user or account",
        "aria-label": "Search",
        maxlength: 256,
        value: filters.get("text"),
        oninput: (event) => set("text", event.target.value, TYPING_MS),
      }),
      choice(Object.keys(STATES), state(), (it) => set("state", it)),
      choice(["Everyone", "Mine"], filters.get("whose") ?? "Everyone", (it) => set("whose", it)),
    );
  return { load: list.load, view: () => card("Jobs", tools(), list.view()) };
}
