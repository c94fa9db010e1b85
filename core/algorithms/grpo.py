"""The GRPO algorithm. `docs/objectives.md` gives the formulas of every algorithm."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.tokens import TokenLoss, Tokens

if TYPE_CHECKING:
    from torch import Tensor

NEAR_ZERO_LOSS = "A loss near 0 is normal: advantages cancel in its value, not in its gradient{kl}. Watch the reward."
WEIGHTED_LOSS = "This objective's loss is a weighted log-probability: its sign and size say nothing. Watch the reward."


def clip_metrics(below: Tensor, above: Tensor) -> dict[str, Tensor]:
    return {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}


class GRPO(Algorithm):
    """PPO's clipped loss, with each completion's advantage taken against its group."""

    own_keys: ClassVar[tuple[str, ...]] = ("clip_low", "clip_high", "dual_clip")
    explanation = NEAR_ZERO_LOSS
    zero_without_advantage = True

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.log_ratio.exp()

    def loss(self, tokens: Tokens) -> TokenLoss:
        ratio, advantages, settings = self.ratio(tokens), tokens.advantages, self.settings
        low, high, ceiling = 1 - settings.clip_low, 1 + settings.clip_high, settings.dual_clip or math.inf
        # min(r·A, clip(r)·A), written by the sign of A.
        bounded = ratio.clamp(max=high).where(advantages >= 0, ratio.clamp(low, ceiling))
        above = ((ratio > high) & (advantages > 0)) | ((ratio > ceiling) & (advantages < 0))
        return TokenLoss(-bounded * advantages, clip_metrics((ratio < low) & (advantages < 0), above))
