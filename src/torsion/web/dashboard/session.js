// The token with which a tab is signed in.
//
// Each tab keeps its own in sessionStorage, so that signing in elsewhere does not change its user.
// A new tab starts with the latest one, from localStorage. Both belong to this origin alone, whereas
// a cookie would also be sent to other ports. Only a session token is kept, because that is of no
// use to the next program that listens on this port.

import { request } from "./http.js";

// Several dashboards may share an origin, behind one proxy.
const KEY = `session at ${location.pathname}`;
const signOuts = new BroadcastChannel(KEY);

// Release 0.1.0 kept the API token itself in the browser, where it is not safe.
localStorage.removeItem("token");

export function sessionToken() {
  if (!sessionStorage.getItem(KEY) && localStorage.getItem(KEY)) {
    sessionStorage.setItem(KEY, localStorage.getItem(KEY));
  }
  return sessionStorage.getItem(KEY);
}

// Exchanges a token that the user has given for a session token, if the server accepts it.
export async function beginSession(givenToken) {
  // Pasted text may have spaces, or characters that a header cannot carry.
  const cleanToken = givenToken.replace(/[^!-~]/g, "");
  const { token } = await (await request("POST", "session", cleanToken)).json();
  await request("GET", "api/v1/me", token);
  sessionStorage.setItem(KEY, token);
  localStorage.setItem(KEY, token);
}

// Forgets this tab's token or, with `everywhere`, the tokens of all tabs.
export function endSession({ everywhere }) {
  if (everywhere || localStorage.getItem(KEY) === sessionStorage.getItem(KEY)) {
    localStorage.removeItem(KEY);
  }
  sessionStorage.removeItem(KEY);
  if (everywhere) signOuts.postMessage("signed out");
}

export function onSignOutElsewhere(listener) {
  signOuts.onmessage = listener;
}
