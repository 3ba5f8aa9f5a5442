// The page of one node: its state and health, its load, its jobs, and what has failed on it.

import { getJson } from "../api.js";
import { h } from "../dom.js";
import {
  counted,
  dayAgo,
  formatBytes,
  formatCount,
  formatDecimal,
  formatDuration,
  formatTime,
  now,
} from "../format.js";
import { jobTable } from "../parts/job_table.js";
import { jobLink, jobsUrl } from "../parts/links.js";
import { describeLastEnd, drainForm, nodeBadge, stateLabel } from "../parts/node_widgets.js";
import {
  badge,
  card,
  definitionList,
  findingList,
  gauge,
  remark,
  table,
} from "../parts/widgets.js";

const MAX_FAILURES = 10;

export function nodePage(app, encodedName) {
  let details, failures, failureFilters;

  async function load(isCurrent) {
    const newDetails = await getJson(`nodes/${encodedName}`);
    const filters = { node: newDetails.node.name, outcome: "failed", since: dayAgo() };
    const newFailures = await getJson("jobs", { ...filters, elements: true, limit: MAX_FAILURES });
    if (!isCurrent()) return;
    details = newDetails;
    failures = newFailures;
    failureFilters = filters;
  }

  function failureCard() {
    const hasMore = failures.next !== null;
    return card(
      "Recent failures",
      hasMore && h("a", { href: jobsUrl(failureFilters) }, "Show all"),
      remark(
        failures.items.length ? "The jobs and elements that have" : "No job has",
        ` failed on this node since ${formatTime(failureFilters.since, "short")}.`,
      ),
      failures.items.length > 0 && jobTable(failures.items),
      details.retried.length > 0 && [
        remark("These attempts failed here since the server started, and their jobs were retried."),
        h("div", {}, retriedTable(details.retried)),
      ],
    );
  }

  function view() {
    const { node, jobs, findings, incidents } = details;
    const isHealthy = !node.reason && !findings.some((finding) => finding.serious);
    return [
      card(
        [node.name, " ", nodeBadge(node)],
        app.identity.operator && drainForm(app, [node]),
        h("p.summary", {}, describeState(details)),
        definitionList([
          ["Note", node.note],
          ["Properties", node.properties.join(", ")],
        ]),
      ),
      h(
        ".pair",
        {},
        card("Load now", null, loadGauges(details)),
        card(
          "Health",
          null,
          findingList(findings, (finding) => finding.subject, isHealthy),
          incidents.length > 0 && incidentTable(incidents),
        ),
      ),
      card(
        "Jobs",
        h("a", { href: jobsUrl({ node: node.name }) }, "List past jobs too"),
        jobs.length ? runningTable(details) : remark("No job is on this node."),
      ),
      failureCard(),
    ];
  }

  return { load, view, title: () => `${details.node.name} (${stateLabel(details.node)})` };
}

function describeState({ node, last_end }) {
  const lastEnd = describeLastEnd(node.jobs, last_end);
  if (node.state === "offline") {
    if (!node.jobs) return "The drain is complete: no job is on this node, and none will start.";
    return `No new job starts on this node. The drain will be complete ${lastEnd}.`;
  }
  if (node.reason) return `This node is ${node.reason}.`;
  if (!node.jobs) return "This node is in service, and idle.";
  return `This node is in service. If it were drained now, it would be empty ${lastEnd}.`;
}

function loadGauges({ node, cores, available_memory_bytes }) {
  const share = (name, used, total, format = formatCount) =>
    gauge(name, `${format(used)} of ${format(total)}`, used / total);
  const memory = node.memory_bytes;
  return [
    share("Slots allocated", node.used_slots, node.slots),
    node.gpus > 0 && share("GPUs allocated", node.used_gpus, node.gpus),
    memory && share("Memory allocated", node.allotted_memory_bytes, memory, formatBytes),
    node.answering
      ? [
          memory && share("Memory in use", memory - available_memory_bytes, memory, formatBytes),
          gauge(
            "Load average",
            `${formatDecimal(node.load)} on ${counted(cores, "core")}`,
            node.load / cores,
          ),
        ]
      : remark("The node does not answer, so its load is unknown."),
  ];
}

function runningTable({ node, jobs }) {
  const columns = [
    ["Job", (job) => (job.id ? jobLink(job.id) : "another user's"), "plain"],
    ["State", (job) => badge(job.state), "plain"],
    ["Name", (job) => h(".cut", { title: job.name }, job.name), "plain.name"],
    ["User", (job) => job.user],
    ["Slots", (job) => formatCount(job.slots), "number"],
    node.gpus > 0 && ["GPU numbers", (job) => job.gpu_numbers.join(", ")],
    ["Memory", (job) => job.memory_bytes > 0 && formatBytes(job.memory_bytes), "number"],
    ["Started", (job) => formatTime(job.started_at, "short")],
    ["Ends", (job) => (node.answering ? describeEnd(job) : "unknown"), "rest"],
  ];
  return table(columns.filter(Boolean), jobs, (job) => job.id);
}

function describeEnd({ ends_by, state }) {
  if (ends_by === null) return state === "running" ? "has no walltime" : "unknown";
  return `by ${formatTime(ends_by, "short")}, in ${formatDuration(ends_by - now())}`;
}

function retriedTable(attempts) {
  const columns = [
    ["Job", (attempt) => jobLink(attempt.id), "plain"],
    ["Ended", (attempt) => formatTime(attempt.at, "short")],
    ["", (attempt) => `exit status ${attempt.exit_status}`, "plain.faint.rest"],
  ];
  return table(columns, attempts.toReversed(), (attempt) => `${attempt.id} ${attempt.at}`);
}

function incidentTable(incidents) {
  const columns = [
    ["When", (incident) => formatTime(incident.at), "plain"],
    ["Event", (incident) => incident.source, "plain.faint"],
    ["", (incident) => incident.text, "plain.wraps.rest"],
  ];
  return table(columns, incidents.toReversed(), (incident) => incident.at);
}
