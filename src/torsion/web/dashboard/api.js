// The REST API. The token is kept for this origin alone: a cookie would also go to other ports.

export class Refusal extends Error {
  constructor(status, { text, cause }) {
    super(cause ? `${text.trim()}: ${cause}` : text);
    this.status = status;
  }
}

export const token = {
  get: () => localStorage.getItem("token"),
  set: (text) => localStorage.setItem("token", text.replace(/[^!-~]/g, "")),
  forget: () => localStorage.removeItem("token"),
};

export async function send(method, path, query = []) {
  const headers = { Authorization: `Bearer ${token.get()}` };
  let response;
  try {
    response = await fetch(`api/v1/${path}?${new URLSearchParams(query)}`, { method, headers });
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
