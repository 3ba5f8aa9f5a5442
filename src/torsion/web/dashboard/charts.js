// The overview's charts: line charts of the past, and a Gantt chart of the schedule ahead.

import { h, legendEntry } from "./dom.js";
import { formatCount, formatDuration, formatTime, jobUrl, now, shortJobId } from "./format.js";

const MAX_POINTS = 240;
// The durations, in seconds, at which an axis may end. Longer axes end at a whole number of days.
const ROUND_DURATIONS = [
  10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 43200, 86400,
];
const MAX_RUNNING_ROWS = 6;
const MAX_WAITING_ROWS = 8;
const MAX_RESERVATION_ROWS = 4;
// The legend's label for each kind of entry in the schedule.
const KIND_LABELS = {
  running: "running",
  booked: "waiting, with nodes reserved",
  expected: "waiting, with an estimated start",
  reservation: "reservation",
};

function roundUpDuration(seconds) {
  return ROUND_DURATIONS.find((round) => round >= seconds) ?? Math.ceil(seconds / 86400) * 86400;
}

// Builds a chart of samples from /trend. The first series is drawn as a line, and others as dots.
//
// - Each series has a `name`, and a function `value` that gives a sample's value or null. Its
//   optional function `weight` says how much a sample counts in a mean.
// - `pointer` is shared by all charts, so that they show the same time. Its `x` is the mouse's
//   position as a share of the width, or null, and its `redraw` draws the charts again.
// - `maxValue` is the top of the scale. Without it, the values are taken to be durations.
export function lineChart(samples, allSeries, formatValue, pointer, maxValue) {
  if (samples.length < 2) return h(".plot.empty", {}, "The first samples are being taken.");
  const startTime = samples[0].at;
  const spanSeconds = samples.at(-1).at - startTime;
  const pointsBySeries = allSeries.map((series) =>
    averagedPoints(samples, series, startTime, spanSeconds),
  );
  maxValue ??= roundUpDuration(Math.max(...pointsBySeries.flat().map((point) => point.value)));

  const timeAt = (x) =>
    formatTime(startTime + x * spanSeconds, spanSeconds > 600 ? "short" : "medium");
  // The legend shows each series' value under the mouse, or else its latest value.
  const legendEntries = allSeries.map((series, index) => {
    const point = nearestPoint(pointsBySeries[index], pointer.x ?? 1);
    return legendEntry(
      `series${index}`,
      series.name,
      point && h("strong", {}, formatValue(point.value)),
    );
  });
  const valueLabels = [maxValue, maxValue / 2, 0].map((value) => h("span", {}, formatValue(value)));
  const timeLabels = [0, 0.5, 1].map((x) => h("span", {}, timeAt(x)));
  return [
    h(".legend", {}, legendEntries, pointer.x != null && h("span", {}, `at ${timeAt(pointer.x)}`)),
    h(
      ".chart",
      {},
      h(".scale.faint", {}, valueLabels),
      h(
        ".plot",
        pointerHandlers(pointer),
        plot(allSeries[0].name, pointsBySeries, maxValue, pointer.x),
      ),
      h(".axis.faint", {}, timeLabels),
    ),
  ];
}

// Returns a series' points. A point's `x` is a share of the chart's width, and its `value` is the
// weighted mean of the samples that fall there.
function averagedPoints(samples, series, startTime, spanSeconds) {
  const totalsByStep = new Map();
  for (const sample of samples) {
    const value = series.value(sample);
    if (value == null) continue;
    const weight = series.weight ? series.weight(sample) : 1;
    const step = Math.round(((sample.at - startTime) / spanSeconds) * MAX_POINTS);
    const totals = totalsByStep.get(step) ?? { sum: 0, weight: 0 };
    totals.sum += value * weight;
    totals.weight += weight;
    totalsByStep.set(step, totals);
  }
  return [...totalsByStep].map(([step, totals]) => ({
    x: step / MAX_POINTS,
    value: totals.sum / totals.weight,
  }));
}

function nearestPoint(points, x) {
  const distance = (point) => Math.abs(point.x - x);
  return points.toSorted((a, b) => distance(a) - distance(b))[0];
}

function pointerHandlers(pointer) {
  function moveTo(x) {
    pointer.x = x;
    pointer.redraw();
  }
  return {
    onpointermove(event) {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      moveTo((event.clientX - left) / width);
    },
    onpointerleave: () => moveTo(null),
  };
}

