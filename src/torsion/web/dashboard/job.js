// The page of one job: why it is in its state, its timeline, its usage, and its output or elements.

import { getJson, send } from "./api.js";
import { buttonGroup, card, definitionList, h, table, withInlineCode } from "./dom.js";
import { formatBytes, formatCount, formatDuration, formatPercent, formatTime } from "./format.js";
import { describeProgress, pagedJobTable, stateBadge } from "./jobs.js";

// How much of the end of a job's output the page shows.
const TAIL_BYTES = 200_000;

export function jobPage(app, encodedJobId) {
  const path = `jobs/${encodedJobId}`;
  const elementTable = pagedJobTable(app, `${path}/elements`);
  let job;
  let explanation;
  let failures = { count: 0, groups: [] };
  let output = newOutputTail("Output");

  async function load(isCurrent) {
    const [newJob, newExplanation] = await Promise.all([
      getJson(path),
      getJson(`${path}/why`, { failures: false }),
    ]);
    if (!isCurrent()) return;
    // A job that has started again writes a new file.
    if (newJob.starts !== job?.starts) output = newOutputTail(output.stream);
    job = newJob;
    explanation = newExplanation;
    if (job.elements) {
      await elementTable.load(isCurrent);
      await loadFailures(job.elements.failed);
    } else if (job.user !== app.identity.user) {
      output.error = "Only the job's owner may read its output.";
    } else if (!output.isComplete) {
      try {
        await readMoreOutput(isCurrent);
      } catch (error) {
        output.error = error.message;
      }
    }
  }

  // Grouping the failures reads their error output, so it is repeated only if there are new ones.
  async function loadFailures(count) {
    if (count === failures.count) return;
    failures = { count, groups: (await getJson(`${path}/why`)).failures };
  }

  async function readMoreOutput(isCurrent) {
    const query = { stream: output.stream.toLowerCase(), offset: output.offset };
    const response = await send("GET", `${path}/output`, query);
    const chunk = await response.arrayBuffer();
    const fileSize = Number(response.headers.get("Output-Size"));
    if (!isCurrent()) return;
    const isFarBehind = fileSize - output.offset > TAIL_BYTES + chunk.byteLength;
    const fileHasShrunk = fileSize > 0 && fileSize < output.offset;
    if (isFarBehind || fileHasShrunk) {
      output = newOutputTail(output.stream, Math.max(0, fileSize - TAIL_BYTES));
      await readMoreOutput(isCurrent);
      return;
    }
    const text = output.text + output.decoder.decode(chunk, { stream: true });
    if (text.length > TAIL_BYTES) output.isTruncated = true;
    output.text = text.slice(-TAIL_BYTES);
    output.error = "";
    output.offset += chunk.byteLength;
    output.isComplete = job.state === "complete" && output.offset >= fileSize;
  }

  function actionButtons() {
    const mayChange = app.identity.operator || job.user === app.identity.user;
    if (job.state === "complete" || !mayChange) return null;
    const post = (action) => app.runAction(() => send("POST", `${path}/${action}`));
    const deleteJob = () => {
      if (confirm(`Delete job ${job.id}?`)) app.runAction(() => send("DELETE", path));
    };
    return h(
      ".tools",
      {},
      h("button", { onclick: () => post("hold") }, "Hold"),
      h("button", { onclick: () => post("release") }, "Release"),
      h("button.danger", { onclick: deleteJob }, "Delete"),
    );
  }

  function chooseStream(stream) {
    output = newOutputTail(stream);
    app.refresh();
  }

  function outputCard() {
    return card(
      "Live output",
      buttonGroup(["Output", "Error"], output.stream, chooseStream),
      h("p.faint", {}, withInlineCode(outputRemark(output))),
      output.text && h(".output", { tabindex: 0 }, h("pre", {}, output.text)),
    );
  }

  function view() {
    return [
      card(
        [`${job.id} `, h("span.name", {}, job.name), " ", stateBadge(job)],
        actionButtons(),
        h("p.summary", {}, withInlineCode(explanation.summary)),
        job.output_trouble && h("ul.findings", {}, h("li.minor", {}, withInlineCode(job.reason))),
        explanation.advice.map((advice) => h("p.faint", {}, withInlineCode(advice))),
        jobDetails(job),
      ),
      h(
        ".pair",
        {},
        card("Timeline", null, timelineTable(explanation)),
        card("Usage", null, usageGauges(job)),
      ),
      failures.groups.length > 0 && card("Failures", null, failureTable(failures.groups)),
      job.elements ? card("Elements", null, elementTable.view()) : outputCard(),
    ];
  }

  return { load, view };
}

