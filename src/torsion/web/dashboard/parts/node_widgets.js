// What the pages show of nodes: their map, their states, and the form that drains them.

import { change } from "../api.js";
import { h } from "../dom.js";
import { counted, formatDuration, formatTime, now } from "../format.js";
import { nodeUrl } from "./links.js";
import { badge, legendEntry, meter } from "./widgets.js";

// In a cluster with more nodes than this, each node is a small square without its name.
const MAX_NAMED_NODES = 96;
const MAX_LARGE_DOTS = 1000;
// A node with more slots than this shows one bar, and not a mark for each slot.
const MAX_DRAWN_SLOTS = 64;

export function stateLabel(node) {
  if (node.state !== "offline") return node.state;
  return node.jobs ? "draining" : "drained";
}

export function nodeBadge(node) {
  return badge(node.state, stateLabel(node));
}

// Says when the last of a node's jobs must have ended. `lastEnd` is null if that is not known.
export function describeLastEnd(jobCount, lastEnd) {
  const jobs = counted(jobCount, "job");
  if (lastEnd === null) return `at no set time, as not all of its ${jobs} have a known end`;
  return `by ${formatTime(lastEnd, "short")}, in ${formatDuration(lastEnd - now())} (${jobs})`;
}

export function nodeMap(nodes) {
  const showsNames = nodes.length <= MAX_NAMED_NODES;
  const links = nodes.map((node) => (showsNames ? namedNode(node) : nodeDot(node)));
  return [
    h(
      ".legend",
      {},
      legendEntry("used", "in use"),
      legendEntry("free", "free"),
      legendEntry("offline", "drained or faulty"),
      legendEntry("down", "down"),
    ),
    h(showsNames ? ".nodes" : ".dots", { "data-tiny": nodes.length > MAX_LARGE_DOTS }, links),
  ];
}

function namedNode(node) {
  // A node has a reason only while it is out of service.
  const status = node.reason ? stateLabel(node) : `${node.used_slots}/${node.slots}`;
  return h(
    `a.node.${colourClasses(node)}`,
    { href: nodeUrl(node.name), title: tooltip(node) },
    h("span.label", {}, h("strong", {}, node.name), h("span.faint", {}, status)),
    slotMarks(node),
    node.gpus > 0 && h("span.faint", {}, `${node.used_gpus} of ${counted(node.gpus, "GPU")}`),
  );
}

function nodeDot(node) {
  return h(`a.dot.${colourClasses(node)}`, {
    href: nodeUrl(node.name),
    title: tooltip(node),
    // The Tab key passes over these thousands of links. The list of nodes has them too.
    tabindex: -1,
    style: `--used: ${Math.ceil((100 * node.used_slots) / (node.slots || 1))}%;`,
  });
}

function colourClasses(node) {
  return node.faults && !node.reason ? `${node.state}.faulty` : node.state;
}

function tooltip(node) {
  return `${node.name}: ${node.reason || node.faults || `${node.used_slots}/${node.slots} slots`}`;
}

function slotMarks(node) {
  if (node.slots > MAX_DRAWN_SLOTS) return meter(node.used_slots / node.slots);
  const marks = Array.from({ length: node.slots }, (_, slot) =>
    h(slot < node.used_slots ? "i.used" : "i"),
  );
  return h("span.slots", {}, marks);
}

// Builds the form with which an operator drains these nodes, or returns them to service.
export function drainForm(app, nodes) {
  const drained = nodes.filter((node) => node.state === "offline");
  const namesOf = (some) => some.map((node) => node.name);
  const howMany = (some) => (nodes.length > 1 ? ` ${counted(some.length, "node")}` : "");
  const drain = (event) => {
    event.preventDefault();
    const form = event.target;
    app.runAction(async () => {
      const body = { nodes: namesOf(nodes), note: form.elements.note.value.trim() };
      await change("POST", "drain", { body });
      form.reset();
    });
  };
  const undrain = () =>
    app.runAction(() => change("POST", "undrain", { body: { nodes: namesOf(drained) } }));
  return h(
    "form.tools",
    { onsubmit: drain },
    drained.length < nodes.length && [
      h("input", { name: "note", placeholder: "Why", "aria-label": "Why", autocomplete: "off" }),
      h("button", {}, `Drain${howMany(nodes)}`),
    ],
    drained.length > 0 &&
      h("button", { type: "button", onclick: undrain }, `Return${howMany(drained)} to service`),
  );
}
