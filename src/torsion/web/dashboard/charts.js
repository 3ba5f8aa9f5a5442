// Lines over time, and the schedule ahead.

import { h } from "./dom.js";
import { count, duration, jobLink, moment, now, shortId } from "./format.js";

const MOST_POINTS = 240;
const ROUND_TIMES = [10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 43200, 86400];
const MOST_ROWS = { running: 6, ahead: 8, reservation: 4 };

function roundTime(seconds) {
  return ROUND_TIMES.find((it) => it >= seconds) ?? Math.ceil(seconds / 86400) * 86400;
}

// Each point is [share of the width, mean of the samples there].
function pointsOf(samples, { of, weight = () => 1 }, place) {
  const sums = new Map();
  for (const sample of samples.filter((it) => of(it) != null)) {
    const step = Math.round(place(sample.at) * MOST_POINTS);
    const [sum, weights] = sums.get(step) ?? [0, 0];
    sums.set(step, [sum + of(sample) * weight(sample), weights + weight(sample)]);
  }
  return [...sums].map(([step, [sum, weights]]) => [step / MOST_POINTS, sum / weights]);
}

export function chart(samples, series, format, pointer, top) {
  if (samples.length < 2) return h(".plot.empty", {}, "The first samples are being taken.");
  const [first, last] = [samples[0].at, samples.at(-1).at];
  const lines = series.map((it) => pointsOf(samples, it, (at) => (at - first) / (last - first)));
  top ??= roundTime(Math.max(...lines.flat().map(([, value]) => value)));
  const trace = (points) => points.map(([x, y]) => `${x.toFixed(4)},${(1 - y / top).toFixed(4)}`);
  const [main, ...sparse] = lines.map(trace);
  const distance = ([x]) => Math.abs(x - (pointer.at ?? 1));
  const nearest = (points) => points.toSorted((a, b) => distance(a) - distance(b))[0];
  const key = ({ name }, position) => {
    const point = nearest(lines[position]);
    return h("span", {}, h(`i.series${position}`), name, point && h("strong", {}, format(point[1])));
  };
  const point = (at) => ((pointer.at = at), pointer.redraw());
  const follow = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    point((clientX - left) / width);
  };
  const timeAt = (share) => moment(first + share * (last - first), last - first > 600 ? "short" : "medium");
  return [
    h(".legend", {}, series.map(key), pointer.at != null && h("span", {}, `at ${timeAt(pointer.at)}`)),
    h(
      ".chart",
      {},
      h(".scale.faint", {}, [top, top / 2, 0].map((it) => h("span", {}, format(it)))),
      h(
        ".plot",
        { onpointermove: follow, onpointerleave: () => point(null) },
        h(
          "svg",
          { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": series[0].name },
          h("path.grid", { d: "M0,0H1M0,0.5H1M0,1H1" }),
          h("path.area", { d: `M0,1L${main.join("L")}L1,1Z` }),
          h("path.line", { d: `M${main.join("L")}` }),
          sparse.map((it) => h("path.marks", { d: it.map((place) => `M${place}h0`).join("") })),
          pointer.at != null && h("path.cursor", { d: `M${pointer.at},0V1` }),
        ),
      ),
      h(".axis.faint", {}, [0, 0.5, 1].map((it) => h("span", {}, timeAt(it)))),
    ),
  ];
}

export function gantt(planned) {
  if (!planned.length) return h("p.faint", {}, "Nothing runs, and nothing is due to start.");
  const start = now();
  // An array's elements share a row.
  const of = (...kinds) => {
    const rows = new Map();
    for (const it of planned.filter(({ kind }) => kinds.includes(kind))) {
      rows.set(it.name || it, [...(rows.get(it.name) ?? []), it]);
    }
    return [...rows.values()];
  };
  const isBooked = (bars) => bars.some((it) => it.kind === "booked");
  const lastEnd = (bars) => Math.max(...bars.map((it) => it.end ?? 1e18));
  const jobs = [
    ...of("running").slice(0, MOST_ROWS.running).toSorted((a, b) => lastEnd(a) - lastEnd(b)),
    ...of("booked", "expected").filter((it, position) => position < MOST_ROWS.ahead || isBooked(it)),
  ];
  const rows = [...jobs, ...of("reservation").slice(0, MOST_ROWS.reservation)];
  // A reservation that is weeks away must not squash the jobs.
  const ends = (jobs.length ? jobs : rows).flat().map((it) => (it.end ?? it.start) - start);
  const span = roundTime(Math.max(3600, ...ends));
  const place = (at) => Math.max(0, Math.min(100, (100 * (at - start)) / span));
  const bar = ({ kind, start: from, end }) =>
    place(from) < 100 &&
    h(`i.${kind}`, { style: `left: ${place(from)}%; width: ${place(end ?? Infinity) - place(from)}%` });
  const row = (bars) => {
    const [it] = bars;
    const linked = it.name && it.kind !== "reservation";
    const ending = it.end ? `ends by ${moment(it.end, "short")}` : "has no walltime";
    return [
      h("", {}, linked ? h("a", { href: jobLink(it.name) }, shortId(it.name)) : it.name || "a job"),
      h(".faint", {}, it.user),
      h(".faint.number", {}, `${count(it.slots)} slot${it.slots === 1 ? "" : "s"}`),
      h(".track", {}, bars.map(bar)),
      h(".faint", {}, it.start > start ? `in ${duration(it.start - start)}` : ending),
    ];
  };
  const key = (kind) => h("span", {}, h(`i.${kind}`), kind);
  const ticks = [0.25, 0.5, 0.75, 1].map((it) => h("span", {}, moment(start + it * span, "short")));
  return [
    h(".legend", {}, ["running", "booked", "expected", "reservation"].map(key)),
    h(".scrolls", {}, h(".gantt", {}, rows.map(row), h(".axis.faint", {}, h("span", {}, "now"), ticks))),
  ];
}
