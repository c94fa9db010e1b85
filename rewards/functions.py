"""From a reward's name to something that can be called with a `Sample`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, create_model

from groupwise.config.episode import EPISODE_REWARD
from groupwise.config.loading import describe
from groupwise.config.section import Section, suggest
from groupwise.config.task import Reward
from groupwise.errors import InputError
from groupwise.rewards.answers import UnusableGoldError, is_correct
from groupwise.rewards.builtin import BUILTIN, NEEDS_MATH
from groupwise.rewards.conventions import TrlReward, VerlReward, is_for_verl
from groupwise.rewards.inputs import RewardResult, Sample
from groupwise.rewards.judge import JudgeArgs
from groupwise.rewards.model import RewardModelArgs
from groupwise.rewards.remote import RemoteArgs
from groupwise.rewards.sandbox.unit_tests import UnitTestArgs
from groupwise.runtime.usercode import load_function, load_object


class EpisodeArgs(Section):
    """The `args` of the `episode` reward."""

    weights: dict[str, float] = Field(default_factory=dict)  # of named scores; 1 for any other


RewardFunction = Callable[[Sample], RewardResult]
# The built-ins that do not run in the pool.
SERVICES: dict[str, type[Section]] = {
    "http": RemoteArgs,
    "judge": JudgeArgs,
    "reward_model": RewardModelArgs,
    "unit_tests": UnitTestArgs,
    EPISODE_REWARD: EpisodeArgs,
}


def arguments(reward: Reward) -> dict[str, Any]:
    """A built-in's `args`, checked against its signature."""
    schema = SERVICES.get(reward.name)
    if schema is None:
        parameters = list(inspect.signature(BUILTIN[reward.name]).parameters.values())[1:]
        if reward.args and not parameters:
            raise InputError(f"reward {reward.label}: {reward.name} takes no args")
        fields: Any = {
            parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for parameter in parameters
        }
        schema = create_model("Arguments", __base__=Section, **fields)
    try:
        return dict(schema.model_validate(reward.args or {}))
    except ValidationError as error:
        raise InputError(f"reward {reward.label}: args.{describe(error)}") from None


def reward_models(rewards: Sequence[Reward]) -> dict[str, RewardModelArgs]:
    """By their labels."""
    return {reward.label: RewardModelArgs(**arguments(reward)) for reward in rewards if reward.name == "reward_model"}


def check_reward(reward: Reward) -> None:
    """Finds what can be found without running any of the user's code."""
    origin, colon, _ = reward.name.rpartition(":")
    if reward.function is not None:
        return
    if not colon and reward.name not in (known := [*BUILTIN, *SERVICES]):
        raise InputError(
            f"rewards: '{reward.name}' is not built in; {suggest(reward.name, known)} "
            "(your own function is written file.py:name or module:name)"
        )
    if not colon:
        arguments(reward)
    elif origin.endswith(".py") and not Path(origin).is_file():
        raise InputError(f"reward {reward.label}: there is no file {origin}")


def load(reward: Reward) -> RewardFunction:
    if reward.function is None and reward.name in BUILTIN:
        if reward.name in NEEDS_MATH:
            is_correct("$\\frac{1}{2}$", "0.5")  # math-verify's slow first call must not count against a timeout
        return functools.partial(_call_builtin, functools.partial(BUILTIN[reward.name], **arguments(reward)))
    setting = f"reward {reward.label}"
    named = load_object(reward.name, reward.function, setting)
    if is_for_verl(named):
        return VerlReward(named, reward.label, reward.args or {})
    function = load_function(reward.name, reward.function, setting, reward.args)
    return VerlReward(function, reward.label, {}) if is_for_verl(function) else TrlReward(function)


def _call_builtin(function: Callable[[Sample], list[float]], sample: Sample) -> RewardResult:
    try:
        return RewardResult(list(function(sample)))
    except UnusableGoldError as error:
        return RewardResult([None] * len(sample.completions), unusable_gold=str(error))
