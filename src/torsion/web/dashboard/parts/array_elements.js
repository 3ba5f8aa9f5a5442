// The cards that only an array's page has: the map of its elements, its failures, and the list.

import { getJson } from "../api.js";
import { h } from "../dom.js";
import { counted, formatCount } from "../format.js";
import { arrayFailures } from "./array_failures.js";
import {
  JOBS_PER_PAGE,
  describeElements,
  elementFilters,
  elementsLabel,
  jobTable,
  stateButtons,
} from "./job_table.js";
import { elementId, jobUrl } from "./links.js";
import { card, filterField, legendEntry, pageButtons, remark } from "./widgets.js";

// A cell that stands for several elements has the colour of the first of these that it contains.
const CELL_STATES = ["failed", "running", "waiting", "deleted", "succeeded"];
const CELL_COLOURS = { waiting: "free" };

// `path` is the array's path in the REST API.
export function arrayElements(app, path) {
  let cells, elementPage;
  const failures = arrayFailures(app, path);

  async function load(details, isCurrent) {
    const cursor = app.query.getAll("after").at(-1);
    const [newCells, newPage] = await Promise.all([
      getJson(`${path}/map`),
      getJson(`${path}/elements`, { ...elementFilters(app), limit: JOBS_PER_PAGE, cursor }),
      failures.load(details),
    ]);
    if (!isCurrent()) return;
    cells = newCells;
    elementPage = newPage;
  }

  function view(details) {
    return [
      mapCard(details.job, cells),
      failures.view(details),
      // A link that has filters is meant to show this list.
      h(
        "div",
        { key: "list", "data-start-here": app.query.size > 0 },
        card(
          "Elements",
          h(".tools", {}, stateButtons(app), filterField(app, "node", "Node")),
          elementPage.items.length ? jobTable(elementPage.items) : remark("No element matches."),
          pageButtons(
            app,
            elementPage.next,
            `${counted(elementPage.items.length, "element")} shown`,
          ),
        ),
      ),
    ];
  }

  return { load, view };
}

function mapCard(job, cells) {
  const legend = CELL_STATES.map((state) =>
    legendEntry(
      CELL_COLOURS[state] ?? state,
      elementsLabel(state),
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
      ? `[${first}] ${elementsLabel(state)}`
      : `[${first}-${last}] ${describeElements(elements)}`,
    // The Tab key passes over these many links. The list of elements has them too.
    tabindex: -1,
  });
}
