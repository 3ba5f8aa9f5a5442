// The page that lists jobs. The server does the searching and paging, so any number of jobs works.

import { getJson } from "./api.js";
import { buttonGroup, card, h, table } from "./dom.js";
import { formatCount, formatDuration, formatTime, jobUrl, shortJobId } from "./format.js";

const JOBS_PER_PAGE = 50;
// A search is sent once the user has stopped typing for this long.
const TYPING_PAUSE_MS = 150;
// The exit status of a job that was deleted while it ran.
const DELETED_EXIT_STATUS = 271;
const HEADINGS = ["Job", "Name", "User", "Queue", "State", "Slots", "Submitted", "Ran", ""];
// The states that each of the filter's buttons selects.
const STATES_BY_FILTER = {
  All: [],
  Running: ["running", "suspended", "exiting"],
  Queued: ["queued"],
  Held: ["held", "waiting"],
  Complete: ["complete"],
};

// `filters` is the query in the page's URL, which has `text`, `state` and `whose`.
export function jobsPage(app, filters) {
  const jobTable = pagedJobTable(app, "jobs", searchQuery);
  let refreshTimer;

  function stateFilter() {
    const state = filters.get("state");
    return Object.hasOwn(STATES_BY_FILTER, state) ? state : "All";
  }

  function searchQuery() {
    return [
      ["text", filters.get("text")?.trim() ?? ""],
      ["user", filters.get("whose") === "Mine" ? app.identity.user : ""],
      ...STATES_BY_FILTER[stateFilter()].map((state) => ["state", state]),
    ];
  }

  function setFilter(name, value, delayMs = 0) {
    filters.set(name, value);
    history.replaceState(null, "", `#/jobs?${filters}`);
    jobTable.goToFirstPage();
    clearTimeout(refreshTimer);
    refreshTimer = setTimeout(app.refresh, delayMs);
  }

  function filterControls() {
    return h(
      ".tools",
      {},
      h("input", {
        type: "search",
        placeholder: "Name, number, user or account",
        "aria-label": "Search",
        maxlength: 256,
        value: filters.get("text"),
        oninput: (event) => setFilter("text", event.target.value, TYPING_PAUSE_MS),
      }),
      buttonGroup(Object.keys(STATES_BY_FILTER), stateFilter(), (state) =>
        setFilter("state", state),
      ),
      buttonGroup(["Everyone", "Mine"], filters.get("whose") ?? "Everyone", (whose) =>
        setFilter("whose", whose),
      ),
    );
  }

  return { load: jobTable.load, view: () => card("Jobs", filterControls(), jobTable.view()) };
}

// Makes a table of the jobs that the route `path` lists, with buttons that move between its pages.
// `getQuery` returns the route's other parameters, as pairs of a name and a value.
export function pagedJobTable(app, path, getQuery = () => []) {
  let cursors = []; // The cursor of each page after the first, up to the page that is shown.
  let page;

  async function load(isCurrent) {
    const query = [...getQuery(), ["limit", JOBS_PER_PAGE]];
    if (cursors.length) query.push(["cursor", cursors.at(-1)]);
    const newPage = await getJson(path, query);
    if (isCurrent()) page = newPage;
  }

  function goToFirstPage() {
    cursors = [];
  }

  function pageButton(label, isEnabled, newCursors) {
    const onclick = () => {
      cursors = newCursors;
      app.refresh();
    };
    return h("button", { disabled: isEnabled ? null : "", onclick }, label);
  }

  function view() {
    return [
      page.items.length
        ? table(HEADINGS, page.items.map(jobRow))
        : h("p.faint", {}, "No job matches."),
      h(
        ".tools",
        {},
        pageButton("Previous", cursors.length > 0, cursors.slice(0, -1)),
        pageButton("Next", page.next !== null, [...cursors, page.next]),
      ),
    ];
  }

  return { load, view, goToFirstPage };
}

function jobRow(job) {
  const remark = jobRemark(job);
  return [
    h("a", { href: jobUrl(job.id) }, shortJobId(job.id)),
    h(".cut.name", { title: job.name }, job.name),
    job.user,
    job.queue,
    stateBadge(job),
    formatCount(job.slots),
    formatTime(job.submitted_at, "short"),
    job.started_at && formatDuration(job.walltime_s),
    h(".cut.faint", { title: remark }, remark),
  ];
}

// Returns the most useful single fact about a job, for the table's last column.
function jobRemark(job) {
  if (job.elements && !job.output_trouble) return describeProgress(job.elements);
  if (job.reason) return job.reason;
  if (job.exit_status) return `exit status ${job.exit_status}`;
  return job.nodes.join(", ");
}

// Builds a coloured label with the job's state, or with its outcome if it is complete.
export function stateBadge(job) {
  const label = stateOrOutcome(job);
  if (label === "succeeded" && job.output_trouble)
    return h("span.badge.minor", {}, "output missing");
  return h(`span.badge.${label}`, {}, label);
}

function stateOrOutcome(job) {
  if (job.state !== "complete") return job.state;
  if (job.exit_status === null || job.exit_status === DELETED_EXIT_STATUS) return "deleted";
  return job.exit_status === 0 ? "succeeded" : "failed";
}

// Describes how many of an array's elements have ended, are running and have failed.
export function describeProgress({ total, succeeded, failed, running }) {
  const parts = [
    `${formatCount(succeeded + failed)} of ${formatCount(total)} ended`,
    `${formatCount(running)} running`,
  ];
  if (failed) parts.push(`${formatCount(failed)} failed`);
  return parts.join(", ");
}
