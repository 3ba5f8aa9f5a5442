// Requests to the REST API, and the token that they carry.
//
// The token is kept in localStorage, which belongs to this origin alone. A cookie would also be
// sent to other ports. Only a session token is kept, because a session token is of no use to the
// next program that listens on this port.

// A request that failed. The status is 0 if there was no response at all.
export class ApiError extends Error {
  constructor(status, { text, cause }) {
    super(cause ? `${text.trim()}: ${cause}` : text);
    this.status = status;
  }
}

export function storedToken() {
  return localStorage.getItem("token");
}

export function forgetToken() {
  localStorage.removeItem("token");
}

// Exchanges a token that the user has given for a session token, and stores the session token.
export async function beginSession(givenToken) {
  forgetToken();
  // Pasted text may have spaces, or characters that a header cannot carry.
  const cleanToken = givenToken.replace(/[^!-~]/g, "");
  const response = await request("POST", "session", cleanToken);
  const session = await response.json();
  localStorage.setItem("token", session.token);
}

// Makes a request to a path under /api/v1, and returns the response. Throws ApiError on failure.
export function send(method, path, query = []) {
  return request(method, `api/v1/${path}?${new URLSearchParams(query)}`, storedToken());
}

export async function getJson(path, query) {
  const response = await send("GET", path, query);
  return response.json();
}

async function request(method, url, token) {
  const headers = { Authorization: `Bearer ${token}` };
  let response;
  try {
    response = await fetch(url, { method, headers });
  } catch {
    throw new ApiError(0, { text: "torsion web does not answer" });
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ text: `HTTP status ${response.status}` }));
  throw new ApiError(response.status, problem);
}
