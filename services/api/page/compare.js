import { get, runPath } from "./api.js";
import { COLOURS, chartGrid, line } from "./charts.js";
import { badge, el, number, runLink, show, table } from "./dom.js";

const CHARTS = [
  ["Reward", "metrics", "reward"],
  ["Held-out reward", "evals", "reward"],
  ["KL to the reference", "metrics", "kl"],
  ["Entropy", "metrics", "entropy"],
  ["Completion length, in tokens", "metrics", "completions/mean_length"],
  ["Groups with equal rewards", "metrics", "frac_reward_zero_std"],
  ["Gradient norm", "metrics", "grad_norm"],
  ["Seconds a step", "metrics", "step_time"],
];

function flatten(tree, prefix = "") {
  if (tree === null || typeof tree !== "object") return [[prefix, String(tree)]];
  return Object.entries(tree).flatMap(([key, value]) => flatten(value, prefix ? `${prefix}.${key}` : key));
}

function differences(ids, configs) {
  const flat = configs.map((config) => new Map(flatten(config)));
  const keys = [...new Set(flat.flatMap((each) => [...each.keys()]))].filter((key) => key !== "output_dir");
  const rows = keys
    .map((key) => [el("code", key), ...flat.map((each) => each.get(key) ?? "–")])
    .filter(([, ...values]) => new Set(values).size > 1);
  return rows.length ? table(["Setting", ...ids], rows) : el("p.card.note", "The configs are the same.");
}

const summary = (run) => [
  runLink(run.id),
  badge(run.state),
  String(run.step),
  number(run.metrics.reward),
  number(run.evaluation.reward),
  el("div.beside", badge(run.verdict.health), el("span.clamped", run.verdict.summary)),
];

export function compareView(ids) {
  const [top, grid, settings] = [el("div"), chartGrid(), el("div")];
  const all = (suffix) => Promise.all(ids.map((id) => get(runPath(id) + suffix)));
  let drawnFor = null;
  return {
    node: el("div", top, grid.node, el("h2", "What differs"), settings),
    async refresh() {
      const runs = (await all("")).map((run) => ({ ...run, heartbeat: 0 }));
      show(top, runs, () => table(["Run", "State", "Step", "Reward", "Held-out", "Verdict"], runs.map(summary)));
      const version = JSON.stringify(runs.map((run) => [run.metrics, run.evaluation]));
      if (version === drawnFor) return;
      const [curves, configs] = await Promise.all([all("/curves"), all("/config")]);
      const lines = (kind, name) =>
        ids.flatMap((id, at) => line(curves[at][kind], name, id).map((each) => ({ ...each, colour: COLOURS[at] })));
      grid.draw(CHARTS.map(([title, kind, name]) => ({ title, lines: lines(kind, name) })));
      show(settings, configs, () => differences(ids, configs));
      drawnFor = version;
    },
  };
}
