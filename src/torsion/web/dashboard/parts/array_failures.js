// The card that groups an array's failures by cause, and reruns them.

import { getJson, send } from "../api.js";
import { h } from "../dom.js";
import { counted, formatCount, formatRow } from "../format.js";
import { elementId, jobLink, jobUrl, listOf, nodeLink } from "./links.js";
import { badge, card, remark, table } from "./widgets.js";

// The rows of the first few groups are looked for among some failures from each group's first on.
const MAX_GROUPS_WITH_ROWS = 6;
const MAX_ROWS_FETCHED = 50;
const MAX_ROWS_OF_A_GROUP = 8;

// `path` is the array's path in the REST API.
export function arrayFailures(app, path) {
  let knownCount = 0;
  let groups = []; // For a sweep, some of them also get their first `elements`.

  // Grouping the failures reads their error output, so it is repeated only if there are new ones.
  async function load({ job, columns }) {
    const count = job.elements.failed + job.elements.deleted;
    if (count === knownCount) return;
    const { failures } = await getJson(`${path}/why`);
    if (columns) await Promise.all(failures.slice(0, MAX_GROUPS_WITH_ROWS).map(addElements));
    knownCount = count;
    groups = failures;
  }

  async function addElements(group) {
    if (group.outcome !== "failed") return;
    const query = { outcome: "failed", cursor: parseInt(group.indices), limit: MAX_ROWS_FETCHED };
    const { items } = await getJson(`${path}/elements`, query);
    // The failures of one group are those that have its exit status.
    group.elements = items.filter((element) => element.exit_status === group.exit_status);
  }

  async function rerun() {
    const response = await send("POST", `${path}/rerun`, { body: { failed: true } });
    const { id, warnings } = await response.json();
    app.open(jobUrl(id));
    return warnings;
  }

  function rowsOf(group) {
    if (!group.elements) return null;
    const shown = group.elements.slice(0, MAX_ROWS_OF_A_GROUP);
    const omitted = group.count - shown.length;
    return [
      shown.map(({ id, row }) => h("div", { key: id }, jobLink(id), ` ${formatRow(row)}`)),
      omitted > 0 && h(".faint", {}, `and ${formatCount(omitted)} more, under Failed below`),
    ];
  }

  function failureTable(job) {
    const describeExample = ({ index, row, error_lines }) =>
      h(
        "div",
        { key: index },
        h("a", { href: jobUrl(elementId(job.id, index)) }, `[${index}]`),
        ` ${formatRow(row)} `,
        error_lines.length > 0 && h("code", {}, error_lines.at(-1)),
      );
    const columns = [
      [
        "Elements",
        (group) => badge(group.outcome, `${formatCount(group.count)} ${group.outcome}`),
        "plain",
      ],
      ["Cause", (group) => group.cause, "plain.wraps.wide"],
      ["Indices", (group) => group.indices.replaceAll(",", ", "), "wraps"],
      ["Nodes", nodesOf, "wraps"],
      groups.some((group) => group.elements) && ["Rows", rowsOf, "wraps.wide"],
      ["Examples of errors", (group) => group.examples.map(describeExample), "wraps.rest"],
    ];
    return table(
      columns.filter(Boolean),
      groups,
      (group) => `${group.outcome} ${parseInt(group.indices)}`,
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
