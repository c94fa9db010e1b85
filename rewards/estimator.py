"""A group's advantages, from the algorithm or the user's estimator. What the user's code returns is checked."""

from collections.abc import Callable, Sequence
from typing import Any

from groupwise.algorithms.advantages import Values
from groupwise.config.objective import Objective
from groupwise.errors import RunError
from groupwise.records import as_reward
from groupwise.runtime.usercode import keywords_of, load_function, user_traceback

_SETTING = "objective.advantage"


def load_estimator(objective: Objective) -> Callable[..., Any]:
    assert objective.advantage is not None
    return load_function(objective.advantage.name, objective.advantage.function, _SETTING)


def advantages_of(objective: Objective, signal: Values, lengths: Sequence[int]) -> list[float]:
    if objective.advantage:
        return _estimated(objective, signal, lengths)
    algorithm = objective.algorithm
    if objective.is_builtin:
        return algorithm.advantages(signal)
    return _checked(f"objective.type: {type(algorithm).__name__}.advantages", algorithm.advantages, signal)


def _estimated(objective: Objective, signal: Values, lengths: Sequence[int]) -> list[float]:
    """The estimator sees the usable completions, and the others get 0."""
    assert objective.advantage is not None
    usable = [index for index, value in enumerate(signal) if value is not None]
    estimator = load_estimator(objective)

    def estimate(rewards: Values) -> Any:
        arguments = keywords_of(estimator, objective.args)
        return estimator(rewards, [lengths[index] for index in usable], **arguments) if usable else []

    values = _checked(f"{_SETTING}: {objective.advantage.label}", estimate, [signal[index] for index in usable])
    found = dict(zip(usable, values, strict=True))
    return [found.get(index, 0.0) for index in range(len(signal))]


def _checked(name: str, function: Callable[[Values], Any], rewards: Values) -> list[float]:
    where = f"{name}, for the rewards {rewards!r:.200},"
    try:
        returned = list(function(list(rewards)))
    except Exception:
        raise RunError(f"{where} failed:\n{user_traceback()}") from None
    values = [value for value in map(as_reward, returned) if value is not None]
    if not len(values) == len(returned) == len(rewards):
        raise RunError(f"{where} returned {returned!r:.200}; it should return a finite number for each")
    return values
