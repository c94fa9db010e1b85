"""The ways in which models write one call. Each reads a call at a cursor, or raises `ValueError`."""

import json
import re
from collections.abc import Callable
from typing import Any

from groupwise.chat.calls import ToolCall
from groupwise.chat.values import Cursor, Unquoted

Syntax = Callable[[Cursor], ToolCall]

NAME = r"[\w.-]+"
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_PREFIX = r"(?:\w+:|\uff5cDSML\uff5c ?)?"  # before a tag's name, as in <atem:invoke>


def as_arguments(value: Any) -> dict[str, Any]:
    """Models also write them as OpenAI's API does, as JSON inside a string."""
    if isinstance(value, str):
        value = json.loads(value or "{}")
    if not isinstance(value, dict | None):
        raise ValueError("the arguments are no object")
    return value or {}


def json_object(cursor: Cursor) -> ToolCall:
    """`{"name": "f", "arguments": {"x": 1}}`"""
    entry = cursor.json()
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or not entry["name"]:
        raise ValueError("the call has no name")
    # Any other key may be a misplaced argument, without which the call would be another.
    rest = list(entry.keys() - {"name", "id", "type"})
    if len(rest) > 1 or (rest and rest[0] not in ARGUMENT_KEYS):
        raise ValueError("the call has unknown keys")
    return ToolCall(entry["name"], as_arguments(entry[rest[0]]) if rest else {})


def name_then_json(cursor: Cursor) -> ToolCall:
    """`f[ARGS]{"x": 1}`, with any tag after the name."""
    name = cursor.need(NAME)[0]
    cursor.need(r"(?:\[CALL_ID\]\w+)?\[ARGS\]|<[^<>\s]+>|(?=```)")
    fenced = cursor.take("```(?:json)?")
    arguments = as_arguments(cursor.json())
    if fenced:
        cursor.need("```")
    return ToolCall(name, arguments)


def python_call(cursor: Cursor) -> ToolCall:
    """`f(x=1)`"""
    return ToolCall(cursor.need(rf"({NAME})\s*\(")[1], cursor.pairs("=", r"\)"))


def name_then_braces(cursor: Cursor) -> ToolCall:
    """`f{x:1}`"""
    return ToolCall(cursor.need(rf"({NAME})\s*\{{")[1], cursor.pairs(":", r"\}"))


def _tagged_arguments(cursor: Cursor, key: str, value_end: str, call_end: str) -> dict[str, Any]:
    """A value keeps its white space, since it may be code, and may hold its closing tag in the middle."""
    arguments: dict[str, Any] = {}
    ending = re.compile(rf"{value_end}(?=\s*(?:{key}|{call_end}))")
    while found := cursor.take(key):
        end = ending.search(cursor.text, cursor.position)
        name, value = found["key"].strip(), cursor.text[cursor.position : end.start() if end else 0]
        # A key inside a value means that a closing tag is missing.
        if not end or name in arguments or re.search(key, value):
            raise ValueError("an argument is not closed, or is given twice")
        cursor.position = end.end()
        quoted = found.groupdict().get("string")
        arguments[name] = json.loads(value) if quoted == "false" else value if quoted else Unquoted(value)
    if not cursor.peek(call_end):
        raise ValueError("the call is not closed")
    return arguments


def function_tags(cursor: Cursor) -> ToolCall:
    """`<function=f><parameter=x>1</parameter></function>`, where a value may have a line to itself."""
    name = cursor.need(rf"<function\s*=\s*({NAME})\s*>")[1]
    arguments = _tagged_arguments(cursor, r"<parameter\s*=(?P<key>[^<>\n]+)>\n?", r"\n?</parameter>", "</function>")
    cursor.need("</function>")
    return ToolCall(name, arguments)


def key_value_tags(cursor: Cursor) -> ToolCall:
    """`f<arg_key>x</arg_key><arg_value>1</arg_value>`"""
    name, key = cursor.need(NAME)[0], r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>"
    return ToolCall(name, _tagged_arguments(cursor, key, "</arg_value>", "</tool_call>"))


def invoke_tags(cursor: Cursor) -> ToolCall:
    """`<invoke name="f"><parameter name="x">1</parameter></invoke>`"""
    name, end = cursor.need(rf'<{_PREFIX}invoke\s+name\s*=\s*"({NAME})"\s*>')[1], f"</{_PREFIX}invoke>"
    key = rf'<{_PREFIX}parameter\s+name\s*=\s*"(?P<key>[^"]+)"(?:\s+string\s*=\s*"(?P<string>true|false)")?\s*>'
    arguments = _tagged_arguments(cursor, key, f"</{_PREFIX}parameter>", end)
    cursor.need(end)
    return ToolCall(name, arguments)


SYNTAXES: tuple[Syntax, ...] = (
    json_object,
    function_tags,
    key_value_tags,
    invoke_tags,
    name_then_json,
    python_call,
    name_then_braces,
)
