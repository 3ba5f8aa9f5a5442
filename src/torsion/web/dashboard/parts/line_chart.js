// A chart of values over time.

import { h, render } from "../dom.js";
import { legendEntry } from "./widgets.js";

// Two points are joined unless this many seconds, and a quarter of a point's span, lie between them.
const MIN_GAP_S = 15;

// The chart that the pointer is over, and the pointer's position as a share of that chart's width.
let pointer = null;

// Builds a chart from an object with these fields:
//
// - `line` is a series, which has a `name` and `points`. Each point's `value` holds from its
//   `start` to its `end`.
// - `dots`, which is optional, is a second series.
// - `limit`, which is optional, has a `name` and a `value`, and is drawn as a dashed line.
// - `maxValue` is the top of the scale.
// - `formatValue` and `formatTime` make the labels.
export function lineChart(chart) {
  if (!chart.line.points.length) return h(".plot.empty", {}, "The first samples are being taken.");
  return h(".line-chart", { key: chart.line.name }, chartContents(chart));
}

function chartContents(chart) {
  const { line, dots, limit, maxValue, formatValue } = chart;
  const start = line.points[0].start;
  const span = line.points.at(-1).end - start || 1;
  const pointerX = pointer?.chartName === line.name ? pointer.x : null;
  const timeLabel = (x) => chart.formatTime(start + x * span, span);

  // The legend shows each series' value under the pointer, or else its latest value.
  const shownTime = start + (pointerX ?? 1) * span;
  const seriesEntry = (colour, { name, points }) => {
    const point = points.find(({ end }) => end >= shownTime) ?? points.at(-1);
    return legendEntry(colour, name, point && h("strong", {}, formatValue(point.value)));
  };
  const legend = h(
    ".legend",
    {},
    seriesEntry("series0", line),
    dots && seriesEntry("series1", dots),
    limit && legendEntry("series1", limit.name, h("strong", {}, formatValue(limit.value))),
    pointerX !== null && h("span", {}, `at ${timeLabel(pointerX)}`),
  );

  const valueLabels = [maxValue, maxValue / 2, 0].map((value) => h("span", {}, formatValue(value)));
  const timeLabels = [0, 0.5, 1].map((x) => h("span", {}, timeLabel(x)));
  return [
    legend,
    h(
      ".chart",
      {},
      h(".scale.faint", {}, valueLabels),
      h(".plot", pointerHandlers(chart), plot(chart, start, span, pointerX)),
      h(".axis.faint", {}, timeLabels),
    ),
  ];
}

function pointerHandlers(chart) {
  function moveTo(event, x) {
    pointer = x === null ? null : { chartName: chart.line.name, x };
    render(event.currentTarget.closest(".line-chart"), chartContents(chart));
  }
  return {
    onpointermove(event) {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      moveTo(event, (event.clientX - left) / width);
    },
    onpointerleave: (event) => moveTo(event, null),
  };
}

// Draws the points in a unit square, which the style sheet stretches to the chart's size.
function plot({ line, dots, limit, maxValue }, start, span, pointerX) {
  const x = (time) => ((time - start) / span).toFixed(4);
  const y = (value) => (1 - value / maxValue).toFixed(4);
  let outline = "";
  let area = "";
  for (const points of unbrokenStretches(line.points)) {
    const corner = `${x(points[0].start)},`;
    const steps = points.map((point) => `V${y(point.value)}H${x(point.end)}`).join("");
    outline += `M${corner}${y(points[0].value)}${steps}`;
    area += `M${corner}1${steps}V1Z`;
  }
  // A segment of no length, with round caps, is drawn as a dot.
  const marks = dots?.points.map((point) => `M${x(point.end)},${y(point.value)}h0`).join("");
  return h(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": line.name },
    h("path.grid", { d: "M0,0H1M0,0.5H1M0,1H1" }),
    h("path.area", { d: area }),
    h("path.line", { d: outline }),
    marks && h("path.marks", { d: marks }),
    limit && h("path.limit", { d: `M0,${y(limit.value)}H1` }),
    pointerX !== null && h("path.cursor", { d: `M${pointerX},0V1` }),
  );
}

// Splits the points wherever some time has no value, as when the server was down.
function unbrokenStretches(points) {
  const stretches = [];
  let previousEnd = -Infinity;
  for (const point of points) {
    const allowedGap = Math.max(MIN_GAP_S, (point.end - point.start) / 4);
    if (point.start - previousEnd > allowedGap) stretches.push([]);
    stretches.at(-1).push(point);
    previousEnd = point.end;
  }
  return stretches;
}
