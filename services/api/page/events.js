// A run's events, the latest first.

import { get, runPath } from "./api.js";
import { el, show, table } from "./dom.js";
import { counted, words } from "./format.js";

const AT_FIRST = 100;

const row = (event) => [
  el("span.unbroken", new Date(event.time * 1000).toLocaleString()),
  String(event.step),
  el("span.unbroken", words(String(event.kind))),
  el("pre", event.message ?? event.worker ?? event.role ?? ""),
];

export function eventsPanel(id) {
  const filter = el("input", { type: "search", placeholder: "Filter the events", oninput: draw });
  const body = el("div");
  let [events, limit] = [[], AT_FIRST];

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const matching = events.filter((each) => `${words(String(each.kind))} ${each.message}`.toLowerCase().includes(wanted));
    const onclick = () => ((limit += 10 * AT_FIRST), draw());
    show(body, { latest: matching.slice(-limit), earlier: matching.length - limit }, ({ latest, earlier }) => [
      table(["Time", "Step", "Event", ""], latest.map(row).reverse()),
      earlier > 0 && el("div.bar", `Not shown: ${counted(earlier, "earlier event")}`, el("button", { key: "more", onclick }, "Show more")),
    ]);
  }

  return {
    node: el("div", el("div.bar", filter), body),
    async refresh() {
      for (let more = true; more; ) {
        const after = events.at(-1)?.position ?? 0;
        const { items, next } = await get(`${runPath(id)}/events?after=${after}`);
        events = (items[0]?.position <= after ? [] : events).concat(items);
        more = next !== null;
      }
      draw();
    },
  };
}
