// A Gantt chart of the schedule ahead.

import { h } from "../dom.js";
import { counted, formatDuration, formatTime, now, roundUpDuration } from "../format.js";
import { jobLink } from "./links.js";
import { legendEntry } from "./widgets.js";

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
  return [h(".legend", {}, legendEntries), h(".gantt", {}, rows, axis)];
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

function scheduleRow(entries, startTime, spanSeconds) {
  const [first] = entries;
  const bars = entries.map((entry) => scheduleBar(entry, startTime, spanSeconds));
  return h(
    ".row",
    { key: `${first.kind} ${first.name}` },
    h(".cut", {}, rowLabel(first)),
    h(".faint", {}, first.user),
    h(".faint.number", {}, counted(first.slots, "slot")),
    h(".track", {}, bars),
    h(".faint", {}, describeTiming(first, startTime)),
  );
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
  return jobLink(entry.name);
}

function describeTiming(entry, currentTime) {
  if (entry.start > currentTime) {
    const wait = formatDuration(entry.start - currentTime);
    return `starts in ${wait}, at ${formatTime(entry.start, "short")}`;
  }
  if (entry.end) return `ends by ${formatTime(entry.end, "short")}`;
  return "has no walltime";
}
