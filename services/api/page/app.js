// Chooses the view from the address, and keeps it fresh. A view is {node, refresh()}.

import { Unauthorised } from "./api.js";
import { compareView } from "./compare.js";
import { el } from "./dom.js";
import { listView } from "./list.js";
import { runView } from "./run.js";

const REFRESH_MS = 2000;
const main = document.querySelector("main");
const connection = document.querySelector("#connection");
const scrolled = new Map(); // by address
let current = null;

function open() {
  if (current) scrolled.set(current.hash, scrollY);
  const [kind, ...ids] = location.hash.slice(2).split("/").map(decoded);
  const redraw = () => keepFresh(view);
  const view = kind === "run" ? runView(ids[0], redraw) : kind === "compare" ? compareView(ids, redraw) : listView();
  current = Object.assign(view, { hash: location.hash.slice(2) });
  document.querySelector("#place").textContent = ids.join(" · ");
  document.title = [...ids, "groupwise"].join(" · ");
  main.replaceChildren(view.node);
  scrollTo(0, scrolled.get(view.hash) ?? 0);
  keepFresh(view);
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part; // typed by hand, with a bare %
  }
}

// One refresh at a time; asking for one during another runs it straight afterwards.
async function keepFresh(view) {
  clearTimeout(view.timer);
  view.again = view.busy;
  if (view !== current || view.busy) return;
  view.busy = true;
  const error = await view.refresh().then(() => null, (failure) => failure);
  view.busy = false;
  if (view !== current) return;
  if (error instanceof Unauthorised) return askForToken();
  connection.textContent = error ? `${error.message}; trying again` : "";
  view.timer = setTimeout(() => keepFresh(view), view.again ? 0 : document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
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

history.scrollRestoration = "manual";
addEventListener("hashchange", open);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", open);
open();
