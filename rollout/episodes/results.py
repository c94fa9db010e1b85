"""The results of episodes and of tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from groupwise.errors import whole_characters
from groupwise.records import as_reward
from groupwise.runtime.outages import Outage

_MAX_SCORES = 64


@dataclass(frozen=True)
class EpisodeResult:
    """What an episode returned: a reward, named scores, nothing, or an error."""

    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    outage: Outage | None = None  # behind the error

    @classmethod
    def of(cls, returned: Any) -> "EpisodeResult":
        if returned is None:
            return cls()
        if not isinstance(returned, Mapping):
            if (reward := as_reward(returned)) is None:
                return cls(error=f"returned {returned!r:.80}, which is neither a finite number, named scores nor None")
            return cls(reward)
        scores = {}
        for name, value in returned.items():
            if not isinstance(name, str) or "/" in name or len(returned) > _MAX_SCORES:
                return cls(error=f"returned {returned!r:.80}; give at most {_MAX_SCORES} scores, named without a /")
            if value is not None:
                if (score := as_reward(value)) is None:
                    return cls(error=f"returned the score {name!r:.40} as {value!r:.40}, which is no finite number")
                scores[whole_characters(name[:100])] = score
        return cls(sum(scores.values()) if scores else None, scores)


@dataclass(frozen=True)
class ToolResult:
    """A tool call's result, as the model will read it."""

    text: str
    failed: bool = False
    outage: Outage | None = None  # behind the failure

    @classmethod
    def failure(cls, problem: str, outage: Outage | None = None) -> "ToolResult":
        return cls(f"Error: {problem}", failed=True, outage=outage)


def as_text(returned: Any) -> str:
    return str(returned) if isinstance(returned, str) else to_json(returned, fallback=str, bytes_mode="base64").decode()
