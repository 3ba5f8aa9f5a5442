// The overview page: the cluster's problems, its main figures, its nodes and its charts.

import { getAllNodes, getJson } from "../api.js";
import { h } from "../dom.js";
import {
  capitalised,
  counted,
  dayAgo,
  formatCount,
  formatDuration,
  formatPercent,
  formatTime,
  now,
  roundUpDuration,
} from "../format.js";
import { lineChart } from "../parts/line_chart.js";
import { jobLink, jobsUrl, nodeLink, nodesUrl } from "../parts/links.js";
import { nodeMap } from "../parts/node_widgets.js";
import { scheduleChart } from "../parts/schedule_chart.js";
import { buttonGroup, card, findingList, tile } from "../parts/widgets.js";

// The periods that the line charts can show, in seconds.
const PERIODS = { hour: 3600, day: 86400, week: 7 * 86400 };
const USUAL_STATES = ["running", "queued", "held"];
// These have a tile only while some job is in them.
const RARE_STATES = ["waiting", "suspended", "exiting"];

export function overviewPage(app) {
  let counts, usage, findings, nodes, schedule;
  let samples = [];
  let endedSince;

  async function load(isCurrent) {
    const since = dayAgo();
    const [newSamples, ...others] = await Promise.all([
      getJson("trend", { since: Math.ceil(samples.at(-1)?.at ?? 0) }),
      getJson("counts"),
      getJson("usage", { since, by: "queue" }),
      getJson("findings"),
      getAllNodes(),
      getJson("schedule"),
    ]);
    if (!isCurrent()) return;
    [counts, usage, findings, nodes, schedule] = others;
    samples = samplesWithin([...samples, ...newSamples], PERIODS.week);
    endedSince = since;
  }

  function findingSubject({ subject }) {
    if (nodes.some((node) => node.name === subject)) return nodeLink(subject);
    const [, jobId, rest] = subject.match(/^job (\d\S*)(.*)/) ?? [];
    return jobId ? ["job ", jobLink(jobId), rest] : subject;
  }

  function jobTiles() {
    const what = counts.only_own ? "your jobs and elements" : "jobs and elements";
    const states = [...USUAL_STATES, ...RARE_STATES.filter((state) => counts[state])];
    const stateTiles = states.map((state) =>
      tile(capitalised(state), formatCount(counts[state]), `${what}, now`, jobsUrl({ state })),
    );
    const outcomeTiles = ["succeeded", "failed", "deleted"].map((outcome) =>
      tile(
        capitalised(outcome),
        formatCount(usage.total[outcome]),
        `${what}, since ${formatTime(endedSince, "short")}`,
        jobsUrl({ outcome, since: endedSince }),
      ),
    );
    return [stateTiles, outcomeTiles];
  }

  function chartCards() {
    const given = app.query.get("period");
    const period = Object.hasOwn(PERIODS, given) ? given : "hour";
    const choices = Object.keys(PERIODS).map((name) => [name, capitalised(name)]);
    const buttons = () =>
      buttonGroup(choices, period, (chosen) => app.setQuery({ period: chosen }));
    const shown = samplesWithin(samples, PERIODS[period]);
    return h(
      ".pair",
      { key: "charts" },
      card("Utilisation", buttons(), utilisationChart(shown)),
      card("Waiting time", buttons(), waitChart(shown)),
    );
  }

  function view() {
    return [
      findingList(findings, findingSubject, problemCount() === 0),
      h(".tiles", { key: "tiles" }, resourceTiles(nodes), jobTiles()),
      card(
        "Nodes",
        h("a", { href: nodesUrl() }, `List ${counted(nodes.length, "node")}`),
        nodeMap(nodes),
      ),
      chartCards(),
      card("Schedule ahead", null, scheduleChart(schedule)),
    ];
  }

  function problemCount() {
    return findings.filter((finding) => finding.serious).length;
  }

  // The number of problems goes first, where it shows even in a narrow tab.
  function title() {
    return problemCount() ? `(${problemCount()}) Overview` : "Overview";
  }

  return { load, view, title };
}

function samplesWithin(samples, seconds) {
  const earliest = now() - seconds;
  return samples.filter((sample) => sample.at > earliest);
}

// Like the chart of utilisation, these count the nodes that are in service or still have jobs.
function resourceTiles(nodes) {
  const inUse = nodes.filter((node) => !node.reason || node.used_slots > 0);
  const sum = (some, field) => some.reduce((total, node) => total + node[field], 0);
  const resourceTile = (name, field) => {
    const used = sum(inUse, `used_${field}`);
    const total = sum(inUse, field);
    const unavailable = sum(nodes, field) - total;
    const detail = [
      `${formatCount(used)} of ${formatCount(total)}, now`,
      unavailable > 0 && `; ${formatCount(unavailable)} more are out of service`,
    ];
    return tile(name, formatPercent(used / (total || 1)), detail, nodesUrl());
  };
  return [
    resourceTile("Slots in use", "slots"),
    sum(nodes, "gpus") > 0 && resourceTile("GPUs in use", "gpus"),
  ];
}

function utilisationChart(samples) {
  const points = pointsOf(samples, (sample) => sample.used_slots / (sample.slots || 1));
  return lineChart({
    line: { name: "Slots in use", points },
    maxValue: 1,
    formatValue: formatPercent,
    formatTime: formatChartTime,
  });
}

function waitChart(samples) {
  const longest = pointsOf(samples, (sample) => sample.longest_wait_s);
  const withStarts = samples.filter((sample) => sample.started);
  const means = pointsOf(withStarts, (sample) => sample.waited_s / sample.started);
  const highest = [...longest, ...means].reduce((max, point) => Math.max(max, point.value), 0);
  return lineChart({
    line: { name: "Longest wait of a queued job", points: longest },
    dots: { name: "Mean wait at start", points: means },
    maxValue: roundUpDuration(highest),
    formatValue: formatDuration,
    formatTime: formatChartTime,
  });
}

function pointsOf(samples, valueOf) {
  return samples.map((sample) => ({
    start: sample.at - sample.span_s,
    end: sample.at,
    value: valueOf(sample),
  }));
}

function formatChartTime(at, spanSeconds) {
  return formatTime(at, spanSeconds > 600 ? "short" : "medium");
}
