// The map of nodes and their slots.

import { send } from "./api.js";
import { facts, h } from "./dom.js";
import { bytes } from "./format.js";

// With more nodes than this, each is one square; with more slots, a node has a bar.
const MOST_NAMED = 96;
const MOST_SLOTS_DRAWN = 64;

export function nodeMap(shell) {
  let chosen;

  function cell(node, named) {
    const load = node.reason ? node.state : `${node.used_slots}/${node.slots}`;
    const properties = {
      title: `${node.name}: ${node.reason || node.faults || `${load} slots`}`,
      "aria-pressed": String(node.name === chosen),
      style: `--used: ${(100 * node.used_slots) / (node.slots || 1)}%`,
      onclick: () => ((chosen = node.name === chosen ? null : node.name), shell.draw()),
    };
    const kind = node.faults && !node.reason ? `${node.state}.faulty` : node.state;
    if (!named) return h(`button.dot.${kind}`, properties);
    const slot = (_, position) => h(position < node.used_slots ? "i.used" : "i");
    return h(
      `button.node.${kind}`,
      properties,
      h("span.label", {}, h("strong", {}, node.name), h("span.faint", {}, load)),
      node.slots > MOST_SLOTS_DRAWN
        ? h("span.meter")
        : h("span.slots", {}, Array.from({ length: node.slots }, slot)),
    );
  }

  function details(node) {
    const verb = node.state === "offline" ? "undrain" : "drain";
    const onsubmit = (event) => {
      event.preventDefault();
      const note = event.target.elements.note?.value;
      shell.act(() => send("POST", `nodes/${encodeURIComponent(node.name)}/${verb}`, note && { note }));
    };
    const allotted = node.memory_bytes && `${bytes(node.allotted_memory_bytes)} of ${bytes(node.memory_bytes)}`;
    return h(
      ".details",
      {},
      facts([
        ["Node", node.name],
        ["State", node.reason || node.state],
        ["Failures", node.faults],
        ["Slots", `${node.used_slots} of ${node.slots}`],
        ["GPUs", node.gpus && `${node.used_gpus} of ${node.gpus}`],
        ["Memory allotted", allotted],
        ["Other memory in use", node.unreserved_memory_bytes && bytes(node.unreserved_memory_bytes)],
        ["Load", node.load.toFixed(2)],
        ["Properties", node.properties.join(", ")],
      ]),
      shell.me.operator &&
        h(
          "form.tools",
          { onsubmit },
          verb === "drain" && h("input", { name: "note", placeholder: "Why", "aria-label": "Why" }),
          h("button", {}, verb === "drain" ? "Drain" : "Return to service"),
        ),
    );
  }

  function view(nodes) {
    const named = nodes.length <= MOST_NAMED;
    const node = nodes.find((it) => it.name === chosen);
    return [h(named ? ".nodes" : ".dots", {}, nodes.map((it) => cell(it, named))), node && details(node)];
  }

  const key = (kind, text) => h("span", {}, h(`i.${kind}`), text);
  const legend = () =>
    h(".legend", {}, key("used", "in use"), key("free", "free"), key("offline", "drained"), key("down", "down"));
  return { view, legend };
}
