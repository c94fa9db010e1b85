"""The XPO algorithm."""

from dataclasses import replace

from groupwise.algorithms.mixture import MixturePairs
from groupwise.algorithms.tokens import TokenLoss, Tokens


class XPO(MixturePairs):
    """Online DPO with a bonus for exploring, which makes the mixture's completion less likely."""

    defaults = {**MixturePairs.defaults, "mixture_coef": 1.0}
    own_keys = ("dpo_loss", "xpo_alpha", "mixture_coef")

    def loss(self, tokens: Tokens) -> TokenLoss:
        dpo, mixed_logprobs = super().loss(tokens), tokens.sums(tokens.logprobs)[1::2]
        return replace(dpo, loss=dpo.loss + self.settings.xpo_alpha * mixed_logprobs[tokens.owners // 2])
