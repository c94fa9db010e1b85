"""A tool call, and the parts of a model's turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool by the model: the tool's name and the arguments."""

    name: str
    arguments: dict[str, Any]
    problem: str | None = None  # why it cannot be read, worded for the model

    def or_unreadable(self) -> "ToolCall":
        """This call, or `UNREADABLE` if JSON cannot hold it: a lone surrogate, NaN, or too much nesting."""
        try:
            nested = [[[[[[[[self.name, self.arguments]]]]]]]]  # as deep as it lies in a checkpoint
            from_json(to_json(nested), allow_inf_nan=False)
        except ValueError:
            return UNREADABLE
        return self

    def entry(self, number: int) -> dict[str, Any]:
        """The call as an entry of `tool_calls`. Mistral's template asks for an id of nine characters."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": f"call{number:05d}", "type": "function", "function": function}


UNREADABLE = ToolCall("unknown", {}, "the tool call is not well formed")


@dataclass(frozen=True)
class ParsedTurn:
    """A turn in the parts that an OpenAI server returns. The text of a call with a `problem` stays in `content`."""

    content: str
    reasoning: str
    calls: tuple[ToolCall, ...]


def calling(calls: Sequence[ToolCall]) -> dict[str, Any]:
    """An assistant's message that makes these calls."""
    return {"role": "assistant", "content": "", "tool_calls": [call.entry(i) for i, call in enumerate(calls)]}
