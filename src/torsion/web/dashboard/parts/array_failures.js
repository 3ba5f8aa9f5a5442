// The card that groups an array's failures by cause, and reruns them.

import { getJson, send } from "../api.js";
import { h } from "../dom.js";
import { counted, formatCount, formatRow } from "../format.js";
import { elementId, jobLink, jobUrl, listOf, nodeLink } from "./links.js";
import { badge, card, remark, table } from "./widgets.js";

const MAX_ROWS_FETCHED = 200;
const MAX_ROWS_OF_A_GROUP = 8;

// `path` is the array's path in the REST API.
export function arrayFailures(app, path) {
  let knownCount = 0;
  let groups = [];
  let failedElements = []; // The first of them, if the array is a sweep.

  // Grouping the failures reads their error output, so it is repeated only if there are new ones.
  async function load({ job, columns }) {
    const count = job.elements.failed + job.elements.deleted;
    if (count === knownCount) return;
    const [explanation, page] = await Promise.all([
      getJson(`${path}/why`),
      columns && getJson(`${path}/elements`, { outcome: "failed", limit: MAX_ROWS_FETCHED }),
    ]);
    knownCount = count;
    groups = explanation.failures;
    failedElements = page?.items.filter((element) => element.row) ?? [];
  }

  async function rerun() {
    const response = await send("POST", `${path}/rerun`, { body: { failed: true } });
    const { id, warnings } = await response.json();
    app.open(jobUrl(id));
    return warnings;
  }

  function rowsOf(group) {
    if (group.outcome !== "failed") return null;
    const elements = failedElements.filter((element) => element.exit_status === group.exit_status);
    const shown = elements.slice(0, MAX_ROWS_OF_A_GROUP);
    const omitted = group.count - shown.length;
    return [
      shown.map(({ id, row }) => h("div", { key: id }, jobLink(id), ` ${formatRow(row)}`)),
      omitted > 0 && h(".faint", {}, `and ${formatCount(omitted)} more, under Failed below`),
    ];
  }

  function failureTable(job) {
    const describeExample = ({ index, row, error_lines, alike }) =>
      h(
        "div",
        { key: index },
        h("a", { href: jobUrl(elementId(job.id, index)) }, `[${index}]`),
        ` ${formatRow(row)} `,
        error_lines.length > 0 && h("code", {}, error_lines.at(-1)),
        alike > 1 && h("span.faint", {}, ` and ${formatCount(alike - 1)} like it`),
      );
    const columns = [
      [
        "Elements",
        (group) => badge(group.outcome, `${formatCount(group.count)} ${group.outcome}`),
        "plain",
      ],
      ["Cause", (group) => group.cause, "plain.wraps"],
      ["Indices", (group) => group.indices.replaceAll(",", ", "), "wraps"],
      ["Nodes", nodesOf, "wraps"],
      failedElements.length > 0 && ["Rows", rowsOf, "wraps.wide"],
      ["Examples of errors", (group) => group.examples.map(describeExample), "wraps.rest"],
    ];
    return table(
      columns.filter(Boolean),
      groups,
      (group) => `${group.outcome} ${group.indices.split(/[,-]/)[0]}`,
    );
  }

  function view({ job, reruns }) {
    if (!groups.length) return null;
    const { failed, deleted } = job.elements;
    const mayRerun = job.user === app.identity.user;
    const label = failed ? "Rerun the failures" : "Rerun the deleted elements";
    const includesDeleted = mayRerun && failed > 0 && deleted > 0;
    return card(
      failed ? "Failures" : "Deleted elements",
      mayRerun && h("button", { onclick: () => app.runAction(rerun) }, label),
      includesDeleted &&
        remark(`A rerun also includes the ${counted(deleted, "deleted element")}.`),
      reruns.length > 0 && remark("This array was rerun as ", listOf(reruns, jobLink), "."),
      failureTable(job),
    );
  }

  return { load, view };
}

function nodesOf(group) {
  const mostFirst = Object.entries(group.nodes).toSorted(([, a], [, b]) => b - a);
  return listOf(mostFirst, ([name, count]) => [nodeLink(name), ` (${formatCount(count)})`], 5);
}
