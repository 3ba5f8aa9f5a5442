// The cluster at a glance, with its problems first.

import { get } from "./api.js";
import { chart, gantt } from "./charts.js";
import { card, choice, h, prose } from "./dom.js";
import { count, duration, now, percent } from "./format.js";
import { nodeMap } from "./nodes.js";

const SPANS = { Hour: 3600, Day: 86400, Week: 7 * 86400 };
const MOST_FINDINGS = 8;

export function overviewPage(shell) {
  const map = nodeMap(shell);
  const pointer = { at: null, redraw: shell.draw };
  let summary, findings, nodes, schedule;
  let samples = [];
  let span = "Hour";

  async function load(isCurrent) {
    const fresh = await Promise.all([
      get("summary"),
      get("findings"),
      get("nodes", { limit: 10000 }),
      get("schedule"),
      get("trend", { since: Math.ceil(samples.at(-1)?.at ?? 0) }),
    ]);
    if (!isCurrent()) return;
    [summary, findings, nodes, schedule] = fresh;
    samples = [...samples, ...fresh[4]].filter((it) => it.at > now() - SPANS.Week);
  }

  function view() {
    const shown = samples.filter((it) => it.at > now() - SPANS[span]);
    const spans = () => choice(Object.keys(SPANS), span, (it) => ((span = it), shell.draw()));
    const used = { name: "Slots in use", of: (it) => it.used_slots / (it.slots || 1) };
    const longest = { name: "Longest wait", of: (it) => it.longest_wait_s };
    const mean = {
      name: "Mean wait at start",
      of: (it) => (it.started ? it.waited_s / it.started : null),
      weight: (it) => it.started,
    };
    return [
      problems(findings),
      tiles(summary),
      card("Nodes", map.legend(), map.view(nodes.items)),
      h(
        ".pair",
        {},
        card("Utilisation", spans(), chart(shown, [used], percent, pointer, 1)),
        card("Waiting time", spans(), chart(shown, [longest, mean], duration, pointer)),
      ),
      card("Schedule ahead", null, gantt(schedule)),
    ];
  }

  const title = () => (summary?.serious_findings ? `(${summary.serious_findings}) ` : "");
  return { load, view, title };
}

function problems(findings) {
  const item = (it) =>
    h(
      `li.${it.serious ? "serious" : "minor"}`,
      {},
      h("", {}, h("strong", {}, it.subject), ": ", prose(it.cause)),
      h(".faint", {}, "To do: ", prose(it.remedy)),
    );
  const more = findings.length - MOST_FINDINGS;
  return h(
    "ul.findings",
    { "aria-label": "Problems" },
    !findings.some((it) => it.serious) && h("li.well", {}, "No problems."),
    findings.slice(0, MOST_FINDINGS).map(item),
    more > 0 && h("li.minor", {}, prose(`And ${count(more)} more; see \`torsion doctor\`.`)),
  );
}

function tiles(summary) {
  const total = (state) => count(summary.queues.reduce((sum, it) => sum + it[state], 0));
  const tile = (name, value, detail, state) =>
    h(
      state ? "a.card.tile" : ".card.tile",
      { href: state && `#/jobs?state=${state}` },
      h(".faint", {}, name),
      h(".figure", {}, value),
      h(".faint", {}, detail),
    );
  const share = (name, used, all) =>
    tile(name, percent(used / (all || 1)), `${count(used)} of ${count(all)}`);
  const { succeeded, failed, lost } = summary;
  return h(
    ".tiles",
    {},
    share("Slots in use", summary.used_slots, summary.slots),
    summary.gpus > 0 && share("GPUs in use", summary.used_gpus, summary.gpus),
    tile("Running", total("running"), `${count(summary.started)} started`, "Running"),
    tile("Queued", total("queued"), `for up to ${duration(summary.longest_wait_s)}`, "Queued"),
    tile("Held", total("held"), "or waiting for a time", "Held"),
    tile("Ended", count(succeeded + failed + lost), `${count(failed + lost)} failed`, "Complete"),
  );
}
