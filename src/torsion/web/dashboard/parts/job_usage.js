// The card that compares what a job has used with what it asked for.

import { counted, formatBytes, formatDecimal, formatDuration, formatPercent } from "../format.js";
import { lineChart } from "./line_chart.js";
import { card, gauge, remark } from "./widgets.js";

// The scale ends this far above the highest value, so that the limit's line stands free.
const HEADROOM = 1.2;
const MIN_CHARTED_S = 2;

export function usageCard({ job, samples }) {
  if (!job.started_at) return card("Usage", null, remark("The job has not run."));
  const efficiency = job.walltime_s ? job.cpu_s / (job.slots * job.walltime_s) : 0;
  const cpuText = `${formatDuration(job.cpu_s)}, ${formatPercent(efficiency)} of its slots' time`;
  const hasCharts = job.walltime_s >= MIN_CHARTED_S || job.state !== "complete";
  return card(
    "Usage",
    null,
    limitGauge("Walltime", job.walltime_s, job.walltime_limit_s, formatDuration),
    gauge("CPU", cpuText, efficiency),
    job.peak_memory_bytes
      ? limitGauge("Peak memory", job.peak_memory_bytes, job.memory_limit_bytes, formatBytes)
      : gauge("Peak memory", "not measured", 0),
    hasCharts && [
      usageChart("Cores in use", samples, "cores", job.slots, formatDecimal),
      samples.some((sample) => sample.memory_bytes) &&
        usageChart("Memory in use", samples, "memory_bytes", job.memory_limit_bytes, formatBytes),
    ],
    job.starts > 1 && remark(`This is the latest of ${counted(job.starts, "run")}.`),
  );
}

// Builds a gauge that compares an amount with its limit, which may be null.
function limitGauge(name, used, limit, format) {
  if (!limit) return gauge(name, `${format(used)}, with no limit`, 0);
  return gauge(name, `${format(used)} of ${format(limit)}`, used / limit);
}

// Builds a chart of one field of the samples. `requested` may be null.
function usageChart(name, samples, field, requested, formatValue) {
  const points = samples.map((sample, index) => ({
    start: samples[index - 1]?.walltime_s ?? 0,
    end: sample.walltime_s,
    value: sample[field],
  }));
  return lineChart({
    line: { name, points },
    limit: requested && { name: "Asked for", value: requested },
    maxValue: HEADROOM * Math.max(1, requested, ...points.map((point) => point.value)),
    formatValue,
    formatTime: formatDuration,
  });
}
