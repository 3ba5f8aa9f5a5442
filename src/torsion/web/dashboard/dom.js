// Building elements, and updating the page to match them.
//
// Text only ever becomes a text node or an attribute's value, so a job's name cannot inject markup.

import { isInUse } from "./keep_place.js";

const SVG_TAGS = new Set(["svg", "path"]);
// These are set as properties of the element, and not as attributes.
const PROPERTIES = [
  "key",
  "checked",
  "onclick",
  "oninput",
  "onchange",
  "onsubmit",
  "onpointermove",
  "onpointerleave",
];

// Builds an element. The selector is a tag and classes, such as "p.faint", and the default tag is
// "div". Children may be nested in arrays. An attribute or a child that is false, null or undefined
// is left out, so that `condition && value` makes it optional.
//
// The attribute `key` says what the element stands for. `render` never turns an element into one
// that has another key. A link's key is its target, and a button's is its text, unless one is given.
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (PROPERTIES.includes(name)) {
      element[name] = value;
    } else if (value !== false && value != null) {
      setAttribute(element, name, value);
    }
  }
  for (const child of flatten(children)) element.append(child);
  if (tag === "a") element.key ??= attributes.href;
  if (tag === "button") element.key ??= element.textContent;
  return element;
}

// Makes these the parent's children. Only what differs is changed, so that the focus, the selection
// and the scroll position survive a refresh.
export function render(parent, ...children) {
  const newNodes = flatten(children).map((child) =>
    child instanceof Node ? child : new Text(child),
  );
  const unused = Map.groupBy(parent.childNodes, identityOf);
  for (const oldNodes of unused.values()) oldNodes.reverse();
  const wanted = newNodes.map((newNode) => {
    const oldNode = unused.get(identityOf(newNode))?.pop();
    if (oldNode) update(oldNode, newNode);
    return oldNode ?? newNode;
  });

  // A row that the user is about to open stays, or its neighbour would take its place.
  const kept = new Set();
  for (const oldNode of [...unused.values()].flat()) {
    if (isInUse(oldNode)) {
      oldNode.classList.add("gone");
      kept.add(oldNode);
    } else {
      oldNode.remove();
    }
  }

  let next = parent.firstChild;
  for (const node of wanted) {
    while (kept.has(next)) next = next.nextSibling;
    if (node === next) {
      next = next.nextSibling;
    } else {
      parent.insertBefore(node, next);
    }
  }
}

function identityOf(node) {
  return `${node.nodeName} ${node.key ?? ""}`;
}

// Makes a node on the page the same as a newly built node.
function update(oldNode, newNode) {
  if (oldNode instanceof Text) {
    updateText(oldNode, newNode.data);
    return;
  }
  for (const name of oldNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) setAttribute(oldNode, name, value);
  }
  for (const name of PROPERTIES) {
    if (oldNode[name] !== newNode[name]) oldNode[name] = newNode[name];
  }
  render(oldNode, [...newNode.childNodes]);
}

// Replaces only the end that differs, which keeps a selection in the text before it.
function updateText(textNode, text) {
  const oldText = textNode.data;
  if (oldText === text) return;
  let sameLength = 0;
  while (oldText[sameLength] === text[sameLength]) sameLength += 1;
  textNode.replaceData(sameLength, oldText.length - sameLength, text.slice(sameLength));
}

function setAttribute(element, name, value) {
  if (name === "style") {
    // The content security policy forbids the style attribute, but allows this property.
    element.style.cssText = value;
  } else {
    element.setAttribute(name, value);
  }
}

function flatten(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "");
}
