"""A tool's result, as the model will read it."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from groupwise.runtime.outages import Outage


@dataclass(frozen=True)
class Result:
    text: str
    failed: bool = False
    outage: Outage | None = None  # behind the failure

    @classmethod
    def failure(cls, problem: str, outage: Outage | None = None) -> "Result":
        return cls(f"Error: {problem}", failed=True, outage=outage)


def as_text(returned: Any) -> str:
    return str(returned) if isinstance(returned, str) else to_json(returned, fallback=str, bytes_mode="base64").decode()
