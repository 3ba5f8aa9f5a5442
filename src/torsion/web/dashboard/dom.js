// Building and updating elements, and the widgets that several pages use.
//
// Text only ever becomes a text node or an attribute's value, so a job's name cannot inject markup.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onpointermove", "onpointerleave"];

// Builds an element. The selector is a tag and classes, such as "p.faint", and the default tag is
// "div". Children may be nested in arrays. An attribute or a child that is false, null or undefined
// is left out, so that `condition && value` makes it optional.
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (HANDLERS.includes(name)) {
      element[name] = value;
    } else if (value !== false && value != null) {
      setAttribute(element, name, value);
    }
  }
  element.append(...flatten(children));
  return element;
}

// Makes these the parent's children. Only what differs is changed, so that the focus, the selection
// and the scroll position survive a refresh.
export function render(parent, ...children) {
  const newNodes = flatten(children).map((child) =>
    child instanceof Node ? child : new Text(child),
  );
  const oldNodes = [...parent.childNodes];
  for (const surplus of oldNodes.slice(newNodes.length)) surplus.remove();
  for (const [index, newNode] of newNodes.entries()) {
    const oldNode = oldNodes[index];
    if (!oldNode) {
      parent.append(newNode);
    } else if (oldNode.nodeName !== newNode.nodeName) {
      oldNode.replaceWith(newNode);
    } else if (oldNode instanceof Element) {
      updateElement(oldNode, newNode);
    } else if (oldNode.data !== newNode.data) {
      oldNode.data = newNode.data;
    }
  }
}

// Gives an element on the page the attributes, handlers and children of a newly built element.
function updateElement(oldElement, newElement) {
  for (const name of oldElement.getAttributeNames()) {
    if (!newElement.hasAttribute(name)) oldElement.removeAttribute(name);
  }
  for (const { name, value } of newElement.attributes) {
    if (oldElement.getAttribute(name) !== value) setAttribute(oldElement, name, value);
  }
  for (const name of HANDLERS) oldElement[name] = newElement[name];
  render(oldElement, ...newElement.childNodes);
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

// Builds a box with a title. The controls, which may be null, go to the right of the title.
export function card(title, controls, ...body) {
  return h("section.card", {}, h(".heading", {}, h("h2", {}, title), controls), body);
}

// Builds a row of buttons, of which one is pressed. A click passes its label to `onChoose`.
export function buttonGroup(labels, chosenLabel, onChoose) {
  const buttons = labels.map((label) => {
    const isPressed = label === chosenLabel;
    return h(
      "button",
      { "aria-pressed": String(isPressed), onclick: () => onChoose(label) },
      label,
    );
  });
  return h(".choice", { role: "group" }, buttons);
}

export function table(headings, rows) {
  const head = h("thead", {}, tableRow("th", headings));
  const bodyRows = rows.map((cells) => tableRow("td", cells));
  return h(".scrolls", {}, h("table", {}, head, h("tbody", {}, bodyRows)));
}

function tableRow(cellTag, contents) {
  const cells = contents.map((content) => h(cellTag, {}, content));
  return h("tr", {}, cells);
}

// Builds a list from pairs of a name and a value, and leaves out the pairs whose value is falsy.
export function definitionList(pairs) {
  const items = pairs
    .filter(([, value]) => value)
    .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", {}, items);
}

// Builds one entry of a legend: a square in the colour of that class, and its label.
export function legendEntry(colourClass, ...label) {
  return h("span", {}, h(`i.${colourClass}`), label);
}

// Shows the commands in a text as code. The server writes commands between backticks. A backtick
// counts only at the start or after a space, which a backtick inside a job's name never is.
export function withInlineCode(text) {
  const parts = text.split(/(?<=^|\s)`([^`]+)`/);
  return parts.map((part, index) => (index % 2 === 1 ? h("code", {}, part) : part));
}
