"""Matches an agent's request with the turns that it has had, so that their tokens are extended and not made again."""

import json
from dataclasses import dataclass, field
from typing import Any

from groupwise.chat.messages import message_text
from groupwise.records import Messages, TokenIds


def _key(message: dict[str, Any]) -> tuple[str, str, str]:
    """What a client cannot change by sending a message back: not its ids, its reasoning or how its JSON is spelt."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["role"], message_text(message).strip(), json.dumps(calls, sort_keys=True) if calls else ""


def _hints(messages: Messages) -> frozenset[str]:
    """What tells replies of the same text apart, if the client sends it back."""
    ids = (str(call.get("id")) for message in messages for call in message.get("tool_calls", ()))
    return frozenset(filter(None, [*ids, *((message.get("reasoning_content") or "").strip() for message in messages)]))


@dataclass(frozen=True)
class Asked:
    """A request, as it is compared with others."""

    keys: tuple[tuple[str, str, str], ...]
    tools: str
    hints: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, messages: Messages, tools: list[dict[str, Any]]) -> "Asked":
        return cls(tuple(map(_key, messages)), json.dumps(tools, sort_keys=True), _hints(messages))


@dataclass(frozen=True)
class Recorded:
    asked: Asked  # with the reply as its last message
    token_ids: TokenIds  # the context and the reply
    has_reasoning: bool  # in this turn or one that it extends


def _shared(first: Asked, second: Asked) -> int:
    pairs = enumerate(zip(first.keys, second.keys, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first.keys), len(second.keys)))


class History:
    def __init__(self) -> None:
        self._turns: list[Recorded] = []

    def record(self, asked: Asked, reply: dict[str, Any], token_ids: TokenIds, *, has_reasoning: bool) -> None:
        answered = Asked((*asked.keys, _key(reply)), asked.tools, asked.hints | _hints([reply]))
        self._turns.append(Recorded(answered, token_ids, has_reasoning))

    def extended(self, asked: Asked) -> Recorded | None:
        """The longest turn that the request goes on from, with new messages and none of them the assistant's."""
        last = max((place for place, (role, *_) in enumerate(asked.keys) if role == "assistant"), default=-1)
        if last + 1 == len(asked.keys):
            return None
        wanted = Asked(asked.keys[: last + 1], asked.tools)
        alike = (turn for turn in reversed(self._turns) if turn.asked == wanted)
        return max(alike, key=lambda turn: len(turn.asked.hints & asked.hints), default=None)

    def why_it_forks(self, asked: Asked) -> str:
        """In words, by the earlier turn that is most like it."""
        if not self._turns:
            return "it was sent before the first reply"
        closest = max(reversed(self._turns), key=lambda turn: _shared(turn.asked, asked)).asked
        shared = _shared(closest, asked)
        if closest.tools != asked.tools and shared:
            return "its tools changed"
        if shared == len(asked.keys):
            return "it repeats an earlier request, as a retry does"
        if shared == len(closest.keys):
            return "it adds a message in the assistant's name, or goes on from a reply a second time"
        role = asked.keys[shared][0]
        if role != closest.keys[shared][0]:
            return f"message {shared + 1}, the {closest.keys[shared][0]}'s, was dropped or replaced, as in compaction"
        if not any(key[0] == "assistant" for key in asked.keys):
            return f"it begins a new conversation at message {shared + 1}, as a delegated task or a summary does"
        part = "text" if asked.keys[shared][1] != closest.keys[shared][1] else "tool calls"
        return f"the {part} of message {shared + 1}, the {role}'s, changed"
