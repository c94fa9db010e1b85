"""What the workers should have computed, worked out plainly: one sequence at a time, in float32, on the driver's CPU.

It uses the model's own forward pass, and none of the learner's code.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from groupwise.records import Group, Rollout
from groupwise.services.selftest.probe import FIRST_BETA, TEMPERATURE
from groupwise.services.selftest.report import Check

Tensors = Mapping[str, Tensor]

# By dtype: a tensor's gradient error as a share of its norm, and the mean gap in log-probs. A GPU may use TF32.
_GRADIENT_TOLERANCE = {"float32": 2e-3, "bfloat16": 0.08}
_PARITY_TOLERANCE = {"float32": 2e-3, "bfloat16": 0.06}
_CLEARLY_CLOSER = 0.8


def read(checkpoint: Path, kind: str) -> dict[str, Tensor]:
    files = checkpoint.glob(f"{kind}-*.safetensors")
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


class Reference:
    """The probe model in plain float32, to compare the workers' results with."""

    def __init__(self, model: Path, dtype: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        self._dtype = dtype
        self._first = {name: weight.detach().requires_grad_() for name, weight in self._model.named_parameters()}

    def _logprobs(self, weights: Tensors, rollout: Rollout) -> list[Tensor]:
        prompt, found = rollout.request.prompt.token_ids.tolist(), []
        for completion in rollout.completions:
            ids = torch.tensor([*prompt, *completion.token_ids.tolist()])
            logits = torch.func.functional_call(self._model, dict(weights), (ids[None, :-1],)).logits[0]
            logprobs = (logits / TEMPERATURE).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            found.append(logprobs[len(prompt) - 1 :])
        return found

    def check_gradient(self, groups: Sequence[Group], checkpoint: Path) -> Check:
        """After one update, AdamW's first moment is a known share of the gradient."""
        completions = sum(len(group.rollout.completions) for group in groups)
        for group in groups:
            means = torch.stack([values.mean() for values in self._logprobs(self._first, group.rollout)])
            (-(means * torch.tensor(group.scores.advantages)).sum() / completions).backward()
        if not (moments := read(checkpoint, "exp_avg")):
            return Check("gradient", False, "the learner's gradient was not finite, so it made no update")
        errors = {}
        for name, weight in self._first.items():
            if weight.grad is not None:
                error = (moments[name] / (1 - FIRST_BETA) - weight.grad).norm() / weight.grad.norm()
                errors[name] = float(error.nan_to_num(torch.inf))
        worst, limit = max(errors, key=errors.__getitem__), _GRADIENT_TOLERANCE[self._dtype]
        if errors[worst] > limit:
            wrong = sum(error > limit for error in errors.values())
            detail = f"{wrong} of {len(errors)} tensors differ from a plain reference by over {limit:.1%}"
            return Check("gradient", False, f"{detail}; the worst is {worst}, by {errors[worst]:.1%}")
        return Check("gradient", True, f"all {len(errors)} tensors are within {errors[worst]:.2g} of a plain reference")

    def _gap(self, weights: Tensors, rollout: Rollout) -> float:
        sampled = torch.cat([torch.tensor(completion.logprobs) for completion in rollout.completions])
        return float((torch.cat(self._logprobs(weights, rollout)) - sampled).abs().mean())

    @torch.no_grad()
    def check_parity(self, rollouts: Mapping[str, Rollout], weights: Tensors) -> Check:
        """By sampler, what each sampled after it was sent these weights."""
        sent = {name: weight.to(getattr(torch, self._dtype)).float() for name, weight in weights.items()}
        gaps = {sampler: self._gap(sent, rollout) for sampler, rollout in rollouts.items()}
        sampler = max(gaps, key=gaps.__getitem__)
        gap, rollout, limit = gaps[sampler], rollouts[sampler], _PARITY_TOLERANCE[self._dtype]
        # Rounding in bfloat16 can hide one old tensor, but not that the log-probs fit better with it.
        guesses = {name: self._gap(sent | {name: old}, rollout) for name, old in self._first.items()}
        guesses["any tensor"] = before = self._gap(self._first, rollout)
        if guesses[stale := min(guesses, key=guesses.__getitem__)] < _CLEARLY_CLOSER * gap:
            evidence = f"its log-probs are {gap:.2g} from the learner's, and {guesses[stale]:.2g} with the old values"
            return Check("parity", False, f"{sampler} did not take the update of {stale}: {evidence}")
        if gap > limit:
            return Check("parity", False, f"the log-probs of {sampler} are {gap:.2g} from the learner's, over {limit}")
        return Check("parity", True, f"log-probs are within {gap:.2g} after an update that moved them by {before:.2g}")
