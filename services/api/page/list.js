import { get } from "./api.js";
import { badge, duration, el, isLive, number, runLink, show, table } from "./dom.js";

const HEADINGS = ["", "Run", "State", "Progress", "Reward", "Verdict", "Time"];

export function listView() {
  const chosen = new Set();
  const onclick = () => (location.hash = `#/compare/${[...chosen].map(encodeURIComponent).join("/")}`);
  const compare = el("button", { disabled: true, onclick }, "Compare");
  const filter = el("input", { type: "search", placeholder: "Filter by name, model or state", oninput: draw });
  const body = el("div");
  let runs = [];

  function checkbox(id) {
    const onchange = (event) => {
      chosen[event.target.checked ? "add" : "delete"](id);
      compare.disabled = chosen.size < 2;
    };
    return el("input", { type: "checkbox", checked: chosen.has(id), ariaLabel: `Compare ${id}`, onchange });
  }

  const row = (run) => [
    checkbox(run.id),
    [runLink(run.id), el("small", run.model)],
    badge(run.state),
    [el("progress", { max: run.steps || 1, value: run.step }), el("small", `${run.step} / ${run.steps ?? "?"}`)],
    number(run.reward),
    el("div.beside", badge(run.verdict.health), el("span.clamped", run.error ?? run.verdict.summary)),
    el("span.unbroken", run.time),
  ];

  function time(run) {
    if (isLive(run)) return run.seconds_left == null ? "" : `${duration(run.seconds_left)} left`;
    return run.heartbeat ? `${duration(Date.now() / 1000 - run.heartbeat)} ago` : "";
  }

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const matching = runs
      .filter((run) => `${run.id} ${run.model} ${run.state} ${run.verdict.health}`.toLowerCase().includes(wanted))
      .map((run) => ({ ...run, time: time(run), heartbeat: 0 }))
      .sort((a, b) => isLive(b) - isLive(a) || (isLive(a) ? a.id.localeCompare(b.id) : 0));
    const empty = runs.length ? "No run matches." : "There are no runs yet. Start one with groupwise train.";
    show(body, matching, () => (matching.length ? table(HEADINGS, matching.map(row)) : el("p.card.note", empty)));
  }

  return {
    node: el("div", el("div.bar", el("h1", "Runs"), filter, compare), body),
    async refresh() {
      ({ runs } = await get(""));
      draw();
    },
  };
}
