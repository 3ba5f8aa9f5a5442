// The addresses of pages, and links to them.

import { h } from "../dom.js";
import { formatCount, shortJobId } from "../format.js";

// `query` is an object, whose empty values are left out.
function address(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return parameters.size ? `#/${path}?${parameters}` : `#/${path}`;
}

export const jobsUrl = (query) => address("jobs", query);
export const jobUrl = (id, query) => address(`jobs/${encodeURIComponent(id)}`, query);
export const nodesUrl = (query) => address("nodes", query);
export const nodeUrl = (name) => address(`nodes/${encodeURIComponent(name)}`);
export const elementId = (arrayId, index) => arrayId.replace("[]", `[${index}]`);

export const jobLink = (id, query) => h("a", { href: jobUrl(id, query) }, shortJobId(id));
export const nodeLink = (name) => h("a", { href: nodeUrl(name) }, name);

// Returns the first few items, each as `show` builds it, with commas between them.
export function listOf(items, show, limit = 20) {
  const shown = items.slice(0, limit).map((item, index) => [index > 0 && ", ", show(item)]);
  if (items.length > limit) shown.push(` and ${formatCount(items.length - limit)} more`);
  return shown.length ? shown : null;
}
