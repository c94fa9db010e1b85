"""The Dr. GRPO algorithm."""

from groupwise.algorithms.grpo import GRPO


class DrGRPO(GRPO):
    """GRPO that divides neither by a completion's length nor by its group's standard deviation."""

    defaults = {"normalizer": "constant", "advantage_scale": "none"}
