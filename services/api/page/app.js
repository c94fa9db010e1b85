// Chooses the view from the address, and keeps it fresh. A view is {node, refresh()}.

import { Unauthorised } from "./api.js";
import { compareView } from "./compare.js";
import { el } from "./dom.js";
import { listView } from "./list.js";
import { runView } from "./run.js";

const REFRESH_MS = 2000;
const main = document.querySelector("main");
const connection = document.querySelector("#connection");
let current = null;

function open() {
  const [kind, ...ids] = location.hash.slice(2).split("/").map(decodeURIComponent);
  current = kind === "run" ? runView(ids[0]) : kind === "compare" ? compareView(ids) : listView();
  document.querySelector("#place").textContent = ids.join(" · ");
  document.title = [...ids, "groupwise"].join(" · ");
  main.replaceChildren(current.node);
  keepFresh(current);
}

async function keepFresh(view) {
  if (view !== current) return;
  try {
    await view.refresh();
    connection.textContent = "";
  } catch (error) {
    if (view !== current) return;
    if (error instanceof Unauthorised) return askForToken();
    connection.textContent = error instanceof TypeError ? "The service does not answer; trying again" : error.message;
  }
  setTimeout(() => keepFresh(view), document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
}

function askForToken() {
  const refused = sessionStorage.getItem("token") !== null;
  const input = el("input", { type: "password", required: true, pattern: "[ -~]+", ariaLabel: "Token" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", input.value.trim());
    open();
  };
  const text = refused ? "That token was refused." : "This service needs its GROUPWISE_API_TOKEN.";
  main.replaceChildren(el("form.card.token", { onsubmit }, el("p", text), input, el("button", "Open")));
  input.focus();
}

addEventListener("hashchange", open);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", open);
open();
