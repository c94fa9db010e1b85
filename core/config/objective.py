"""The `objective` section."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from groupwise.config.frozen import FrozenModel
from groupwise.config.functions import Function, is_reference
from groupwise.config.limits import MAX_CAP, Count
from groupwise.config.marks import Mark
from groupwise.config.objective_specs import SPECS, USERS_LOSS, ObjectiveSpec
from groupwise.config.section import Section, suggest
from groupwise.config.task import name_in_memory


class Objective(Section):
    # A name in `SPECS`, or the user's loss: `file.py:name`, `module:name` or a callable.
    type: Annotated[str, Mark.CODE] = "grpo"
    term: Callable[..., Any] | None = Field(default=None, exclude=True, repr=False)  # that callable
    advantage: Function | None = None
    args: Annotated[dict[str, Any], Mark.SECRETS] = Field(default_factory=dict)  # for those two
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
    xpo_alpha: NonNegativeFloat = 1e-5
    mixture_coef: float = Field(default=0.5, ge=0, le=1)  # the reference's share of the logits

    gamma: float = Field(default=1.0, ge=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    whiten: bool = True
    value_coef: PositiveFloat = 0.1
    value_clip: PositiveFloat | None = 0.2
    value_lr_ratio: PositiveFloat = 10.0

    minibatches: Count = 1
    updates_per_batch: Count = 1

    advantage_scale: Literal["group", "batch", "none"] = "group"
    leave_one_out: bool = False
    normalize_rewards: bool = False
    mask_truncated: bool = False
    dynamic_sampling: NonNegativeInt = Field(default=0, le=MAX_CAP, strict=True)

    kl_coef: NonNegativeFloat = 0.0
    reference_model: FrozenModel | None = None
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
        if callable(term := values.get("type")):
            values = values | {"type": name_in_memory(term), "term": term}
        one_pass = {"updates_per_batch": values["minibatches"]} if "minibatches" in values else {}
        return {**SPECS.get(str(values.get("type")), USERS_LOSS).defaults, **one_pass, **values}

    @field_validator("type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in SPECS and not is_reference(name):
            raise ValueError(
                f"{name!r:.60} is no objective, nor a file.py:name of your own; {suggest(name, list(SPECS))}"
            )
        return name

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.updates_per_batch < self.minibatches:
            raise ValueError(
                f"{self.updates_per_batch} updates would leave some of the {self.minibatches} mini-batches "
                "untrained; raise updates_per_batch or leave it out"
            )
        others = (key for spec in SPECS.values() for key in spec.own_keys if key not in self.spec.own_keys)
        if key := self._first_changed(*others, *self.spec.unused_keys):
            raise ValueError(f"{key} has no meaning for type {self.type}; remove it")
        if self.advantage and (key := self._first_changed("advantage_scale", "leave_one_out")):
            raise ValueError(f"{key} has no meaning with an advantage estimator of your own; remove it")
        if self.args and self.spec.term and not self.advantage:
            raise ValueError("args are for a loss or an advantage estimator of your own, and there is none")
        if self.compares_pairs and not self.kl_coef:
            raise ValueError(f"kl_coef is {self.type}'s beta, and must be above 0")
        if self.reference_model and not self.reference_model.name:
            raise ValueError("reference_model needs a name")
        if self.reference_model and self.reference_reset_every:
            raise ValueError("reference_reset_every would replace reference_model with the policy; give only one")
        for key in ("kl_target", "reference_reset_every", "reference_model"):
            if getattr(self, key) is not None and self.kl_coef == 0:
                raise ValueError(f"{key} needs a reference model; set kl_coef above 0")
        if self.dual_clip is not None and self.dual_clip <= 1 + self.clip_high:
            raise ValueError(f"dual_clip must be above 1 + clip_high = {1 + self.clip_high:g}")
        return self

    def _first_changed(self, *keys: str) -> str | None:
        fields = type(self).model_fields
        return next(
            (key for key in keys if getattr(self, key) != self.spec.defaults.get(key, fields[key].default)), None
        )

    @property
    def spec(self) -> ObjectiveSpec:
        return SPECS.get(self.type, USERS_LOSS)

    @property
    def has_critic(self) -> bool:
        return self.spec.advantage == "critic"

    @property
    def compares_pairs(self) -> bool:
        return self.spec.advantage in ("pairs", "mixture")

    @property
    def samples_a_mixture(self) -> bool:
        """Whether every second completion comes from a mixture of the policy and the reference."""
        return self.spec.advantage == "mixture"

    @property
    def kl_in_loss(self) -> bool:
        """PPO has it in the reward, and DPO in what it compares."""
        return self.spec.advantage == "group"

    @property
    def loss_parts(self) -> list[str]:
        """The metrics that add up to `loss`."""
        in_use = {
            "kl_loss": self.kl_coef and self.kl_in_loss,
            "value_loss": self.has_critic,
            "entropy_loss": self.entropy_coef,
            "aux_loss": self.aux_coef,
        }
        return ["policy_loss", *(name for name, coefficient in in_use.items() if coefficient)]
