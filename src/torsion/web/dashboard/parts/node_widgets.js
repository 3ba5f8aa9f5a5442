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
  const label = node.jobs ? "draining" : "drained";
  return node.answering ? label : `${label}, down`;
}

export function nodeBadge(node) {
  return badge(node.state, stateLabel(node));
}

// Says when the last of a node's jobs must have ended. `lastEnd` is null if that is not known.
export function describeLastEnd(jobCount, lastEnd) {
  const jobs = counted(jobCount, "job");
  if (lastEnd === null) return `at an unknown time (${jobs})`;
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
  const others = nodes.filter((node) => node.state !== "offline");
  const namesOf = (some) => some.map((node) => node.name);
  const howMany = (some) => (nodes.length > 1 ? ` ${counted(some.length, "node")}` : "");
  const drain = (event) => {
    event.preventDefault();
    const form = event.target;
    app.runAction(async () => {
      const body = { nodes: namesOf(others), note: form.elements.note.value.trim() };
      await change("POST", "drain", { body });
      form.reset();
    });
  };
  const undrain = () => {
    // One of the nodes may be out of service for a reason that the operator has overlooked.
    const notes = [...new Set(drained.map((node) => node.note || "(no note)"))];
    const question = ["These nodes have different notes. Return them all?", ...notes.slice(0, 10)];
    if (notes.length > 1 && !confirm(question.join("\n"))) return;
    app.runAction(() => change("POST", "undrain", { body: { nodes: namesOf(drained) } }));
  };
  return h(
    "form.tools",
    { onsubmit: drain },
    others.length > 0 && [
      h("input", { name: "note", placeholder: "Why", "aria-label": "Why", autocomplete: "off" }),
      h("button", {}, `Drain${howMany(others)}`),
    ],
    drained.length > 0 &&
      h("button", { type: "button", onclick: undrain }, `Return${howMany(drained)} to service`),
  );
}
