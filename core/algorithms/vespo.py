"""The VESPO algorithm."""

import math

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.grpo import WEIGHTED_LOSS
from groupwise.algorithms.tokens import MAX_LOG_RATIO, TokenLoss, Tokens


class VESPO(Algorithm):
    """REINFORCE weighted by a smooth kernel of the completion's ratio, which includes the sampler correction."""

    defaults = {"normalizer": "token"}
    own_keys = ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg")
    explanation = WEIGHTED_LOSS
    zero_without_advantage = True

    def loss(self, tokens: Tokens) -> TokenLoss:
        import torch

        assert tokens.correction is not None
        settings, kept = self.settings, tokens.correction > 0
        log_weight = tokens.correction.log() / (tokens.lengths if settings.correction_level == "sequence" else 1)
        log_ratio = tokens.completion_sum(torch.where(kept, tokens.log_ratio.detach() + log_weight, 0.0))
        log_ratio = log_ratio.clamp(math.log(1e-8), MAX_LOG_RATIO)
        positive = tokens.advantages >= 0
        power = torch.where(positive, settings.vespo_k_pos, settings.vespo_k_neg)
        decay = torch.where(positive, settings.vespo_lambda_pos, settings.vespo_lambda_neg)
        kernel = (power * log_ratio + decay * (1 - log_ratio.exp())).exp()
        return TokenLoss(-(kernel * kept) * tokens.advantages * tokens.logprobs, corrected=True)
