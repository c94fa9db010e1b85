// One group's completions side by side, the best first.

import { get, runPath } from "./api.js";
import { el, number, show } from "./dom.js";

const signed = (value) => (value > 0 ? "+" : "") + number(value);

const ENDINGS = { turns: "out of turns", tokens: "cut off", time: "out of time", error: "ended by an error" };

function message({ role, name, content }) {
  return el(`div.message.${role === "assistant" ? "said" : "observed"}`, el("small", name ?? role), el("pre", content));
}

function completion({ completion: text, messages, ending, error, extras, reward, rewards, advantage, finish_reason }) {
  const parts = Object.entries(rewards ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  const notes = Object.entries(extras ?? {}).map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  const head = el("div.beside", el("b", `reward ${number(reward)}`), advantage != null && el("span.advantage", `advantage ${signed(advantage)}`));
  return el(
    `article.card.completion.${advantage > 0 ? "up" : advantage < 0 ? "down" : "level"}`,
    [head, ...(messages?.map(message) ?? [el("pre", text)]), error && message({ role: "error", content: error })],
    el("small", [...parts, ...notes, ENDINGS[finish_reason === "length" ? "tokens" : ending]].filter(Boolean).join(" · ")),
  );
}

function group(rows) {
  if (!rows.length) return el("p.card.note", "No completions are saved for this step; see logging.samples.");
  const [{ prompt, images = [], source, prompt_id, epoch, staleness }] = rows;
  const origin = el("small", `${source}, row ${prompt_id} · epoch ${epoch} · staleness ${staleness}`);
  const ranked = rows.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
  const pictures = images.map((jpeg) => el("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: "The prompt's image" }));
  return [el("div.card.prompt", pictures, el("pre", prompt), origin), el("div.grid.completions", ranked.map(completion))];
}

export function samplesPanel(id) {
  let [size, index, asked] = [8, 0, 0];
  const step = el("input", { type: "number", min: 1, ariaLabel: "Step", onchange: () => browse(0) });
  const latest = el("input", { type: "checkbox", checked: true, onchange: () => latest.checked && jump() });
  const back = el("button", { onclick: () => browse(index - 1), ariaLabel: "Previous group" }, "‹");
  const forth = el("button", { onclick: () => browse(index + 1), ariaLabel: "Next group" }, "›");
  const [position, body] = [el("span"), el("div")];

  async function load() {
    const mine = ++asked;
    const query = `step=${Math.max(Math.trunc(step.value), 0)}&after=${index * size}&limit=${Math.min(size, 1000)}`;
    const { items, total, next } = await get(`${runPath(id)}/samples?tokens=false&${query}`);
    if (mine !== asked) return;
    position.textContent = total ? `group ${index + 1} of ${Math.ceil(total / size)}` : "";
    [back.disabled, forth.disabled] = [index === 0, next === null];
    show(body, items, group);
  }
  function browse(wanted) {
    [index, latest.checked] = [wanted, false];
    return load();
  }
  function jump() {
    [index, step.value] = [0, step.max];
    return load();
  }

  return {
    node: el("div", el("div.bar", el("label", "Step", step), back, position, forth, el("label", latest, "Follow the run")), body),
    async follow(newest, groupSize) {
      [step.max, size] = [newest, groupSize];
      if (latest.checked) await jump();
    },
  };
}
