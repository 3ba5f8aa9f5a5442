// One job: why it is as it is, its timeline, its usage and its output.

import { get, send } from "./api.js";
import { card, choice, facts, h, prose, table } from "./dom.js";
import { bytes, count, duration, moment, percent } from "./format.js";
import { badge, pagedJobs, progress } from "./jobs.js";

const TAIL_BYTES = 200_000;

export function jobPage(shell, encodedId) {
  const path = `jobs/${encodedId}`;
  const elements = pagedJobs(shell, `${path}/elements`);
  let job, why;
  let output = tail("Output");

  function tail(stream) {
    return { stream, text: "", offset: 0, cut: false, trouble: "", decoder: new TextDecoder() };
  }

  async function readOn(isCurrent) {
    const query = { stream: output.stream.toLowerCase(), offset: output.offset };
    const response = await send("GET", `${path}/output`, query);
    const piece = await response.arrayBuffer();
    const size = Number(response.headers.get("Output-Size"));
    if (!isCurrent()) return;
    if (size - output.offset > TAIL_BYTES + piece.byteLength || (size && size < output.offset)) {
      const offset = Math.max(0, size - TAIL_BYTES);
      output = { ...tail(output.stream), offset, cut: offset > 0 };
      return readOn(isCurrent);
    }
    const text = output.text + output.decoder.decode(piece, { stream: true });
    output.cut ||= text.length > TAIL_BYTES;
    Object.assign(output, { text: text.slice(-TAIL_BYTES), trouble: "" });
    output.offset += piece.byteLength;
    output.whole = job.state === "complete" && output.offset >= size;
  }

  async function load(isCurrent) {
    const fresh = await Promise.all([get(path), get(`${path}/why`)]);
    if (!isCurrent()) return;
    // A rerun writes a new file.
    if (fresh[0].starts !== job?.starts) output = tail(output.stream);
    [job, why] = fresh;
    if (job.elements) await elements.load(isCurrent);
    else if (job.user !== shell.me.user) output.trouble = "Only its owner may read its output.";
    else if (!output.whole) await readOn(isCurrent).catch((error) => (output.trouble = error.message));
  }

  function actions() {
    if (job.state === "complete" || !(shell.me.operator || job.user === shell.me.user)) return null;
    const button = (text, verb) =>
      h("button", { onclick: () => shell.act(() => send("POST", `${path}/${verb}`)) }, text);
    const remove = () => confirm(`Delete job ${job.id}?`) && shell.act(() => send("DELETE", path));
    return h(
      ".tools",
      {},
      button("Hold", "hold"),
      button("Release", "release"),
      h("button.danger", { onclick: remove }, "Delete"),
    );
  }

  function outputCard() {
    const choose = (it) => ((output = tail(it)), shell.refresh());
    const remark = output.trouble || (output.cut ? "This is its end; `torsion logs` prints it all." : "");
    return card(
      "Live output",
      choice(["Output", "Error"], output.stream, choose),
      h("p.faint", {}, prose(remark || (output.text ? "" : "Nothing so far."))),
      output.text && h(".output", { tabindex: 0 }, h("pre", {}, output.text)),
    );
  }

  const view = () => [
    card(
      [`${job.id} `, h("span.name", {}, job.name), " ", badge(job)],
      actions(),
      h("p.summary", {}, prose(why.summary)),
      job.output_trouble && h("ul.findings", {}, h("li.minor", {}, prose(job.reason))),
      why.advice.map((it) => h("p.faint", {}, prose(it))),
      description(job),
    ),
    h(".pair", {}, card("Timeline", null, timeline(why)), card("Usage", null, usage(job))),
    job.elements ? card("Elements", null, elements.view()) : outputCard(),
  ];
  return { load, view };
}

function description(job) {
  return facts([
    ["User", `${job.user} (${job.group})`],
    ["Account", job.account],
    ["Queue", job.queue],
    ["Slots", count(job.slots)],
    ["GPUs", job.gpus],
    ["Nodes", job.nodes.join(", ")],
    ["Starts", job.starts > 1 && job.starts],
    ["Exit status", job.exit_status?.toString()],
    ["Output file", job.output_path],
    ["In the spool", job.output_spool],
  ]);
}

function timeline(why) {
  const rows = why.timeline.map((it) => [moment(it.at), it.source, h(".wraps", {}, it.text)]);
  if (why.omitted) rows.splice(why.omitted_at, 0, ["", "", `… ${count(why.omitted)} more`]);
  return table(["When", "Where", "What"], rows);
}

function usage(job) {
  const meter = (name, text, share) =>
    h(
      ".gauge",
      {},
      h(".label", {}, h("span", {}, name), h("span.faint", {}, text)),
      h(".meter", { style: `--used: ${percent(Math.min(1, share || 0))}` }),
    );
  const within = (name, used, limit, format) =>
    meter(name, `${format(used)}${limit ? ` of ${format(limit)}` : ", with no limit"}`, limit && used / limit);
  if (job.elements) {
    const { succeeded, failed, total } = job.elements;
    return meter("Elements", progress(job.elements), (succeeded + failed) / total);
  }
  const efficiency = job.walltime_s && job.cpu_s / (job.slots * job.walltime_s);
  return [
    within("Walltime", job.walltime_s, job.walltime_limit_s, duration),
    meter("CPU", `${duration(job.cpu_s)}, ${percent(efficiency)} of its slots' time`, efficiency),
    within("Peak memory", job.peak_memory_bytes, job.memory_limit_bytes, bytes),
  ];
}
