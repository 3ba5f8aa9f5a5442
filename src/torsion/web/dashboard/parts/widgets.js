// The small building blocks that several pages use.

import { h } from "../dom.js";
import { formatCount, formatPercent } from "../format.js";
import { listOf } from "./links.js";

const MAX_FINDINGS = 8;

// Builds a box with a title. The controls, which may be null, go to the right of the title.
export function card(title, controls, ...body) {
  const key = typeof title === "string" ? title : "";
  return h("section.card", { key }, h(".heading", {}, h("h2", {}, title), controls), body);
}

export function remark(...text) {
  return h("p.faint", {}, text);
}

// Builds a row of buttons from pairs of a value and a label. A click passes its value to `onChoose`.
export function buttonGroup(choices, chosenValue, onChoose) {
  const buttons = choices.map(([value, label]) => {
    const pressed = String(value === chosenValue);
    return h("button", { "aria-pressed": pressed, onclick: () => onChoose(value) }, label);
  });
  return h(".choice", { role: "group" }, buttons);
}

// Builds a text field for one parameter of the page's address. Typing returns to the first page.
export function filterField(app, name, label, placeholder = label) {
  return h(`input.filter-${name}`, {
    key: name,
    type: "search",
    "aria-label": label,
    placeholder,
    maxlength: 256,
    autocapitalize: "none",
    value: app.query.get(name),
    oninput: (event) =>
      app.setQuery({ [name]: event.target.value, after: null }, { replace: true }),
  });
}

// Builds the buttons that move between pages. The address has the cursor of each page after the
// first, up to the page that is shown. `next` is the next page's cursor, or null.
export function pageButtons(app, next, ...text) {
  const cursors = app.query.getAll("after");
  const button = (label, isEnabled, after) => {
    const onclick = (event) => {
      app.setQuery({ after });
      event.target.closest(".card").scrollIntoView();
    };
    return h("button", { disabled: !isEnabled && "", onclick }, label);
  };
  return h(
    ".tools",
    { key: "pages" },
    (cursors.length > 0 || next !== null) && [
      button("Previous", cursors.length > 0, cursors.slice(0, -1)),
      button("Next", next !== null, [...cursors, String(next)]),
    ],
    h("span.faint", {}, text),
  );
}

// Builds a table. `keyOf` tells which item a row stands for. Each column is a heading, a function
// that gives an item's cell, and optionally some of these classes, joined by dots:
//
// - "number" is aligned to the right, and "name" is cut short.
// - "wraps" may take several lines, and is broader with "wide".
// - "rest" takes all the width that is left.
// - "plain" has no label on a narrow screen, where each row becomes a paragraph.
export function table(columns, items, keyOf = () => "") {
  const cell = (tag, classes, attributes, content) =>
    h(classes ? `${tag}.${classes}` : tag, attributes, content);
  const headings = columns.map(([heading, , classes]) => cell("th", classes, {}, heading));
  const rows = items.map((item) => {
    const cells = columns.map(([heading, show, classes]) =>
      cell("td", classes, { "data-label": heading }, show(item)),
    );
    return h("tr.row", { key: keyOf(item) }, cells);
  });
  const head = h("thead", {}, h("tr", {}, headings));
  return h(".scrolls", { key: "table" }, h("table", {}, head, h("tbody", {}, rows)));
}

// Builds a list from pairs of a name and a value, and leaves out the pairs whose value is falsy.
export function definitionList(pairs) {
  const items = pairs
    .filter(([, value]) => value)
    .map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", {}, items);
}

// Builds a label in the colour of that class.
export function badge(colourClass, label = colourClass) {
  return h(`span.badge.${colourClass}`, {}, label);
}

// Builds one entry of a legend: a square in the colour of that class, and its label.
export function legendEntry(colourClass, ...label) {
  return h("span", {}, h(`i.${colourClass}`), label);
}

// Builds a bar that is filled to the given share.
export function meter(share) {
  return h(".meter", { style: `--used: ${formatPercent(Math.min(1, share || 0))}` });
}

export function gauge(name, text, share) {
  const label = h(".label", {}, h("span", {}, name), h("span.faint", {}, text));
  return h(".gauge", { key: name }, label, meter(share));
}

// Builds a box with one large figure. With an address, it is a link.
export function tile(name, figure, detail, href) {
  const contents = [h(".faint", {}, name), h(".figure", {}, figure), h(".faint", {}, detail)];
  return h(href ? "a.card.tile" : ".card.tile", { key: name, href }, contents);
}

// Builds a list of the findings of `torsion doctor`, with one item for all that have one cause.
// `showSubject` builds what a finding is about.
export function findingList(findings, showSubject, isHealthy) {
  const groups = [...Map.groupBy(findings, (finding) => finding.cause).values()];
  const items = groups.slice(0, MAX_FINDINGS).map((group) => {
    const [{ serious, subject, cause, remedy }] = group;
    return h(
      serious ? "li.serious" : "li.minor",
      { key: subject },
      h("div", {}, h("strong", {}, listOf(group, showSubject, 5)), ": ", withInlineCode(cause)),
      h(
        ".faint",
        {},
        group.length > 1 ? `To do, as for ${subject}: ` : "To do: ",
        withInlineCode(remedy),
      ),
    );
  });
  if (isHealthy) {
    items.unshift(h("li.healthy", {}, "No problems."));
  }
  const omitted = groups.slice(MAX_FINDINGS).flat().length;
  if (omitted > 0) {
    const text = `And ${formatCount(omitted)} more; see \`torsion doctor\`.`;
    items.push(h("li.minor", {}, withInlineCode(text)));
  }
  return h("ul.findings", { "aria-label": "Problems" }, items);
}

// Shows the commands in a text as code. The server writes commands between backticks. A backtick
// counts only at the start or after a space, which a backtick inside a job's name never is.
export function withInlineCode(text) {
  const parts = text.split(/(?<=^|\s)`([^`]+)`/);
  return parts.map((part, index) => (index % 2 === 1 ? h("code", {}, part) : part));
}
