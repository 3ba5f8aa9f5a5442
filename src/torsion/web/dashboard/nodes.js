// The overview's map of the nodes and their slots. Clicking a node shows its details.

import { send } from "./api.js";
import { definitionList, h, legendEntry } from "./dom.js";
import { formatBytes } from "./format.js";

// In a cluster with more nodes than this, each node is a small square without its name.
const MAX_NAMED_NODES = 96;
// A node with more slots than this shows one bar, and not a mark for each slot.
const MAX_DRAWN_SLOTS = 64;

export function nodeMap(app) {
  let selectedName;

  function toggleSelection(node) {
    selectedName = node.name === selectedName ? null : node.name;
    app.redraw();
  }

  function nodeButton(node, showsName) {
    // A node has a reason only while it is out of service.
    const status = node.reason ? node.state : `${node.used_slots}/${node.slots}`;
    const remark = node.reason || node.faults || `${status} slots`;
    const attributes = {
      title: `${node.name}: ${remark}`,
      "aria-pressed": String(node.name === selectedName),
      style: `--used: ${(100 * node.used_slots) / (node.slots || 1)}%`,
      onclick: () => toggleSelection(node),
    };
    const classes = node.faults && !node.reason ? `${node.state}.faulty` : node.state;
    if (!showsName) return h(`button.dot.${classes}`, attributes);
    const label = h("span.label", {}, h("strong", {}, node.name), h("span.faint", {}, status));
    return h(`button.node.${classes}`, attributes, label, slotMarks(node));
  }

  // Builds the form with which an operator drains a node, or returns a drained node to service.
  function drainForm(node) {
    const isDrained = node.state === "offline";
    const path = `nodes/${encodeURIComponent(node.name)}/${isDrained ? "undrain" : "drain"}`;
    const onsubmit = (event) => {
      event.preventDefault();
      const note = event.target.elements.note?.value;
      app.runAction(() => send("POST", path, note ? { note } : {}));
    };
    return h(
      "form.tools",
      { onsubmit },
      !isDrained && h("input", { name: "note", placeholder: "Why", "aria-label": "Why" }),
      h("button", {}, isDrained ? "Return to service" : "Drain"),
    );
  }

  function view(nodes) {
    const showsNames = nodes.length <= MAX_NAMED_NODES;
    const buttons = nodes.map((node) => nodeButton(node, showsNames));
    const selected = nodes.find((node) => node.name === selectedName);
    return [
      h(showsNames ? ".nodes" : ".dots", {}, buttons),
      selected &&
        h(".details", {}, nodeDetails(selected), app.identity.operator && drainForm(selected)),
    ];
  }

  return { view };
}

export function nodeLegend() {
  return h(
    ".legend",
    {},
    legendEntry("used", "in use"),
    legendEntry("free", "free"),
    legendEntry("offline", "drained"),
    legendEntry("down", "down"),
  );
}

function slotMarks(node) {
  if (node.slots > MAX_DRAWN_SLOTS) return h("span.meter");
  const marks = Array.from({ length: node.slots }, (_, slot) =>
    h(slot < node.used_slots ? "i.used" : "i"),
  );
  return h("span.slots", {}, marks);
}

function nodeDetails(node) {
  const allocatedMemory =
    node.memory_bytes &&
    `${formatBytes(node.allotted_memory_bytes)} of ${formatBytes(node.memory_bytes)}`;
  const otherMemory = node.unreserved_memory_bytes && formatBytes(node.unreserved_memory_bytes);
  return definitionList([
    ["Node", node.name],
    ["State", node.reason || node.state],
    ["Failures", node.faults],
    ["Slots", `${node.used_slots} of ${node.slots}`],
    ["GPUs", node.gpus && `${node.used_gpus} of ${node.gpus}`],
    ["Memory allocated", allocatedMemory],
    ["Other memory in use", otherMemory],
    ["Load", node.load.toFixed(2)],
    ["Properties", node.properties.join(", ")],
  ]);
}
