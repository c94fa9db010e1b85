// Browsing and searching the saved completions, of training or of evaluations.

import { get, query, runPath } from "./api.js";
import { el, note, show } from "./dom.js";
import { counted } from "./format.js";
import { ENDINGS, group } from "./group.js";

const select = (options) => el("select", Object.entries(options).map(([value, text]) => el("option", { value }, text)));
const tick = (checked) => el("input", { type: "checkbox", checked });
const field = (ariaLabel, more) => el("input", { ariaLabel, placeholder: ariaLabel, ...more });

export function samplesPanel(id) {
  const filters = {
    text: field("Text", { type: "search" }),
    source: field("Source"),
    prompt_id: field("Row", { type: "number", min: 0 }),
    min_reward: field("Reward from", { type: "number", step: "any" }),
    max_reward: field("Reward to", { type: "number", step: "any" }),
    ending: Object.assign(select({ "": "Any ending", ...ENDINGS }), { ariaLabel: "Ending" }),
  };
  const kind = Object.assign(select({ false: "Training", true: "Evaluation" }), { ariaLabel: "Kind" });
  const step = el("input", { type: "number", min: 0, ariaLabel: "Step" });
  const [latest, everywhere, asTokens] = [tick(true), tick(false), tick(false)];
  const back = el("button", { onclick: () => browse(index - 1), ariaLabel: "Previous group" }, "‹");
  const forth = el("button", { onclick: () => browse(index + 1), ariaLabel: "Next group" }, "›");
  const [position, body] = [el("span"), el("div")];
  let [index, asked, failed, found] = [0, 0, false, null];
  let steps = { training: 0, evaluations: [] };

  const isEvaluation = () => kind.value === "true";
  const newest = () => (isEvaluation() ? (steps.evaluations.at(-1) ?? 0) : steps.training);
  const ask = (route, values) => get(`${runPath(id)}/${route}?${query({ evaluation: kind.value, ...values })}`);
  const wanted = () => Object.fromEntries(Object.entries(filters).map(([name, input]) => [name, input.value]));

  // An evaluation's group comes with the same prompt's in the first evaluation.
  async function atOneStep() {
    const now = await ask("group", { ...wanted(), step: Math.max(Math.trunc(step.value), 0), index });
    const [first, { source, prompt_id, temperature } = {}] = [steps.evaluations[0], now.rows[0]];
    if (!isEvaluation() || !now.rows.length || !(first < now.step)) return { now };
    const groups = await Promise.all([0, 1].map((pass) => ask("group", { step: first, source, prompt_id, index: pass })));
    return { now, then: groups.find(({ rows }) => rows.length && rows[0].temperature === temperature) };
  }

  async function atAllSteps(earlier = { items: [] }) {
    const { items, next } = await ask("search", { ...wanted(), before: earlier.next });
    return { items: [...earlier.items, ...items], next };
  }

  // What is on show always belongs to the controls above it: a failure replaces it.
  async function load(find = everywhere.checked ? atAllSteps : atOneStep) {
    const mine = ++asked;
    const answer = await find().catch((error) => ({ error: error.message }));
    if (mine !== asked) return;
    [found, failed] = [answer, "error" in answer];
    draw();
  }

  function draw() {
    const total = found.now?.total ?? 0;
    position.textContent = total ? `group ${index + 1} of ${total}` : "";
    [back.disabled, forth.disabled, step.disabled] = [!total || index === 0, index + 1 >= total, everywhere.checked];
    const options = { asTokens: asTokens.checked, follow };
    const titled = (title, { rows }) => [el("h3", title), group(rows, options)];
    show(body, [found, options], () => {
      if (failed) return note(`These completions could not be loaded. ${found.error}; trying again.`);
      if (found.items) return [matches(found, titled)];
      if (!found.now.rows.length) return note(nothing(found.now.step));
      if (!found.then) return group(found.now.rows, options);
      return [titled(`At step ${found.now.step}`, found.now), titled(`Before, at step ${found.then.step}`, found.then)];
    });
  }

  function matches({ items, next }, titled) {
    const more = el("button", { onclick: () => load(() => atAllSteps(found)) }, "Search earlier steps");
    const each = items.map((one) => titled(`Step ${one.step}${one.total > 1 ? `, the first of ${counted(one.total, "group")}` : ""}`, one));
    return [each, !items.length && note(next === null ? "No saved completion matches." : `Nothing matches from step ${next} on.`), next !== null && more];
  }

  function nothing(at) {
    if (Object.values(wanted()).some(Boolean)) return `No saved completion of step ${at} matches.`;
    if (isEvaluation()) return `No evaluation is saved for step ${at}. Evaluated: ${steps.evaluations.slice(-20).join(", ") || "none"}.`;
    return `No completions are saved for step ${at}; see logging.samples.`;
  }

  function browse(to) {
    [index, latest.checked] = [to, false];
    return load();
  }
  function jump() {
    [index, step.value] = [0, newest()];
    return load();
  }
  function follow(source, row) {
    Object.values(filters).forEach((input) => (input.value = ""));
    [filters.source.value, filters.prompt_id.value, everywhere.checked] = [source, row, true];
    browse(0);
  }

  step.oninput = () => (latest.checked = false);
  for (const input of [step, everywhere, ...Object.values(filters)]) input.onchange = () => browse(0);
  kind.onchange = jump;
  latest.onchange = () => latest.checked && ((everywhere.checked = false), jump());
  asTokens.onchange = () => found && draw();

  return {
    node: el(
      "div",
      el("div.bar", kind, el("label", "Step", step), back, position, forth, [
        el("label", latest, "Follow the run"),
        el("label", everywhere, "Search the whole run"),
        el("label", { title: "Darker is less likely. Grey is not in the loss." }, asTokens, "Colour tokens"),
      ]),
      el("div.bar.filters", Object.values(filters)),
      body,
    ),
    async refresh(known) {
      steps = known;
      const isBehind = !found || step.value !== String(newest());
      if (latest.checked && isBehind && document.activeElement !== step) await jump();
      else if (failed) await load();
    },
  };
}
