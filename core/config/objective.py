"""The `objective` section, and the published defaults that each objective's name brings."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from groupwise.config.section import Section

ObjectiveType = Literal["grpo", "dapo", "dr_grpo", "gspo", "gspo_token", "cispo", "sapo", "vespo", "ppo", "online_dpo"]

# Where a paper differs from the field defaults below, which are GRPO's.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "dapo": {"normalizer": "token", "clip_high": 0.28},
    "dr_grpo": {"normalizer": "constant", "advantage_scale": "none"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4},
    "gspo_token": {"clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"normalizer": "token", "clip_low": 1.0, "clip_high": 4.0},
    "vespo": {"normalizer": "token"},
    "ppo": {"normalizer": "token", "kl_coef": 0.05},
    "online_dpo": {"kl_coef": 0.1, "correction": "none"},
}
# Settings that one type alone reads, and those that a type has no use for.
_ONLY_FOR = {
    "ppo": ("gamma", "gae_lambda", "whiten", "value_coef", "value_clip", "value_lr_ratio"),
    "online_dpo": ("dpo_loss",),
    "sapo": ("sapo_tau_pos", "sapo_tau_neg"),
    "vespo": ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
}
_NOT_FOR = {
    "cispo": ("dual_clip",),
    **dict.fromkeys(("sapo", "vespo"), ("clip_low", "clip_high", "dual_clip")),
    "ppo": ("advantage_scale", "leave_one_out", "normalize_rewards", "dynamic_sampling", "kl_ratio"),
    "online_dpo": (
        *("advantage_scale", "leave_one_out", "mask_truncated", "normalizer"),
        *("correction", "correction_level", "correction_cap"),
        *("clip_low", "clip_high", "dual_clip", "kl_ratio", "kl_target"),
    ),
}


class Objective(Section):
    type: ObjectiveType = "grpo"
    normalizer: Literal["completion", "token", "constant"] = "completion"

    clip_low: float = Field(default=0.2, ge=0, le=1)
    clip_high: NonNegativeFloat = 0.2
    dual_clip: float | None = Field(default=None, gt=1)
    sapo_tau_pos: PositiveFloat = 1.0
    sapo_tau_neg: PositiveFloat = 1.05
    vespo_k_pos: NonNegativeFloat = 2.0
    vespo_lambda_pos: PositiveFloat = 3.0
    vespo_k_neg: NonNegativeFloat = 3.0
    vespo_lambda_neg: PositiveFloat = 2.0
    dpo_loss: Literal["sigmoid", "ipo"] = "sigmoid"

    gamma: float = Field(default=1.0, ge=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    whiten: bool = True
    value_coef: PositiveFloat = 0.1
    value_clip: PositiveFloat | None = 0.2
    value_lr_ratio: PositiveFloat = 10.0

    minibatches: PositiveInt = 1
    updates_per_batch: PositiveInt = 1

    advantage_scale: Literal["group", "batch", "none"] = "group"
    leave_one_out: bool = False
    normalize_rewards: bool = False
    mask_truncated: bool = False
    dynamic_sampling: NonNegativeInt = Field(default=0, strict=True)

    kl_coef: NonNegativeFloat = 0.0
    kl_ratio: bool = False
    kl_target: PositiveFloat | None = None
    kl_rate: float = Field(default=0.1, gt=0, le=1)
    reference_reset_every: PositiveInt | None = None
    entropy_coef: NonNegativeFloat = 0.0
    aux_coef: NonNegativeFloat = 0.0

    correction: Literal["none", "truncate", "mask"] = "truncate"
    correction_level: Literal["token", "sequence"] = "token"
    correction_cap: float = Field(default=2.0, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _fill_published_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        one_pass = {"updates_per_batch": values["minibatches"]} if "minibatches" in values else {}
        return _PUBLISHED.get(str(values.get("type")), {}) | one_pass | values

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.updates_per_batch < self.minibatches:
            raise ValueError(
                f"{self.updates_per_batch} updates would leave some of the {self.minibatches} mini-batches "
                "untrained; raise updates_per_batch or leave it out"
            )
        others = (key for kind, keys in _ONLY_FOR.items() if kind != self.type for key in keys)
        for key in (*others, *_NOT_FOR.get(self.type, ())):
            if getattr(self, key) != _PUBLISHED.get(self.type, {}).get(key, type(self).model_fields[key].default):
                raise ValueError(f"{key} has no meaning for type {self.type}; remove it")
        if self.compares_pairs and not self.kl_coef:
            raise ValueError("kl_coef is online_dpo's beta, and must be above 0")
        for key in ("kl_target", "reference_reset_every"):
            if getattr(self, key) is not None and self.kl_coef == 0:
                raise ValueError(f"{key} needs a reference model; set kl_coef above 0")
        if self.dual_clip is not None and self.dual_clip <= 1 + self.clip_high:
            raise ValueError(f"dual_clip must be above 1 + clip_high = {1 + self.clip_high:g}")
        return self

    @property
    def has_critic(self) -> bool:
        return self.type == "ppo"

    @property
    def compares_pairs(self) -> bool:
        return self.type == "online_dpo"

    @property
    def kl_in_loss(self) -> bool:
        """PPO has it in the reward, and DPO in what it compares."""
        return not (self.has_critic or self.compares_pairs)
