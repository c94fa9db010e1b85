"""The DAPO algorithm."""

from groupwise.algorithms.grpo import GRPO


class DAPO(GRPO):
    """GRPO with a higher upper clip, averaged over all the tokens of an update."""

    defaults = {"normalizer": "token", "clip_high": 0.28}
