// The table of jobs or elements, and the filters that the list of jobs and an array's page share.

import { h } from "../dom.js";
import { capitalised, formatCount, formatDuration, formatRow, formatTime } from "../format.js";
import { jobLink, listOf, nodeLink } from "./links.js";
import { badge, buttonGroup, table } from "./widgets.js";

export const JOBS_PER_PAGE = 50;
const STATES = ["running", "queued", "held", "waiting", "suspended"];
const OUTCOMES = ["succeeded", "failed", "deleted"];

// Returns the filters in the address that apply to single elements, as the REST API takes them.
export function elementFilters(app) {
  const names = ["state", "outcome", "node", "since"];
  return Object.fromEntries(names.map((name) => [name, app.query.get(name)?.trim()]));
}

// Builds the buttons that choose a state or an outcome.
export function stateButtons(app) {
  const { state, outcome, since } = elementFilters(app);
  const chosen = outcome || state || "";
  const values = new Set(["", ...STATES, ...OUTCOMES, chosen]);
  const choices = [...values].map((value) => [value, capitalised(value || "all")]);
  const choose = (value) => {
    const isOutcome = OUTCOMES.includes(value);
    app.setQuery({
      state: !isOutcome && value,
      outcome: isOutcome && value,
      since: isOutcome && since,
      after: null,
    });
  };
  const forgetSince = () => app.setQuery({ since: null, after: null });
  return [
    buttonGroup(choices, chosen, choose),
    since &&
      h(
        "button",
        { title: "Remove this filter", onclick: forgetSince },
        `Ended since ${formatTime(since, "short")} ✕`,
      ),
  ];
}

// Builds a table of jobs. An array's link passes the `filters` on to that array's own page.
export function jobTable(jobs, filters = {}) {
  const hasRows = jobs.some((job) => job.row);
  const columns = [
    ["Job", (job) => jobLink(job.id, job.elements ? filters : {}), "plain"],
    ["State", (job) => stateCell(job, filters), "plain"],
    ["Name", (job) => shortened(job.name), "plain.name"],
    hasRows && ["Row", (job) => shortened(formatRow(job.row)), "name"],
    ["User", (job) => job.user],
    ["Queue", (job) => job.queue],
    ["Slots", (job) => formatCount(job.slots), "number"],
    ["Nodes", (job) => listOf(job.nodes, nodeLink, 1)],
    ["Submitted", (job) => formatTime(job.submitted_at, "short")],
    ["Ended", (job) => job.ended_at && formatTime(job.ended_at, "short")],
    ["Ran", (job) => job.started_at && formatDuration(job.walltime_s)],
    ["", (job) => shortened(jobRemark(job)), "plain.faint.rest"],
  ];
  return table(columns.filter(Boolean), jobs, (job) => job.id);
}

function shortened(text) {
  return text && h(".cut", { title: text }, text);
}

// With a filter, an array's row stands for those of its elements that match.
function stateCell(job, { state, outcome, since }) {
  const wanted = outcome || state || (since && "ended");
  if (!job.elements || !wanted) return stateBadge(job);
  const colour = [...STATES, ...OUTCOMES].includes(wanted) ? wanted : "queued";
  return badge(colour, `${formatCount(job.matches)} ${wanted}`);
}

// Returns the most useful single fact about a job, for the table's last column.
function jobRemark(job) {
  if (job.elements && !job.output_trouble) return describeElements(job.elements);
  const status = job.outcome === "failed" && `exit status ${job.exit_status}`;
  return [status, job.reason].filter(Boolean).join(": ");
}

// Builds a coloured label with the job's state, or with its outcome if it is complete.
export function stateBadge(job) {
  if (job.outcome === "succeeded" && job.output_trouble) return badge("minor", "output missing");
  return badge(job.outcome ?? job.state);
}

// Names one of an array's counts. Its `waiting` includes the states queued and held.
export const elementsLabel = (state) => (state === "waiting" ? "yet to run" : state);

// Says how many of an array's elements are in each state.
export function describeElements(elements) {
  const parts = ["running", "waiting", ...OUTCOMES]
    .filter((state) => elements[state])
    .map((state) => `${formatCount(elements[state])} ${elementsLabel(state)}`);
  return parts.join(", ");
}
