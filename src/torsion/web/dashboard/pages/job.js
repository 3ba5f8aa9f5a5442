// The page of one job, array or element: why it is in its state, what it asked for, and its results.

import { change, getJson, send } from "../api.js";
import { h } from "../dom.js";
import { formatCount, formatRow, formatTime, shortJobId } from "../format.js";
import { arrayElements } from "../parts/array_elements.js";
import { jobOutput } from "../parts/job_output.js";
import { stateBadge } from "../parts/job_table.js";
import { usageCard } from "../parts/job_usage.js";
import { jobLink, jobsUrl, listOf, nodeLink } from "../parts/links.js";
import { card, definitionList, remark, table, withInlineCode } from "../parts/widgets.js";

const MAX_SCRIPT_CHARACTERS = 100_000;
const HOLD_NAMES = { u: "the user's", o: "an operator's", s: "the system's" };

export function jobPage(app, encodedJobId) {
  let path = `jobs/${encodedJobId}`;
  let details, explanation;
  let results; // The cards for an array's elements, or else the card for the output.
  let script; // Its `text`, or the `error` that says why it cannot be read.

  async function load(isCurrent) {
    const [newDetails, newExplanation] = await Promise.all([
      getJson(`${path}/details`, { use: false }),
      getJson(`${path}/why`, { failures: false }),
    ]);
    const { job } = newDetails;
    // The address may have a name, or `last`, which must not come to mean another job.
    path = `jobs/${encodeURIComponent(job.id)}`;
    results ??= job.elements ? arrayElements(app, path) : jobOutput(app, path);
    if (job.user === app.identity.user && script?.text === undefined) script = await readScript();
    await results.load(newDetails, isCurrent);
    if (!isCurrent()) return;
    details = newDetails;
    explanation = newExplanation;
  }

  async function readScript() {
    try {
      return { text: await (await send("GET", `${path}/script`)).text() };
    } catch (error) {
      return { error: error.message };
    }
  }

  function actionButtons(job) {
    const { user, operator, manager } = app.identity;
    if (job.state === "complete" || !(operator || job.user === user)) return null;
    const mayLift = { u: true, o: operator, s: manager };
    const holds = [...job.holds].filter((kind) => mayLift[kind]).join("");
    const hold = () => change("POST", `${path}/hold`);
    const release = async () => {
      const warnings = await change("POST", `${path}/release`, { query: { holds } });
      return warnings.length || job.holds ? warnings : [`${job.id} had no hold to release`];
    };
    const deleteJob = () => {
      if (confirm(`Delete job ${job.id}?`)) app.runAction(() => change("DELETE", path));
    };
    return h(
      ".tools",
      {},
      h("button", { onclick: () => app.runAction(hold) }, "Hold"),
      h("button", { onclick: () => app.runAction(release) }, "Release"),
      h("button.danger", { onclick: deleteJob }, "Delete"),
    );
  }

  function view() {
    const { job } = details;
    const timeline = card("Timeline", null, timelineTable(explanation));
    return [
      card(
        [`${job.id} `, h("span.name", {}, job.name), " ", stateBadge(job)],
        actionButtons(job),
        h("p.summary", {}, withInlineCode(explanation.summary)),
        job.output_trouble && h("ul.findings", {}, h("li.minor", {}, withInlineCode(job.reason))),
        h(
          "div",
          {},
          explanation.advice.map((advice) => remark(withInlineCode(advice))),
        ),
        definitionList([...requestFacts(details), ...relatives(details), ...files(details)]),
      ),
      results.view(details),
      job.elements ? timeline : h(".pair", {}, usageCard(details), timeline),
      script && scriptCard(details, script),
    ];
  }

  function title() {
    const { id, name, outcome, state } = details.job;
    return `${shortJobId(id)} ${name} (${outcome ?? state})`;
  }

  return { load, view, title };
}

function requestFacts({ job, resources, indices }) {
  const request = Object.entries(resources).map(([name, value]) => `${name}=${value}`);
  const link = (filter, text) => h("a", { href: jobsUrl({ [filter]: text }) }, text);
  return [
    ["User", [link("user", job.user), ` (${job.group})`]],
    ["Account", job.account],
    ["Queue", link("queue", job.queue)],
    ["Indices", indices],
    ["Row", formatRow(job.row)],
    ["Slots", formatCount(job.slots)],
    ["GPUs", job.gpus],
    ["Asked for", request.join(", ")],
    ["Holds", [...job.holds].map((kind) => HOLD_NAMES[kind]).join(", ")],
    ["Nodes", listOf(job.nodes, nodeLink)],
    ["Starts", job.starts > 1 && job.starts],
    ["Retries", job.retries],
    ["Exit status", !job.elements && job.exit_status?.toString()],
  ];
}

function relatives(details) {
  const { job, rerun_of } = details;
  const arrayId = job.id.replace(/\[\d+\]/, "[]");
  const describeParent = ({ id, condition, is_met }) => {
    const status = is_met === null ? "" : `, ${is_met ? "met" : "not met"}`;
    return [jobLink(id), ` (${condition}${status})`];
  };
  return [
    ["Array", arrayId !== job.id && jobLink(arrayId)],
    ["Depends on", listOf(details.depends_on, describeParent)],
    ["Waiting for it", listOf(details.dependants, jobLink)],
    ["Aborted behind it", listOf(details.aborted_dependants, jobLink)],
    ["Rerun of", rerun_of && jobLink(rerun_of)],
    ["Rerun as", listOf(details.reruns, jobLink)],
  ];
}

// Names only the places in which there is output, or will be.
function files({ job, joins_streams, collects_output }) {
  // The paths of an array are only patterns, or directories that are made once there is output.
  if (job.elements || collects_output) return [];
  if (job.state === "complete" && !job.starts) return [];
  const isDelivered = job.state === "complete" && !job.output_spool;
  const verb = isDelivered ? "is in" : "goes to";
  return [
    [`${joins_streams ? "All output" : "Output"} ${verb}`, job.output_path],
    [`Error ${verb}`, !joins_streams && job.error_path],
    ["In the spool", job.output_spool],
  ];
}

function timelineTable(explanation) {
  const moments = [...explanation.timeline];
  if (explanation.omitted) {
    moments.splice(explanation.omitted_at, 0, {
      text: `… ${formatCount(explanation.omitted)} more`,
    });
  }
  const columns = [
    ["When", (moment) => moment.at && formatTime(moment.at), "plain"],
    ["Where", (moment) => moment.source, "plain.faint"],
    ["What", (moment) => moment.text, "plain.wraps.rest"],
  ];
  return table(columns, moments, (moment) => moment.text);
}

function scriptCard({ is_command }, { text = "", error }) {
  return card(
    is_command ? "Command" : "Script",
    null,
    remark(error),
    text.length > MAX_SCRIPT_CHARACTERS &&
      remark(withInlineCode("This is its start; `torsion show --script` prints all of it.")),
    text && h("pre.script", { tabindex: 0 }, text.slice(0, MAX_SCRIPT_CHARACTERS)),
  );
}