// Draws the points in a unit square, which the style sheet stretches to the chart's size.
function plot(label, pointsBySeries, maxValue, cursorX) {
  const coordinates = ({ x, value }) => `${x.toFixed(4)},${(1 - value / maxValue).toFixed(4)}`;
  const [linePoints, ...dottedSeries] = pointsBySeries;
  const line = linePoints.map(coordinates).join("L");
  // A segment of no length, with round caps, is drawn as a dot.
  const dot = (point) => `M${coordinates(point)}h0`;
  return h(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": label },
    h("path.grid", { d: "M0,0H1M0,0.5H1M0,1H1" }),
    h("path.area", { d: `M0,1L${line}L1,1Z` }),
    h("path.line", { d: `M${line}` }),
    dottedSeries.map((points) => h("path.marks", { d: points.map(dot).join("") })),
    cursorX != null && h("path.cursor", { d: `M${cursorX},0V1` }),
  );
}

// Builds a Gantt chart of the entries from /schedule. Each entry is a bar in one of the rows.
export function scheduleChart(entries) {
  if (!entries.length) return h("p.faint", {}, "No job is running, and none is due to start.");
  const startTime = now();
  const jobRows = chooseJobRows(entries);
  const reservationRows = groupIntoRows(entries, ["reservation"]).slice(0, MAX_RESERVATION_ROWS);
  // The jobs alone set the scale, so that a reservation that is weeks away does not squash them.
  const scaledEntries = (jobRows.length ? jobRows : reservationRows).flat();
  const secondsAhead = scaledEntries.map((entry) => (entry.end ?? entry.start) - startTime);
  const spanSeconds = roundUpDuration(Math.max(3600, ...secondsAhead));

  const rows = [...jobRows, ...reservationRows].map((row) =>
    scheduleRow(row, startTime, spanSeconds),
  );
  const legendEntries = Object.entries(KIND_LABELS).map(([kind, label]) =>
    legendEntry(kind, label),
  );
  const timeLabels = [0.25, 0.5, 0.75, 1].map((x) =>
    h("span", {}, formatTime(startTime + x * spanSeconds, "short")),
  );
  const axis = h(".axis.faint", {}, h("span", {}, "now"), timeLabels);
  return [h(".legend", {}, legendEntries), h(".scrolls", {}, h(".gantt", {}, rows, axis))];
}

// Returns the rows of the first few running jobs and of the first few waiting jobs. A waiting job
// for which nodes are reserved is always shown.
function chooseJobRows(entries) {
  const lastEnd = (row) => Math.max(...row.map((entry) => entry.end ?? Number.MAX_SAFE_INTEGER));
  const runningRows = groupIntoRows(entries, ["running"])
    .slice(0, MAX_RUNNING_ROWS)
    .toSorted((a, b) => lastEnd(a) - lastEnd(b));
  const hasReservedNodes = (row) => row.some((entry) => entry.kind === "booked");
  const waitingRows = groupIntoRows(entries, ["booked", "expected"]).filter(
    (row, index) => index < MAX_WAITING_ROWS || hasReservedNodes(row),
  );
  return [...runningRows, ...waitingRows];
}

// Groups the entries of these kinds by name, so that an array's elements share a row. A job that
// the user may not see has no name, and gets a row to itself.
function groupIntoRows(entries, kinds) {
  const rows = new Map();
  for (const entry of entries) {
    if (!kinds.includes(entry.kind)) continue;
    const key = entry.name || entry;
    if (!rows.has(key)) rows.set(key, []);
    rows.get(key).push(entry);
  }
  return [...rows.values()];
}

// Returns the five cells of one row in the Gantt chart's grid.
function scheduleRow(entries, startTime, spanSeconds) {
  const [first] = entries;
  const bars = entries.map((entry) => scheduleBar(entry, startTime, spanSeconds));
  return [
    h("div", {}, rowLabel(first)),
    h(".faint", {}, first.user),
    h(".faint.number", {}, `${formatCount(first.slots)} ${first.slots === 1 ? "slot" : "slots"}`),
    h(".track", {}, bars),
    h(".faint", {}, describeTiming(first, startTime)),
  ];
}

function scheduleBar(entry, startTime, spanSeconds) {
  const percentAt = (time) => Math.max(0, Math.min(100, (100 * (time - startTime)) / spanSeconds));
  const left = percentAt(entry.start);
  if (left >= 100) return null;
  const width = percentAt(entry.end ?? Infinity) - left;
  return h(`i.${entry.kind}`, { style: `left: ${left}%; width: ${width}%` });
}

function rowLabel(entry) {
  if (!entry.name) return "a job";
  if (entry.kind === "reservation") return entry.name;
  return h("a", { href: jobUrl(entry.name) }, shortJobId(entry.name));
}

function describeTiming(entry, currentTime) {
  if (entry.start > currentTime) return `starts in ${formatDuration(entry.start - currentTime)}`;
  if (entry.end) return `ends by ${formatTime(entry.end, "short")}`;
  return "has no walltime";
}
