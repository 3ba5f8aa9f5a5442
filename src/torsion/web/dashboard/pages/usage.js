// The usage page: what the jobs that have ended used, by month, user, group, account or queue.

import { getJson, send } from "../api.js";
import { h } from "../dom.js";
import {
  TIME_ZONE,
  capitalised,
  formatCount,
  formatHours,
  formatDuration,
  formatPercent,
  formatDateAndTime,
} from "../format.js";
import { buttonGroup, card, meter, remark, table, tile } from "../parts/widgets.js";

const GROUPINGS = ["user", "group", "account", "queue"];
const MAX_ROWS = 500;

const orDash = (value, format) => (value === null ? "–" : format(value));
const formatShare = (share) =>
  share.toLocaleString([], { style: "percent", minimumFractionDigits: 1 });

export function usagePage(app) {
  let byMonth, byName;
  let shown; // The `grouping` and the `month` of `byName`.

  async function load(isCurrent) {
    const given = app.query.get("by");
    const wanted = {
      grouping: GROUPINGS.includes(given) ? given : "user",
      month: app.query.get("month")?.match(/^[2-9]\d{3}-(0[1-9]|1[0-2])$/)?.[0] ?? "",
    };
    const reports = await Promise.all([
      getJson("usage", { by: "month", time_zone: TIME_ZONE }),
      getJson("usage", { by: wanted.grouping, ...periodOf(wanted.month) }),
    ]);
    if (!isCurrent()) return;
    [byMonth, byName] = reports;
    shown = wanted;
  }

  // Builds a button that saves the rows of this query as a file.
  function exportButton(query) {
    const save = async () => {
      const response = await send("GET", "usage.csv", {
        query: { ...query, time_zone: TIME_ZONE },
      });
      const url = URL.createObjectURL(await response.blob());
      h("a", { href: url, download: `usage-by-${query.by.join("-and-")}.csv` }).click();
      URL.revokeObjectURL(url);
    };
    return h("button", { onclick: () => app.runAction(save) }, "Export CSV");
  }

  function nameCard() {
    const { grouping, month } = shown;
    const choices = GROUPINGS.map((name) => [name, capitalised(name)]);
    const nameColumn = [capitalised(grouping), (row) => row[grouping] || "(none)", "plain"];
    const rows = byName.rows.slice(0, MAX_ROWS);
    return card(
      [`By ${grouping}`],
      h(
        ".tools",
        {},
        buttonGroup(choices, grouping, (by) => app.setQuery({ by })),
        exportButton({ by: ["month", grouping], ...periodOf(month) }),
      ),
      rows.length
        ? table([nameColumn, ...figureColumns(rows)], rows, (row) => row[grouping])
        : remark("No job ended in this period."),
      byName.rows.length > MAX_ROWS && remark(`These are the top ${MAX_ROWS}. The export has all.`),
    );
  }

  function monthCard() {
    const rows = byMonth.rows.toReversed();
    const columns = [
      ["Month", (row) => formatMonth(row.month), "plain"],
      ["Capacity, core-hours", (row) => orDash(row.capacity_core_hours, formatHours), "number"],
      ...figureColumns(rows),
    ];
    return card(
      "By month",
      exportButton({ by: ["month"] }),
      table(columns, rows, (row) => row.month),
    );
  }

  function view() {
    const months = new Set(["", ...byMonth.rows.map((row) => row.month), shown.month]);
    const choices = [...months].map((month) => [month, month ? formatMonth(month) : "All"]);
    const { since, until, total } = byName;
    const limits = [since, until].map(formatDateAndTime);
    return [
      card(
        "Usage",
        buttonGroup(choices, shown.month, (month) => app.setQuery({ month })),
        remark(
          since < until
            ? `The jobs and elements that ended between ${limits.join(" and ")}. `
            : "The server remembers no job from this month. ",
          "A job's last run and its retries count when the job ends. ",
          "Capacity is the slots of all nodes, in service or not.",
        ),
      ),
      h(".tiles", {}, totalTiles(total)),
      nameCard(),
      monthCard(),
    ];
  }

  return { load, view, title: () => "Usage" };
}

// Returns the `since` and `until` of a month such as "2027-01", in the browser's time zone.
function periodOf(month) {
  if (!month) return {};
  const [year, number] = month.split("-").map(Number);
  return { since: new Date(year, number - 1) / 1000, until: new Date(year, number) / 1000 };
}

function formatMonth(month) {
  const start = new Date(periodOf(month).since * 1000);
  return start.toLocaleDateString([], { month: "short", year: "numeric" });
}

function totalTiles(total) {
  const capacity = total.capacity_core_hours;
  return [
    tile("Core-hours", formatHours(total.core_hours), "slots × walltime"),
    tile(
      "Utilisation",
      orDash(total.utilisation, formatShare),
      capacity === null ? "the capacity is not known" : `of ${formatHours(capacity)} core-hours`,
    ),
    tile("CPU efficiency", orDash(total.cpu_efficiency, formatPercent), "CPU time ÷ core-hours"),
    tile("Memory efficiency", orDash(total.memory_efficiency, formatPercent), "peak ÷ request"),
    total.gpu_hours > 0 && tile("GPU-hours", formatHours(total.gpu_hours), "GPUs × walltime"),
  ];
}

function figureColumns(rows) {
  const figure = (heading, field, format) => [
    heading,
    (row) => orDash(row[field], format),
    "number",
  ];
  const columns = [
    figure("Core-hours", "core_hours", formatHours),
    rows.some((row) => row.gpu_hours) && figure("GPU-hours", "gpu_hours", formatHours),
    figure("Succeeded", "succeeded", formatCount),
    figure("Failed", "failed", formatCount),
    figure("Deleted", "deleted", formatCount),
    figure("CPU efficiency", "cpu_efficiency", formatPercent),
    figure("Memory efficiency", "memory_efficiency", formatPercent),
    figure("Mean wait", "mean_wait_s", formatDuration),
    figure("Of capacity", "utilisation", formatShare),
    ["", (row) => meter(row.utilisation), "plain.rest"],
  ];
  return columns.filter(Boolean);
}
