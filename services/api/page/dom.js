// Building the page. Strings only ever become text nodes, so nothing that a model or a user wrote is markup.

export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat()) {
    if (child?.constructor === Object) Object.assign(node, child);
    else if (child != null && child !== false) node.append(child);
  }
  return node;
}

// Rebuilds a node only when its data has changed, so that a refresh keeps selections and open details.
const shown = new WeakMap();
export function show(node, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(node) === key) return;
  shown.set(node, key);
  node.replaceChildren(...[build(data)].flat().filter(Boolean));
}

export function number(value) {
  if (typeof value !== "number") return "–";
  if (Math.abs(value) >= 1000 && Math.abs(value) < 1e9) return Math.round(value).toLocaleString("en");
  const rounded = Number(value.toPrecision(3));
  return value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9) ? rounded.toExponential() : String(rounded);
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 90) return `${Math.max(Math.round(seconds), 0)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86400)} days`;
}

export const words = (name) => name.replaceAll("_", " ");
export const badge = (kind) => el(`span.badge.${kind}`, words(kind));
export const runLink = (id) => el("a", { href: `#/run/${encodeURIComponent(id)}` }, id);
export const isLive = (run) => ["starting", "waiting_for_capacity", "running"].includes(run.state);

export function table(headings, rows) {
  const head = el("thead", el("tr", headings.map((text) => el("th", text))));
  const body = el("tbody", rows.map((cells) => el("tr", cells.map((cell) => el("td", cell)))));
  return el("div.card.scrolls", el("table", head, body));
}
