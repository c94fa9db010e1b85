"""From a reward's name to something that can be called with a `Sample`."""

import asyncio
import copy
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError, create_model

from groupwise.config.loading import describe
from groupwise.config.section import Section, suggest
from groupwise.config.task import Reward
from groupwise.errors import InputError
from groupwise.rewards.answers import UnusableGoldError, is_correct
from groupwise.rewards.builtin import BUILTIN, NEEDS_MATH
from groupwise.rewards.http import HttpArgs
from groupwise.rewards.inputs import Sample, Verdict
from groupwise.rewards.model import RewardModelArgs

RewardFunction = Callable[[Sample], Verdict]
SERVICES: dict[str, type[Section]] = {"http": HttpArgs, "reward_model": RewardModelArgs}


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
    origin, _, name = reward.name.rpartition(":")
    try:
        function = reward.function or _attribute(_import(origin), name, reward)
        if reward.args is not None:
            function = function(**reward.args)
    except InputError:
        raise
    except (Exception, SystemExit):
        raise InputError(f"reward {reward.label}: loading {reward.name} failed:\n{user_traceback()}") from None
    if not callable(function):
        raise InputError(f"reward {reward.label}: {reward.name} gives {function!r:.60}, which cannot be called")
    return _UserFunction(function)


def user_traceback() -> str:
    """The exception being handled, without groupwise's and the import system's own frames."""
    error = traceback.TracebackException.from_exception(sys.exception() or Exception())
    ours = (str(Path(__file__).parent), "<frozen", str(Path(asyncio.__file__).parent))
    error.stack[:] = [frame for frame in error.stack if not frame.filename.startswith(ours)]
    return "".join(error.format()).strip()[-4000:]


def _call_builtin(function: Callable[[Sample], list[float]], sample: Sample) -> Verdict:
    try:
        return Verdict(list(function(sample)))
    except UnusableGoldError as error:
        return Verdict([None] * len(sample.completions), unusable_gold=str(error))


@functools.cache
def _import(origin: str) -> ModuleType:
    if not origin.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(origin)
    path = Path(origin).resolve()
    sys.path.insert(0, str(path.parent))  # for its imports of files beside it
    taken = path.stem in sys.modules or "." in path.stem
    name = f"reward_{hashlib.sha1(bytes(path)).hexdigest()[:8]}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(module: ModuleType, name: str, reward: Reward) -> Any:
    if hasattr(module, name):
        return getattr(module, name)
    defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    hint = f"; {suggest(name, defined)}" if defined else ""
    raise InputError(f"reward {reward.label}: {reward.name.rpartition(':')[0]} has no '{name}'{hint}")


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

    def __call__(self, sample: Sample) -> Verdict:
        prompt, count = sample.prompt, len(sample.completions)
        logged: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        chat = not isinstance(prompt.content, str)
        keywords: dict[str, Any] = {name: [value] * count for name, value in prompt.columns.items()} | {
            "prompts": [copy.deepcopy(prompt.content) for _ in range(count)],
            "completions": [[{"role": "assistant", "content": text}] if chat else text for text in sample.texts],
            "completion_ids": [completion.token_ids.tolist() for completion in sample.completions],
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
        return replace(Verdict.of(returned, count), logged=logged, extras=extras)


def _plain(value: Any) -> Any:
    """Only what JSON can hold leaves the reward's process: others may be unable to import the user's classes."""
    return value if value is None or type(value) in (str, int, float, bool) else str(value)
