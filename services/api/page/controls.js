// Checkpoint, stop and scale. The service accepts them only with its token.

import { post, runPath } from "./api.js";
import { el } from "./dom.js";

export function controls(id) {
  const outcome = el("span", { role: "status" });
  const workers = el("input", { type: "number", min: 1, max: 4096, required: true });

  async function send(action, accepted, body) {
    outcome.textContent = "Asking…";
    try {
      const { acknowledged } = await post(`${runPath(id)}/${action}`, body);
      outcome.textContent = acknowledged ? accepted : "The trainer has been asked, and has not answered yet.";
    } catch (error) {
      outcome.textContent = `Not confirmed: ${error.message}`;
    }
  }
  const checkpoint = () => send("checkpoint", "A checkpoint follows this step.");
  const stop = () => confirm(`Save a checkpoint and stop ${id}?`) && send("stop", "The run is stopping.");
  function scale(event) {
    event.preventDefault();
    send("scale", `Going to ${workers.value} rollout workers.`, { rollout_workers: workers.valueAsNumber });
  }

  return el(
    "div.bar.controls",
    { hidden: true },
    [el("button", { onclick: checkpoint }, "Checkpoint"), el("button", { onclick: stop }, "Stop")],
    el("form.beside", { onsubmit: scale }, el("label", "Rollout workers", workers), el("button", "Scale")),
    outcome,
  );
}
