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

from groupwise.algorithms.base import Algorithm
from groupwise.algorithms.table import ALGORITHMS
from groupwise.config.frozen import FrozenModel
from groupwise.config.functions import Function, is_reference
from groupwise.config.limits import MAX_CAP, Count
from groupwise.config.marks import Mark
from groupwise.config.section import Section, suggest
from groupwise.config.task import IN_MEMORY, name_in_memory


def _algorithm_class(name: Any, given: Any) -> type[Algorithm]:
    """A loss function of the user's gets the base class, which has GRPO's advantages."""
    if isinstance(given, type) and issubclass(given, Algorithm):
        return given
    return ALGORITHMS.get(str(name), Algorithm)


class Objective(Section):
    """The algorithm and its settings."""

    # A name in `ALGORITHMS`, or the user's: `file.py:name`, `module:name`, a function or a subclass of `Algorithm`.
    type: Annotated[str, Mark.CODE] = "grpo"
    term: Callable[..., Any] | None = Field(default=None, exclude=True, repr=False)  # that function or class
    advantage: Annotated[Function | None, Mark.RUN_ONLY] = None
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
    mixture_coef: Annotated[float, Mark.RUN_ONLY] = Field(
        default=0.5, ge=0, le=1
    )  # the reference's share of the logits

    gamma: float = Field(default=1.0, ge=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    whiten: bool = True
    value_coef: PositiveFloat = 0.1
    value_clip: PositiveFloat | None = 0.2
    value_lr_ratio: PositiveFloat = 10.0

    minibatches: Annotated[Count, Mark.RUN_ONLY] = 1
    updates_per_batch: Annotated[Count, Mark.RUN_ONLY] = 1

    advantage_scale: Annotated[Literal["group", "batch", "none"], Mark.RUN_ONLY] = "group"
    leave_one_out: Annotated[bool, Mark.RUN_ONLY] = False
    normalize_rewards: Annotated[bool, Mark.RUN_ONLY] = False
    mask_truncated: Annotated[bool, Mark.RUN_ONLY] = False
    dynamic_sampling: Annotated[NonNegativeInt, Mark.RUN_ONLY] = Field(default=0, le=MAX_CAP, strict=True)

    kl_coef: NonNegativeFloat = 0.0
    reference_model: FrozenModel | None = None
    kl_ratio: bool = False
    kl_target: Annotated[PositiveFloat | None, Mark.RUN_ONLY] = None
    kl_rate: Annotated[float, Mark.RUN_ONLY] = Field(default=0.1, gt=0, le=1)
    reference_reset_every: Annotated[PositiveInt | None, Mark.RUN_ONLY] = None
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
        values = {**_algorithm_class(values.get("type"), values.get("term")).defaults, **values}
        return {"updates_per_batch": values["minibatches"], **values} if "minibatches" in values else values

    @field_validator("type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in ALGORITHMS and not is_reference(name):
            raise ValueError(
                f"{name!r:.60} is no objective, nor a file.py:name of your own; {suggest(name, list(ALGORITHMS))}"
            )
        return name

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        if self.updates_per_batch < self.minibatches:
            raise ValueError(
                f"{self.updates_per_batch} updates would leave some of the {self.minibatches} mini-batches "
                "untrained; raise updates_per_batch or leave it out"
            )
        if self.term is None and self.type.startswith(IN_MEMORY):  # a saved config, checked when it had its class
            return self
        algorithm = self.algorithm
        others = (key for other in ALGORITHMS.values() for key in other.own_keys if key not in algorithm.own_keys)
        if key := self._first_changed(*others, *algorithm.unused_keys):
            raise ValueError(f"{key} has no meaning for type {self.type}; remove it")
        if self.advantage and (key := self._first_changed("advantage_scale", "leave_one_out")):
            raise ValueError(f"{key} has no meaning with an advantage estimator of your own; remove it")
        if (unread := self.args.keys() - algorithm.args) and not (self.is_loss_function or self.advantage):
            if algorithm.args:
                raise ValueError(f"args.{min(unread)} is unknown; {suggest(min(unread), list(algorithm.args))}")
            raise ValueError("args are for a loss or an advantage estimator of your own, and there is none")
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
        fields, defaults = type(self).model_fields, self.algorithm.defaults
        return next((key for key in keys if getattr(self, key) != defaults.get(key, fields[key].default)), None)

    @property
    def algorithm(self) -> Algorithm:
        return _algorithm_class(self.type, self.term)(self)

    @property
    def is_builtin(self) -> bool:
        return self.type in ALGORITHMS

    @property
    def is_loss_function(self) -> bool:
        """Whether `type` names a function of the user's, and no algorithm."""
        return _algorithm_class(self.type, self.term) is Algorithm

    @property
    def needs_advantages(self) -> bool:
        """Whether a completion with no advantage is known to add nothing to the loss."""
        return self.is_builtin and self.algorithm.zero_without_advantage and self.loss_parts == ["policy_loss"]

    @property
    def loss_parts(self) -> list[str]:
        """The metrics that add up to `loss`."""
        in_use = {
            "kl_loss": self.kl_coef and self.algorithm.kl_in_loss,
            "value_loss": self.algorithm.has_value_head,
            "entropy_loss": self.entropy_coef,
            "aux_loss": self.aux_coef,
        }
        return ["policy_loss", *(name for name, coefficient in in_use.items() if coefficient)]
