"""The table of objectives. A new one is an entry here and a function in `learner/losses/terms.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

_NEAR_ZERO = "A loss near 0 is normal: advantages cancel in its value, not in its gradient{kl}. Watch the reward."
_WEIGHTED = "This objective's loss is a weighted log-probability: its sign and size say nothing. Watch the reward."
_NEW_PAIRS = "The loss is on new pairs at every step, so it need not fall as the model learns. Watch the reward."
_CLIPS = ("clip_low", "clip_high", "dual_clip")
_NOT_FOR_PAIRS = (
    *("advantage", "advantage_scale", "leave_one_out", "mask_truncated", "normalizer"),
    *("correction", "correction_level", "correction_cap", *_CLIPS, "kl_ratio", "kl_target"),
)


@dataclass(frozen=True)
class ObjectiveSpec:
    term: str | None  # its function in `learner/losses/terms.py`; None for the user's own
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where its paper differs from GRPO
    own_keys: tuple[str, ...] = ()  # settings that most objectives do not read
    unused_keys: tuple[str, ...] = ()  # common settings that it has no use for
    advantage: Literal["group", "critic", "pairs", "mixture"] = "group"
    explanation: str = _NEAR_ZERO  # of its loss, said as a run starts


SPECS = {
    "grpo": ObjectiveSpec("token_clip"),
    "dapo": ObjectiveSpec("token_clip", {"normalizer": "token", "clip_high": 0.28}),
    "dr_grpo": ObjectiveSpec("token_clip", {"normalizer": "constant", "advantage_scale": "none"}),
    "gspo": ObjectiveSpec("gspo", {"clip_low": 3e-4, "clip_high": 4e-4}),
    "gspo_token": ObjectiveSpec("gspo_token", {"clip_low": 3e-4, "clip_high": 4e-4}),
    "cispo": ObjectiveSpec(
        "cispo",
        {"normalizer": "token", "clip_low": 1.0, "clip_high": 4.0},
        unused_keys=("dual_clip",),
        explanation=_WEIGHTED,
    ),
    "sapo": ObjectiveSpec("sapo", own_keys=("sapo_tau_pos", "sapo_tau_neg"), unused_keys=_CLIPS),
    "vespo": ObjectiveSpec(
        "vespo",
        {"normalizer": "token"},
        own_keys=("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
        unused_keys=_CLIPS,
        explanation=_WEIGHTED,
    ),
    "ppo": ObjectiveSpec(
        "token_clip",
        {"normalizer": "token", "kl_coef": 0.05},
        own_keys=("gamma", "gae_lambda", "whiten", "value_coef", "value_clip", "value_lr_ratio"),
        unused_keys=(
            "advantage",
            "advantage_scale",
            "leave_one_out",
            "normalize_rewards",
            "dynamic_sampling",
            "kl_ratio",
        ),
        advantage="critic",
        explanation="A negative loss is normal for PPO. Watch the reward, and the variance that the critic explains.",
    ),
    "online_dpo": ObjectiveSpec(
        "preference",
        {"kl_coef": 0.1, "correction": "none"},
        own_keys=("dpo_loss",),
        unused_keys=_NOT_FOR_PAIRS,
        advantage="pairs",
        explanation=_NEW_PAIRS,
    ),
    "xpo": ObjectiveSpec(
        "xpo",
        {"kl_coef": 0.1, "correction": "none", "mixture_coef": 1.0},
        own_keys=("dpo_loss", "xpo_alpha", "mixture_coef"),
        unused_keys=(*_NOT_FOR_PAIRS, "reference_reset_every"),
        advantage="mixture",
        explanation=_NEW_PAIRS,
    ),
    "nash_md": ObjectiveSpec(
        "nash_md",
        {"kl_coef": 0.1, "correction": "none"},
        own_keys=("mixture_coef",),
        unused_keys=(*_NOT_FOR_PAIRS, "reference_reset_every"),
        advantage="mixture",
        explanation=_WEIGHTED,
    ),
}
USERS_LOSS = ObjectiveSpec(None, unused_keys=_CLIPS, explanation="The loss is your own function's. Watch the reward.")
