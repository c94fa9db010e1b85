"""The CISPO algorithm."""

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.grpo import WEIGHTED_LOSS, clip_metrics
from groupwise.algorithms.tokens import TokenLoss, Tokens


class CISPO(Algorithm):
    """REINFORCE weighted by a clipped ratio, so that a clipped token keeps its gradient."""

    defaults = {"normalizer": "token", "clip_low": 1.0, "clip_high": 4.0}
    own_keys = ("clip_low", "clip_high")
    explanation = WEIGHTED_LOSS
    zero_without_advantage = True

    def loss(self, tokens: Tokens) -> TokenLoss:
        ratio, acts = tokens.log_ratio.detach().exp(), tokens.advantages != 0
        low, high = 1 - self.settings.clip_low, 1 + self.settings.clip_high
        loss = -ratio.clamp(low, high) * tokens.advantages * tokens.logprobs
        return TokenLoss(loss, clip_metrics((ratio < low) & acts, (ratio > high) & acts))
