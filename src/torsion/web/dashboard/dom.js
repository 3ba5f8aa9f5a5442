// Building and updating the page. Users' words only ever become text nodes or attribute values.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onpointermove", "onpointerleave"];

export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (HANDLERS.includes(name)) element[name] = value;
    // The content security policy forbids the attribute, but not this.
    else if (name === "style") element.style.cssText = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

// Changes only what differs, so that focus, selection and scrolling survive a refresh.
export function show(parent, ...children) {
  const wanted = present(children).map((it) => (it instanceof Node ? it : new Text(it)));
  const existing = [...parent.childNodes];
  for (const surplus of existing.slice(wanted.length)) surplus.remove();
  wanted.forEach((fresh, position) => {
    const old = existing[position];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element) update(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
}

function update(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  show(old, ...fresh.childNodes);
}

function present(children) {
  return children.flat(Infinity).filter((it) => it != null && it !== false && it !== "");
}

export function card(title, tools, ...body) {
  return h("section.card", {}, h(".heading", {}, h("h2", {}, title), tools), body);
}

export function choice(labels, chosen, choose) {
  const button = (it) =>
    h("button", { "aria-pressed": String(it === chosen), onclick: () => choose(it) }, it);
  return h(".choice", { role: "group" }, labels.map(button));
}

export function table(headings, rows) {
  const head = h("thead", {}, h("tr", {}, headings.map((it) => h("th", {}, it))));
  const body = rows.map((cells) => h("tr", {}, cells.map((it) => h("td", {}, it))));
  return h(".scrolls", {}, h("table", {}, head, h("tbody", {}, body)));
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h("dl", {}, known.map(([name, value]) => h("", {}, h("dt", {}, name), h("dd", {}, value))));
}

// The server writes commands between backticks. Those in a job's name follow no space.
export function prose(text) {
  return text.split(/(?<=^|\s)`([^`]+)`/).map((part, position) => (position % 2 ? h("code", {}, part) : part));
}
