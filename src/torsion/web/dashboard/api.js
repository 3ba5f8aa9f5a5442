// Requests to the REST API, as the user who is signed in.

import { request } from "./http.js";
import { sessionToken } from "./session.js";

// Makes a request to a path under /api/v1, and returns the response. In the query, an empty value
// is left out, and a list repeats its parameter.
export function send(method, path, { query = {}, body } = {}) {
  const parameters = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) {
    for (const item of [value].flat())
      if (item != null && item !== "") parameters.append(name, item);
  }
  return request(method, `api/v1/${path}?${parameters}`, sessionToken(), body);
}

export async function getJson(path, query) {
  const response = await send("GET", path, { query });
  return response.json();
}

// Asks for a change, and returns the server's warnings about it.
export async function change(method, path, options) {
  const response = await send(method, path, options);
  return JSON.parse(response.headers.get("Torsion-Warnings") ?? "[]");
}

export async function getAllNodes() {
  const nodes = [];
  let cursor = 0;
  while (cursor !== null) {
    const page = await getJson("nodes", { limit: 10000, cursor });
    nodes.push(...page.items);
    cursor = page.next;
  }
  return nodes;
}