// Returns the state of reading a job's "Output" or "Error" stream, from the given offset on.
function newOutputTail(stream, offset = 0) {
  return {
    stream,
    offset, // Where in the file the next read starts.
    text: "",
    decoder: new TextDecoder(),
    isTruncated: offset > 0, // The start of the file is not in `text`.
    isComplete: false, // The job has ended, and its file has been read to the end.
    error: "",
  };
}

function outputRemark(output) {
  if (output.error) return output.error;
  if (output.isTruncated) return "This is the end of the output; `torsion logs` prints all of it.";
  return output.text ? "" : "The job has written nothing so far.";
}

function jobDetails(job) {
  return definitionList([
    ["User", `${job.user} (${job.group})`],
    ["Account", job.account],
    ["Queue", job.queue],
    ["Slots", formatCount(job.slots)],
    ["GPUs", job.gpus],
    ["Nodes", job.nodes.join(", ")],
    ["Starts", job.starts > 1 && job.starts],
    ["Retries", job.retries],
    ["Row", describeRow(job.row)],
    ["Exit status", job.exit_status?.toString()],
    ["Output file", job.output_path],
    ["In the spool", job.output_spool],
  ]);
}

function describeRow(row) {
  const values = Object.entries(row ?? {});
  return values.map(([column, value]) => (column ? `${column}=${value}` : value)).join(" ");
}

function failureTable(groups) {
  const describeExample = ({ index, row, error_lines }) =>
    h("div", {}, `[${index}] ${describeRow(row)} `, h("code", {}, error_lines.at(-1)));
  const rows = groups.map((group) => [
    formatCount(group.count),
    h(".wraps", {}, group.cause),
    h(".wraps", {}, group.indices),
    h(".wraps", {}, group.examples.map(describeExample)),
  ]);
  return table(["Elements", "Cause", "Indices", "Examples"], rows);
}

function timelineTable(explanation) {
  const rows = explanation.timeline.map((moment) => [
    formatTime(moment.at),
    moment.source,
    h(".wraps", {}, moment.text),
  ]);
  if (explanation.omitted) {
    const gap = ["", "", `… ${formatCount(explanation.omitted)} more`];
    rows.splice(explanation.omitted_at, 0, gap);
  }
  return table(["When", "Where", "What"], rows);
}

function usageGauges(job) {
  if (job.elements) {
    const { succeeded, failed, total } = job.elements;
    return gauge("Elements", describeProgress(job.elements), (succeeded + failed) / total);
  }
  const efficiency = job.walltime_s ? job.cpu_s / (job.slots * job.walltime_s) : 0;
  const cpuText = `${formatDuration(job.cpu_s)}, ${formatPercent(efficiency)} of its slots' time`;
  return [
    limitGauge("Walltime", job.walltime_s, job.walltime_limit_s, formatDuration),
    gauge("CPU", cpuText, efficiency),
    limitGauge("Peak memory", job.peak_memory_bytes, job.memory_limit_bytes, formatBytes),
  ];
}

// Builds a gauge that compares an amount with its limit, which may be null.
function limitGauge(name, used, limit, format) {
  if (!limit) return gauge(name, `${format(used)}, with no limit`, 0);
  return gauge(name, `${format(used)} of ${format(limit)}`, used / limit);
}

// Builds a labelled bar, which is filled to the given share.
function gauge(name, text, share) {
  return h(
    ".gauge",
    {},
    h(".label", {}, h("span", {}, name), h("span.faint", {}, text)),
    h(".meter", { style: `--used: ${formatPercent(Math.min(1, share || 0))}` }),
  );
}
