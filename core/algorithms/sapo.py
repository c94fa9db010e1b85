"""The SAPO algorithm."""

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.grpo import NEAR_ZERO_LOSS
from groupwise.algorithms.tokens import TokenLoss, Tokens


class SAPO(Algorithm):
    """GRPO with a sigmoid gate on the ratio in place of the clip."""

    own_keys = ("sapo_tau_pos", "sapo_tau_neg")
    explanation = NEAR_ZERO_LOSS
    zero_without_advantage = True

    def loss(self, tokens: Tokens) -> TokenLoss:
        import torch

        tau = torch.where(tokens.advantages > 0, self.settings.sapo_tau_pos, self.settings.sapo_tau_neg)
        return TokenLoss(-torch.sigmoid(tau * (tokens.log_ratio.exp() - 1)) * 4 / tau * tokens.advantages)
