// The overview page: the cluster's problems, its main figures, its nodes and its charts.

import { getJson } from "./api.js";
import { lineChart, scheduleChart } from "./charts.js";
import { buttonGroup, card, h, withInlineCode } from "./dom.js";
import { formatCount, formatDuration, formatPercent, now } from "./format.js";
import { nodeLegend, nodeMap } from "./nodes.js";

// The periods that the line charts can show, in seconds.
const PERIODS = { Hour: 3600, Day: 86400, Week: 7 * 86400 };
const MAX_FINDINGS = 8;

const UTILISATION_SERIES = [
  { name: "Slots in use", value: (sample) => sample.used_slots / (sample.slots || 1) },
];
const WAIT_SERIES = [
  { name: "Longest wait", value: (sample) => sample.longest_wait_s },
  {
    name: "Mean wait at start",
    value: (sample) => (sample.started ? sample.waited_s / sample.started : null),
    weight: (sample) => sample.started,
  },
];

export function overviewPage(app) {
  const map = nodeMap(app);
  const chartPointer = { x: null, redraw: app.redraw };
  let summary, findings, nodePage, schedule;
  let samples = [];
  let period = "Hour";

  async function load(isCurrent) {
    const lastSampleTime = samples.at(-1)?.at ?? 0;
    const [newSamples, ...others] = await Promise.all([
      getJson("trend", { since: Math.ceil(lastSampleTime) }),
      getJson("summary"),
      getJson("findings"),
      getJson("nodes", { limit: 10000 }),
      getJson("schedule"),
    ]);
    if (!isCurrent()) return;
    [summary, findings, nodePage, schedule] = others;
    samples = samplesWithin([...samples, ...newSamples], PERIODS.Week);
  }

  function periodButtons() {
    return buttonGroup(Object.keys(PERIODS), period, (chosen) => {
      period = chosen;
      app.redraw();
    });
  }

  function view() {
    const shownSamples = samplesWithin(samples, PERIODS[period]);
    const utilisation = lineChart(shownSamples, UTILISATION_SERIES, formatPercent, chartPointer, 1);
    const waits = lineChart(shownSamples, WAIT_SERIES, formatDuration, chartPointer);
    return [
      findingList(findings),
      summaryTiles(summary),
      card("Nodes", nodeLegend(), map.view(nodePage.items)),
      h(
        ".pair",
        {},
        card("Utilisation", periodButtons(), utilisation),
        card("Waiting time", periodButtons(), waits),
      ),
      card("Schedule ahead", null, scheduleChart(schedule)),
    ];
  }

  // The number of problems goes in the window's title, where it shows even in a background tab.
  function titlePrefix() {
    return summary?.serious_findings ? `(${summary.serious_findings}) ` : "";
  }

  return { load, view, titlePrefix };
}

function samplesWithin(samples, seconds) {
  const earliest = now() - seconds;
  return samples.filter((sample) => sample.at > earliest);
}

function findingList(findings) {
  const items = findings.slice(0, MAX_FINDINGS).map(findingItem);
  if (!findings.some((finding) => finding.serious))
    items.unshift(h("li.healthy", {}, "No problems."));
  const omitted = findings.length - MAX_FINDINGS;
  if (omitted > 0) {
    const text = `And ${formatCount(omitted)} more; see \`torsion doctor\`.`;
    items.push(h("li.minor", {}, withInlineCode(text)));
  }
  return h("ul.findings", { "aria-label": "Problems" }, items);
}

function findingItem(finding) {
  return h(
    finding.serious ? "li.serious" : "li.minor",
    {},
    h("div", {}, h("strong", {}, finding.subject), ": ", withInlineCode(finding.cause)),
    h(".faint", {}, "To do: ", withInlineCode(finding.remedy)),
  );
}

function summaryTiles(summary) {
  const jobCount = (state) =>
    formatCount(summary.queues.reduce((sum, queue) => sum + queue[state], 0));
  const failed = summary.failed + summary.lost;
  return h(
    ".tiles",
    {},
    usageTile("Slots in use", summary.used_slots, summary.slots),
    summary.gpus > 0 && usageTile("GPUs in use", summary.used_gpus, summary.gpus),
    tile("Running", jobCount("running"), `${formatCount(summary.started)} started`, "Running"),
    tile(
      "Queued",
      jobCount("queued"),
      `for up to ${formatDuration(summary.longest_wait_s)}`,
      "Queued",
    ),
    tile("Held", jobCount("held"), "or waiting for a time", "Held"),
    tile(
      "Ended",
      formatCount(summary.succeeded + failed),
      `${formatCount(failed)} failed`,
      "Complete",
    ),
  );
}

function usageTile(name, used, total) {
  return tile(
    name,
    formatPercent(used / (total || 1)),
    `${formatCount(used)} of ${formatCount(total)}`,
  );
}

// Builds a box with one large figure. With a `stateFilter`, it links to the jobs in that state.
function tile(name, figure, detail, stateFilter) {
  const contents = [h(".faint", {}, name), h(".figure", {}, figure), h(".faint", {}, detail)];
  if (!stateFilter) return h(".card.tile", {}, contents);
  return h("a.card.tile", { href: `#/jobs?state=${stateFilter}` }, contents);
}
