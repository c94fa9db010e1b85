import { get, runPath } from "./api.js";
import { chartGrid, line, linesLike } from "./charts.js";
import { badge, duration, el, isLive, number, show, table, words } from "./dom.js";
import { samplesPanel } from "./samples.js";

const HEADLINES = { healthy: "Healthy", warning: "Needs a look", error: "Something is wrong", unknown: "No verdict yet" };
const EVENTS_SHOWN = 100;

function charts({ metrics, evals }) {
  const named = (labels) => Object.entries(labels).flatMap(([name, label]) => line(metrics, name, label));
  const total = (columns, parts, name) => (parts.length === 1 ? parts : [...line(columns, name), ...parts]);
  return [
    { title: "Reward", lines: total(metrics, linesLike(metrics, /^rewards\/(.+)\/mean$/), "reward") },
    { title: "Evaluation", lines: linesLike(evals, /^(?:(greedy)\/)?rewards\/(.+)\/mean$/) },
    { title: "Reward by source", lines: linesLike(metrics, /^sources\/(.+)\/reward$/) },
    { title: "Evaluation by source", lines: linesLike(evals, /^(?:(greedy)\/)?sources\/(.+)\/reward$/) },
    {
      title: "Share with little to teach",
      lines: named({
        frac_reward_zero_std: "equal rewards",
        "completions/frac_identical_groups": "identical",
        "completions/clipped_ratio": "cut off",
      }),
    },
    { title: "KL to the reference", lines: line(metrics, "kl") },
    { title: "Entropy", lines: line(metrics, "entropy") },
    { title: "Completion length, in tokens", lines: linesLike(metrics, /^completions\/(mean|max)_length$/) },
    { title: metrics["logps/chosen"] ? "Loss" : "Loss (near 0 is normal)", lines: total(metrics, linesLike(metrics, /^(\w+)_loss$/), "loss") },
    { title: "In an episode", lines: named({ "episodes/mean_turns": "turns", "tools/call_frequency": "tool calls" }) },
    {
      title: "How episodes end",
      lines: [...linesLike(metrics, /^episodes\/frac_ended\/(\w+)$/), ...line(metrics, "tools/failure_frequency", "calls that fail")],
    },
    { title: "Critic", lines: linesLike(metrics, /^value\/(explained_variance|mean|return_mean)$/) },
    { title: "Implied rewards", lines: linesLike(metrics, /^rewards\/(chosen|rejected|margins)$/) },
    { title: "Gradient norm", lines: line(metrics, "grad_norm", "before clipping") },
    { title: "Where a step's seconds go", lines: linesLike(metrics, /^time\/(wait|train|broadcast)$/) },
    { title: "A group's seconds", lines: linesLike(metrics, /^time\/(sampling|scoring)$/) },
    { title: "Sampler against learner", lines: named({ "sampling/sampling_logp_difference/mean": "log-prob gap" }) },
    { title: "Staleness", lines: linesLike(metrics, /^staleness\/(mean|max)$/) },
  ];
}

function finding({ code, severity, subject, step, until, evidence, advice }) {
  const when = until == null ? `from step ${step}` : `steps ${step} to ${until}, now over`;
  const summary = el("summary", badge(severity), el("b", words(code)), subject && el("code", subject), el("small", when));
  return el("details.finding", { open: severity !== "info" }, summary, el("p", evidence), el("p.advice", advice));
}

function verdict({ verdict: { health, summary }, findings, error, waiting, state }) {
  const failed = state === "failed" || state === "unreadable";
  const head = el("div", el("h1", failed ? `The run ${state === "failed" ? "failed" : "is unreadable"}` : HEADLINES[health]));
  head.append(...[error && el("pre", error), waiting && el("pre", `Waiting for ${waiting}`), el("p", summary)].filter(Boolean));
  return el(`section.card.verdict.${failed ? "error" : health}`, head, findings.map(finding));
}

function figures(run) {
  const progress = el("progress", { max: 1, value: run.progress ?? 0 });
  const entries = [
    ["State", badge(run.state)],
    ["Step", [`${run.step} / ${run.steps ?? "?"}`, progress]],
    isLive(run) && ["Time left", duration(run.seconds_left)],
    ["Reward", number(run.metrics.reward)],
    ["Held-out reward", number(run.evaluation.reward)],
    ["Tokens a second", number(run.metrics.tokens_per_second)],
    isLive(run) && ["Groups queued", String(run.queue_depth)],
    ["Last checkpoint", String(run.checkpoints.at(-1) ?? "–")],
    ["Restarts", String(run.restarts)],
  ];
  return entries.filter(Boolean).map(([name, value]) => el("div", el("dt", name), el("dd", value)));
}

const eventRow = (event) => [
  el("span.unbroken", new Date(event.time * 1000).toLocaleString()),
  String(event.step),
  el("span.unbroken", words(String(event.kind))),
  el("pre", event.message ?? event.worker ?? event.role ?? ""),
];

export function runView(id) {
  const [top, workers, log, settings] = [el("div"), el("div"), el("div"), el("pre.card.note")];
  const [numbers, grid, samples] = [el("dl.card.figures"), chartGrid(), samplesPanel(id)];
  const section = (title, node, open) => el("details.section", { open }, el("summary", el("h2", title)), node);
  const path = runPath(id);
  let [events, drawnFor] = [[], null];

  async function refreshEvents() {
    for (let more = true; more; ) {
      const after = events.at(-1)?.position ?? 0;
      const { items, next } = await get(`${path}/events?after=${after}`);
      events = [...(items[0]?.position <= after ? [] : events), ...items].slice(-EVENTS_SHOWN);
      more = next !== null;
    }
    show(log, events, () => table(["Time", "Step", "Event", ""], events.map(eventRow).reverse()));
  }

  return {
    node: el(
      "div",
      [top, numbers, grid.node, section("Completions", samples.node, true), workers],
      [section("Events", log, false), section("Config", settings, false)],
    ),
    async refresh() {
      const run = await get(path);
      show(top, { verdict: run.verdict, findings: run.findings, error: run.error, waiting: run.waiting_for, state: run.state }, verdict);
      show(numbers, { ...run, heartbeat: 0 }, figures);
      show(workers, run.workers, (all) => {
        const rows = all.map((each) => [each.name, badge(each.state), each.node ?? "", String(each.pid ?? "")]);
        return rows.length > 0 && section("Workers", table(["Worker", "State", "Node", "Process"], rows), true);
      });
      const version = JSON.stringify([run.state, run.metrics, run.evaluation]);
      if (version !== drawnFor && run.state !== "unreadable") {
        const [curves, config] = await Promise.all([get(`${path}/curves`), get(`${path}/config`)]);
        const errors = run.findings.filter((each) => each.severity === "error").map((each) => each.step);
        grid.draw(charts(curves), errors.length ? Math.min(...errors) : null);
        show(settings, config, () => JSON.stringify(config, null, 2));
        await samples.follow(run.metrics.step ?? 0, config.sampling?.group_size ?? 8);
        drawnFor = version;
      }
      await refreshEvents();
    },
  };
}
