// The REST API. The token is kept for this origin alone: a cookie would also go to other ports.
// Only a session token is kept, which is of no use to the next program that listens on this port.

export class Refusal extends Error {
  constructor(status, { text, cause }) {
    super(cause ? `${text.trim()}: ${cause}` : text);
    this.status = status;
  }
}

export const token = {
  get: () => localStorage.getItem("token"),
  forget: () => localStorage.removeItem("token"),
};

export async function beginSession(text) {
  token.forget();
  const response = await request("POST", "session", text.replace(/[^!-~]/g, ""));
  localStorage.setItem("token", (await response.json()).token);
}

export function send(method, path, query = []) {
  return request(method, `api/v1/${path}?${new URLSearchParams(query)}`, token.get());
}

async function request(method, url, bearer) {
  const headers = { Authorization: `Bearer ${bearer}` };
  let response;
  try {
    response = await fetch(url, { method, headers });
  } catch {
    throw new Refusal(0, { text: "torsion web does not answer" });
  }
  if (response.ok) return response;
  const unexplained = { text: `HTTP status ${response.status}` };
  throw new Refusal(response.status, await response.json().catch(() => unexplained));
}

export async function get(path, query) {
  return (await send("GET", path, query)).json();
}
