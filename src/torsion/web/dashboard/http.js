// Making one request to `torsion web`.

import { noteServerDate } from "./format.js";

const TIMEOUT_MS = 60_000;
const UNREACHABLE_CODE = 111;

// A request that failed. The status is 0 if there was no response at all.
class RequestError extends Error {
  constructor(status, { code, text, cause }) {
    super(cause ? `${text.trim()}: ${cause}` : text);
    this.status = status;
    // An error without a code is from the network or a proxy, and not from Torsion.
    this.isOutage = code === UNREACHABLE_CODE || (code === undefined && (!status || status >= 502));
  }
}

// Returns the response, or throws RequestError. The URL is relative, so that a proxy may put the
// dashboard under any path.
export async function request(method, url, token, body) {
  const options = {
    method,
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  };
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new RequestError(0, { text: "torsion web does not answer" });
  }
  noteServerDate(response.headers.get("Date"));
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ text: `HTTP status ${response.status}` }));
  throw new RequestError(response.status, problem);
}
