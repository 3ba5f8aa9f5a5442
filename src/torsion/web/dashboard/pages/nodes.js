// The page that lists nodes, and drains several of them together.

import { getAllNodes } from "../api.js";
import { h } from "../dom.js";
import { counted, formatBytes, formatCount, formatDecimal } from "../format.js";
import { nodeLink } from "../parts/links.js";
import { describeLastEnd, drainForm, nodeBadge } from "../parts/node_widgets.js";
import { buttonGroup, card, filterField, pageButtons, remark, table } from "../parts/widgets.js";

const NODES_PER_PAGE = 100;
// The choices of the filter, each with its label and its test.
const STATE_FILTERS = {
  "": ["All", () => true],
  used: ["In use", (node) => node.jobs > 0],
  free: ["Free", (node) => node.state === "free"],
  drained: ["Drained", (node) => node.state === "offline"],
  down: ["Down", (node) => node.state === "down" || !node.answering],
  faulty: ["Faulty", (node) => node.faults],
};

export function nodesPage(app) {
  let nodes;
  const selectedNames = new Set();

  async function load(isCurrent) {
    const newNodes = await getAllNodes();
    if (isCurrent()) nodes = newNodes;
  }

  function checkbox(label, some) {
    const onchange = (event) => {
      for (const { name } of some) selectedNames[event.target.checked ? "add" : "delete"](name);
      app.redraw();
    };
    const checked = some.length > 0 && some.every((node) => selectedNames.has(node.name));
    return h("input", { type: "checkbox", "aria-label": label, checked, onchange });
  }

  function selectionTools(matching) {
    // A node that the filters hide is never changed, even if it was selected before.
    const selected = matching.filter((node) => selectedNames.has(node.name));
    const label = `Select all ${formatCount(matching.length)}`;
    return h(
      ".tools.selection",
      { key: "selection" },
      h("label", {}, checkbox(label, matching), label),
      selected.length > 0 && drainForm(app, selected),
    );
  }

  function nodeTable(shown) {
    const columns = [
      app.identity.operator && ["", (node) => checkbox(`Select ${node.name}`, [node]), "plain"],
      ["Node", (node) => nodeLink(node.name), "plain"],
      ["State", nodeBadge, "plain"],
      ["Jobs", (node) => formatCount(node.jobs), "number"],
      ["Slots", (node) => `${node.used_slots} of ${node.slots}`, "number"],
      nodes.some((node) => node.gpus) && ["GPUs", describeGpus, "number"],
      ["Memory allocated", describeMemory, "number"],
      ["Load", (node) => node.answering && formatDecimal(node.load), "number"],
      ["Properties", (node) => node.properties.join(", "), "wraps"],
      ["", nodeRemark, "plain.faint.wraps.rest"],
    ];
    return table(columns.filter(Boolean), shown, (node) => node.name);
  }

  function view() {
    const givenState = app.query.get("state");
    const state = Object.hasOwn(STATE_FILTERS, givenState) ? givenState : "";
    const [, hasState] = STATE_FILTERS[state];
    const matching = nodes.filter(hasState).filter(searchFor(app.query.get("text") ?? ""));
    const first = Number(app.query.getAll("after").at(-1)) || 0;
    const end = first + NODES_PER_PAGE;
    const choices = Object.entries(STATE_FILTERS).map(([value, [label]]) => [value, label]);
    return card(
      "Nodes",
      null,
      h(
        ".tools",
        { key: "filters" },
        filterField(app, "text", "Search", "Names, n[1-20], property or note"),
        buttonGroup(choices, state, (chosen) => app.setQuery({ state: chosen, after: null })),
      ),
      app.identity.operator && matching.length > 0 && selectionTools(matching),
      matching.length ? nodeTable(matching.slice(first, end)) : remark("No node matches."),
      pageButtons(
        app,
        end < matching.length ? end : null,
        `Found ${formatCount(matching.length)} of ${counted(nodes.length, "node")}`,
      ),
    );
  }

  return { load, view, title: () => "Nodes" };
}

// Returns a test of whether a node matches any word of the text. A word is a range of names, such
// as n[1-20,25], or a whole property, or part of a name or a note.
function searchFor(text) {
  const words = text.toLowerCase().match(/(?:\[[^\]]*\]|[^\s,])+/g) ?? [""];
  const tests = words.map((word) => {
    const range = word.match(/^(.*)\[([\d,-]+)\](.*)$/);
    if (range) return (node) => isInRange(node.name.toLowerCase(), range);
    return (node) =>
      `${node.name} ${node.note}`.toLowerCase().includes(word) ||
      node.properties.some((property) => property.toLowerCase() === word);
  });
  return (node) => tests.some((test) => test(node));
}

function isInRange(name, [, prefix, spans, suffix]) {
  const [, digits, rest] = name.slice(prefix.length).match(/^(\d*)(.*)$/);
  const hasSuffix = rest === suffix || rest.startsWith(`${suffix}.`);
  if (!(name.startsWith(prefix) && digits && hasSuffix)) return false;
  return spans.split(",").some((span) => {
    const [lowest, highest = lowest] = span.split("-").map(Number);
    return lowest <= Number(digits) && Number(digits) <= highest;
  });
}

function describeGpus(node) {
  return node.gpus > 0 && `${node.used_gpus} of ${node.gpus}`;
}

function describeMemory(node) {
  if (!node.memory_bytes) return null;
  return `${formatBytes(node.allotted_memory_bytes)} of ${formatBytes(node.memory_bytes)}`;
}

function nodeRemark(node) {
  const isOffline = node.state === "offline";
  const remarks = [
    !isOffline && node.reason,
    node.note,
    isOffline && node.jobs > 0 && `empty ${describeLastEnd(node.jobs, node.drained_by)}`,
    node.faults,
  ];
  return remarks.filter(Boolean).join("; ");
}
