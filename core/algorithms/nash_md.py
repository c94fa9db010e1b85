"""The Nash-MD algorithm."""

from groupwise.algorithms.grpo import WEIGHTED_LOSS
from groupwise.algorithms.mixture import MixturePairs
from groupwise.algorithms.tokens import TokenLoss, Tokens


class NashMD(MixturePairs):
    """REINFORCE on the policy's own completion, rewarded by its chance of beating the mixture's."""

    own_keys = ("mixture_coef",)
    explanation = WEIGHTED_LOSS

    def loss(self, tokens: Tokens) -> TokenLoss:
        assert tokens.reference_logprobs is not None
        drift = (tokens.logprobs - tokens.reference_logprobs).detach()
        loss = tokens.sums((self.settings.kl_coef * drift - tokens.advantages) * tokens.logprobs)[::2]
        return TokenLoss(loss[tokens.owners // 2], self.compare_pairs(tokens)[1])
