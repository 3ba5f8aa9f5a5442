// The cards that only an array's page has: the map of its elements, its failures, and the list.

import { getJson, send } from "../api.js";
import { h } from "../dom.js";
import { counted, formatCount, formatRow } from "../format.js";
import {
  JOBS_PER_PAGE,
  describeElements,
  elementFilters,
  jobTable,
  stateButtons,
} from "./job_table.js";
import { elementId, jobLink, jobUrl, listOf, nodeLink } from "./links.js";
import { badge, card, filterField, legendEntry, pageButtons, remark, table } from "./widgets.js";

// A cell that stands for several elements has the colour of the first of these that it contains.
const CELL_STATES = ["failed", "running", "waiting", "deleted", "succeeded"];
const CELL_LABELS = { waiting: "yet to run" };
const CELL_COLOURS = { waiting: "free" };

// `path` is the array's path in the REST API.
export function arrayElements(app, path) {
  let cells, elementPage;
  let failures = { count: 0, groups: [] };

  async function load({ job }, isCurrent) {
    const cursor = app.query.getAll("after").at(-1);
    const count = job.elements.failed + job.elements.deleted;
    const [newCells, newPage, explanation] = await Promise.all([
      getJson(`${path}/map`),
      getJson(`${path}/elements`, { ...elementFilters(app), limit: JOBS_PER_PAGE, cursor }),
      // Grouping the failures reads their error output, so it is repeated only if there are new ones.
      count !== failures.count && getJson(`${path}/why`),
    ]);
    if (!isCurrent()) return;
    cells = newCells;
    elementPage = newPage;
    if (explanation) failures = { count, groups: explanation.failures };
  }

  function view(details) {
    return [
      mapCard(details.job, cells),
      failures.groups.length > 0 && failureCard(details),
      card(
        "Elements",
        h(".tools", {}, stateButtons(app), filterField(app, "node", "Node")),
        elementPage.items.length ? jobTable(elementPage.items) : remark("No element matches."),
        pageButtons(app, elementPage.next, `${counted(elementPage.items.length, "element")} shown`),
      ),
    ];
  }

  function failureCard({ job, reruns }) {
    const { failed, deleted } = job.elements;
    const mayRerun = job.user === app.identity.user;
    const label = failed ? "Rerun the failures" : "Rerun the deleted elements";
    const rerunButton = h("button", { onclick: () => app.runAction(rerun) }, label);
    return card(
      failed ? "Failures" : "Deleted elements",
      mayRerun && rerunButton,
      mayRerun &&
        failed > 0 &&
        deleted > 0 &&
        remark(`A rerun also includes the ${counted(deleted, "deleted element")}.`),
      reruns.length > 0 && remark("This array was rerun as ", listOf(reruns, jobLink), "."),
      failureTable(job, failures.groups),
    );
  }

  async function rerun() {
    const response = await send("POST", `${path}/rerun`, { body: { failed: true } });
    const { id, warnings } = await response.json();
    app.open(jobUrl(id));
    return warnings;
  }

  return { load, view };
}

function mapCard(job, cells) {
  const legend = CELL_STATES.map((state) =>
    legendEntry(
      CELL_COLOURS[state] ?? state,
      CELL_LABELS[state] ?? state,
      h("strong", {}, formatCount(job.elements[state])),
    ),
  );
  const cellSize = cells[0]?.elements.total;
  return card(
    "Map of the elements",
    h(".legend", {}, legend),
    h(
      ".dots",
      {},
      cells.map((cell) => mapCell(job, cell)),
    ),
    cellSize > 1 &&
      remark(
        `Each square stands for ${formatCount(cellSize)} elements, and is red if any has failed.`,
      ),
  );
}

function mapCell(job, { first, last, elements }) {
  const state = CELL_STATES.find((candidate) => elements[candidate]);
  const isSingle = first === last;
  const listQuery = { outcome: state === "failed" && state, after: String(first) };
  return h(`a.cell.${CELL_COLOURS[state] ?? state}`, {
    key: first,
    href: isSingle ? jobUrl(elementId(job.id, first)) : jobUrl(job.id, listQuery),
    title: isSingle
      ? `[${first}] ${CELL_LABELS[state] ?? state}`
      : `[${first}-${last}] ${describeElements(elements)}`,
    // The Tab key passes over these many links. The list of elements has them too.
    tabindex: -1,
  });
}

function failureTable(job, groups) {
  const describeExample = ({ index, row, error_lines }) =>
    h(
      "div",
      { key: index },
      h("a", { href: jobUrl(elementId(job.id, index)) }, `[${index}]`),
      ` ${formatRow(row)} `,
      error_lines.length > 0 && h("code", {}, error_lines.at(-1)),
    );
  const describeNode = ([name, count]) => [nodeLink(name), ` (${formatCount(count)})`];
  const byCount = (nodes) => Object.entries(nodes).toSorted(([, a], [, b]) => b - a);
  const columns = [
    [
      "Elements",
      (group) => badge(group.outcome, `${formatCount(group.count)} ${group.outcome}`),
      "plain",
    ],
    ["Cause", (group) => group.cause, "plain.wraps"],
    ["Indices", (group) => group.indices, "wraps"],
    ["Nodes", (group) => listOf(byCount(group.nodes), describeNode, 5), "wraps"],
    ["Examples", (group) => group.examples.map(describeExample), "plain.wraps.rest"],
  ];
  return table(columns, groups, (group) => `${group.outcome} ${group.exit_status}`);
}
