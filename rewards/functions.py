"""From a reward's name to something that can be called with a `Sample`."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from groupwise.config.episode import EPISODE_REWARD
from groupwise.config.loading import describe
from groupwise.config.schema import Config
from groupwise.config.section import Section, suggest
from groupwise.config.task import Reward
from groupwise.errors import InputError
from groupwise.records import Completion, Messages
from groupwise.rewards.answers import UnusableGoldError, is_correct
from groupwise.rewards.builtin import BUILTIN, NEEDS_MATH
from groupwise.rewards.http import HttpArgs
from groupwise.rewards.inputs import RewardResult, Sample
from groupwise.rewards.model import RewardModelArgs
from groupwise.rewards.sandbox.unit_tests import UnitTestArgs
from groupwise.usercode import load_function

RewardFunction = Callable[[Sample], RewardResult]
# The built-ins that do not run in the pool.
SERVICES: dict[str, type[Section]] = {
    "http": HttpArgs,
    "reward_model": RewardModelArgs,
    "unit_tests": UnitTestArgs,
    EPISODE_REWARD: Section,
}


def arguments(reward: Reward) -> dict[str, Any]:
    """A built-in's `args`, checked against its signature."""
    schema = SERVICES.get(reward.name)
    if schema is None:
        parameters = list(inspect.signature(BUILTIN[reward.name]).parameters.values())[1:]
        if reward.args and not parameters:
            raise InputError(f"reward {reward.label}: {reward.name} takes no args")
        fields: Any = {
            each.name: (each.annotation, ... if each.default is each.empty else each.default) for each in parameters
        }
        schema = create_model("Arguments", __base__=Section, **fields)
    try:
        return dict(schema.model_validate(reward.args or {}))
    except ValidationError as error:
        raise InputError(f"reward {reward.label}: args.{describe(error)}") from None


def reward_models(config: Config) -> dict[str, RewardModelArgs]:
    """By their labels."""
    return {each.label: RewardModelArgs(**arguments(each)) for each in config.rewards if each.name == "reward_model"}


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
    return _UserFunction(load_function(reward.name, reward.function, f"reward {reward.label}", reward.args))


def _call_builtin(function: Callable[[Sample], list[float]], sample: Sample) -> RewardResult:
    try:
        return RewardResult(list(function(sample)))
    except UnusableGoldError as error:
        return RewardResult([None] * len(sample.completions), unusable_gold=str(error))


class _UserFunction:
    """Calls a function by TRL's convention. One without `**kwargs` gets only the arguments that it names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._wanted = None if takes_all else set(parameters)
        self._needed = [
            name
            for name, each in inspect.signature(function, follow_wrapped=False).parameters.items()
            if each.default is each.empty and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        self._runner = asyncio.Runner()  # one loop for all calls: a client that the function keeps is bound to it

    def __call__(self, sample: Sample) -> RewardResult:
        prompt, count = sample.prompt, len(sample.completions)
        logged: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        chat = not isinstance(prompt.content, str)
        keywords: dict[str, Any] = {name: [value] * count for name, value in prompt.columns.items()} | {
            "prompts": [copy.deepcopy(prompt.content) for _ in range(count)],
            "completions": [_messages(each) if chat else each.text for each in sample.completions],
            "completion_ids": [completion.sampled_ids.tolist() for completion in sample.completions],
            "trainer_state": sample.state,
            "log_metric": lambda name, value: logged.append((str(name), float(value))),
            "log_extra": lambda column, values: extras.update({str(column): [_plain(value) for value in values]}),
        }
        if missing := next((name for name in self._needed if name not in keywords), None):
            raise TypeError(f"the row has no column for the argument '{missing}'; {suggest(missing, list(keywords))}")
        returned = self._function(**{k: v for k, v in keywords.items() if self._wanted is None or k in self._wanted})
        if inspect.iscoroutine(returned):
            returned = self._runner.run(returned)
        extras = {column: values for column, values in extras.items() if len(values) == count}
        return replace(RewardResult.of(returned, count), logged=logged, extras=extras)


def _messages(completion: Completion) -> Messages:
    return (
        completion.transcript.messages if completion.transcript else [{"role": "assistant", "content": completion.text}]
    )


def _plain(value: Any) -> Any:
    """Only what JSON can hold leaves the reward's process: others may be unable to import the user's classes."""
    return value if value is None or type(value) in (str, int, float, bool) else str(value)
