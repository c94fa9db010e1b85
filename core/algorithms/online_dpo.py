"""The Online DPO algorithm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from groupwise.algorithms.advantages import Values
from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.tokens import TokenLoss, Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from groupwise.config.objective import Objective
    from groupwise.config.schema import Config


class OnlineDPO(Algorithm):
    """DPO's loss on the best and the worst completion of each group. `kl_coef` is its beta."""

    defaults = {"kl_coef": 0.1, "correction": "none"}
    own_keys: ClassVar[tuple[str, ...]] = ("dpo_loss",)
    unused_keys: ClassVar[tuple[str, ...]] = (
        *("advantage", "advantage_scale", "leave_one_out", "mask_truncated", "normalizer"),
        *("correction", "correction_level", "correction_cap", "kl_ratio", "kl_target"),
    )
    explanation = "The loss is on new pairs at every step, so it need not fall as the model learns. Watch the reward."
    kl_in_loss = False
    unit_size = 2

    def __init__(self, settings: Objective) -> None:
        super().__init__(settings)
        if not settings.kl_coef:
            raise ValueError(f"kl_coef is {settings.type}'s beta, and must be above 0")

    def check(self, config: Config) -> None:
        if config.teacher.is_set:
            raise ValueError(f"teacher: objective.type {self.settings.type} has no advantage to add the teacher's to")

    def advantages(self, rewards: Values) -> list[float]:
        """1 for the first of the best completions, and -1 for the first of the worst."""
        centred = super().advantages(rewards)
        best, worst = centred.index(max(centred)), centred.index(min(centred))
        return [float((index == best) - (index == worst)) for index in range(len(centred))]

    def select(self, usable: list[int], advantages: Sequence[float]) -> list[list[int]]:
        pair = [index for index in usable if advantages[index]]
        return [pair] if len(pair) == 2 else []

    def compare_pairs(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        """[S/2] how much more the better of each pair has gained on the reference than the worse; 0 for a tie."""
        assert tokens.reference_logprobs is not None
        beta = self.settings.kl_coef
        logprobs, gains = tokens.sums(tokens.logprobs), tokens.sums(tokens.logprobs - tokens.reference_logprobs)
        margin = (gains * tokens.completion_advantages.sign()).view(-1, 2).sum(1)
        metrics = {"rewards/margins": beta * margin, "rewards/accuracies": margin > 0}
        # Indexing by a mask would make the host wait for the GPU.
        ranking = tokens.completion_advantages.view(-1, 2).argsort(descending=True, stable=True)
        for side, members in (("chosen", ranking[:, :1]), ("rejected", ranking[:, 1:])):
            logprob, gain = (sums.view(-1, 2).gather(1, members)[:, 0] for sums in (logprobs, gains))
            metrics |= {f"logps/{side}": logprob, f"rewards/{side}": beta * gain}
        return margin, metrics

    def loss(self, tokens: Tokens) -> TokenLoss:
        """Completions come in pairs, with opposite advantages. Every token of a pair has the pair's loss."""
        from torch.nn.functional import logsigmoid

        beta = self.settings.kl_coef
        margin, metrics = self.compare_pairs(tokens)
        loss = (margin - 1 / (2 * beta)) ** 2 if self.settings.dpo_loss == "ipo" else -logsigmoid(beta * margin)
        return TokenLoss(loss[tokens.owners // 2], metrics)
