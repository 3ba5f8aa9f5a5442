// The form that asks for a token.

import { h } from "../dom.js";
import { card, withInlineCode } from "../parts/widgets.js";

export function signInForm(signIn) {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.elements.token.value);
  };
  const field = h("input", {
    name: "token",
    type: "password",
    "aria-label": "Token",
    required: "",
  });
  return card(
    "Sign in",
    null,
    h("p", {}, withInlineCode("Run `torsion api-token` on the cluster, and paste what it prints.")),
    h("form.tools", { onsubmit }, field, h("button", {}, "Sign in")),
  );
}
