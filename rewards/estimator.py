"""An advantage estimator of the user's own."""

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


def estimate(objective: Objective, signal: Values, lengths: Sequence[int]) -> list[float]:
    """A group's advantages. The estimator sees the usable completions, and the others get 0."""
    assert objective.advantage is not None
    usable = [index for index, value in enumerate(signal) if value is not None]
    rewards, estimator = [signal[index] for index in usable], load_estimator(objective)
    where = f"{_SETTING}: {objective.advantage.label}, for the rewards {rewards!r:.200},"
    try:
        arguments = keywords_of(estimator, objective.args)
        returned = list(estimator(list(rewards), [lengths[index] for index in usable], **arguments)) if usable else []
    except Exception:
        raise RunError(f"{where} failed:\n{user_traceback()}") from None
    values = [value for value in map(as_reward, returned) if value is not None]
    if not len(values) == len(returned) == len(usable):
        raise RunError(f"{where} returned {returned!r:.200}; it should return a finite number for each")
    found = dict(zip(usable, values, strict=True))
    return [found.get(index, 0.0) for index in range(len(signal))]
