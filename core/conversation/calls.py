"""Reading tool calls in the format that the model's own chat template writes them.

The format is learned by having the template write calls whose every part is known, and is then tried on others.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from groupwise.errors import InputError

_NAME, _OTHER_NAME = "probe_tool", "other_tool"
_ARGUMENTS = {"key_one": "value_one", "key_two": "value_two"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    problem: str | None = None  # why it cannot be read, worded for the model

    def or_unreadable(self) -> "ToolCall":
        """Half of a surrogate pair, or nesting without end, parses but cannot be saved with the samples."""
        try:
            from_json(to_json([[[[[[[[self.name, self.arguments]]]]]]]]))  # as deep as it lies in a checkpoint
        except ValueError:
            return UNREADABLE
        return self

    def entry(self, number: int) -> dict[str, Any]:
        """As a message holds it. Mistral's template asks for an id of nine characters."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": f"call{number:05d}", "type": "function", "function": function}


UNREADABLE = ToolCall("unknown", {}, "the tool call is not well formed")
Writer = Callable[[Sequence[ToolCall]], str]  # the text of an assistant's turn that makes these calls


def common_start(first: str, second: str) -> str:
    return "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _common_end(first: str, second: str) -> str:
    return common_start(first[::-1], second[::-1])[::-1]


def _loosely(text: str) -> str:
    """A pattern for the text, however it is spaced."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


class CallFormat:
    """A call is an opening, the name, and the arguments as a JSON object or as tagged keys and values."""

    def __init__(self, write: Writer) -> None:
        probe = ToolCall(_NAME, _ARGUMENTS)
        opening, _, rest = write([probe]).partition(_NAME)
        with suppress(InputError):  # a template may allow one call only, or wrap the whole list of them
            between = write([probe, ToolCall(_OTHER_NAME, _ARGUMENTS)]).partition(_OTHER_NAME)[0]
            opening = _common_end(opening, between).lstrip(">]").strip() or opening
        parts = re.split("|".join(word for pair in _ARGUMENTS.items() for word in pair), rest)
        if not opening.strip() or len(parts) != 5:
            raise ValueError("the template does not write calls")
        before, colon, comma, _, after = parts
        self._marker = re.compile(_loosely(opening.split()[0]))  # enough to know that a call was meant
        self._tagged: re.Pattern[str] | None = None
        if colon.replace(" ", "") == '":"':
            middle, self._closing = before.rpartition("{")[0], ""
        else:
            middle, self._closing = "", after.split()[-1]
            key, end = _common_end(before, comma).strip(), common_start(comma, after).rstrip().removesuffix("<")
            # A value keeps its own white space: it may be code.
            self._tagged = re.compile(f"{_loosely(key)}(\\w+){re.escape(colon)}(.*?)(?={re.escape(end)})", re.DOTALL)
        self._head = re.compile(rf"{_loosely(opening)}\s*([\w.-]+)\s*{_loosely(middle)}\s*")

        trial = ToolCall("check", {"text": "  two\nlines", "count": 7})
        found = [(each.name, {k: str(v) for k, v in each.arguments.items()}) for each in self.read(write([trial]))]
        if [(name, sorted(arguments.items())) for name, arguments in found] != [
            ("check", [("count", "7"), ("text", "  two\nlines")])
        ]:
            raise ValueError("the template's calls do not read back as they were written")

    def read(self, text: str) -> list[ToolCall]:
        """Reasoning makes no calls, even if it never ends."""
        text, calls, position = text.rpartition("</think>")[2].partition("<think>")[0], [], 0
        while marker := self._marker.search(text, position):
            call, position = self._call_at(text, marker.start()) or (UNREADABLE, marker.end())
            calls.append(call)
        return calls

    def _call_at(self, text: str, start: int) -> tuple[ToolCall, int] | None:
        if not (head := self._head.match(text, start)):
            return None
        if self._tagged:
            end = text.find(self._closing, head.end(1))
            return (ToolCall(head[1], dict(self._tagged.findall(text, head.end(1), end))), end) if end > 0 else None
        try:
            arguments, end = json.JSONDecoder().raw_decode(text, head.end())
        except (ValueError, RecursionError):
            return None
        return (ToolCall(head[1], arguments), end) if isinstance(arguments, dict) else None


def declared_calls(tokenizer: Any, context: str, turn: str, schemas: list[dict[str, Any]]) -> list[ToolCall]:
    """For a tokenizer that says itself how its model's turns are parsed."""
    try:
        entries = tokenizer.parse_response(turn, prefix=context, tools=schemas).get("tool_calls") or []
        functions = [entry["function"] for entry in entries]
        return [ToolCall(str(each["name"]), dict(each.get("arguments") or {})) for each in functions]
    except (ValueError, KeyError, TypeError, RecursionError):
        return [UNREADABLE]
