"""The tokens that come between two turns. Nothing that went before is templated or tokenised again."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from groupwise.config.schema import Config
from groupwise.conversation.calls import CallFormat, ToolCall, common_start, declared_calls
from groupwise.conversation.reasoning import after_reasoning, opened_reasoning
from groupwise.data.prompting import Prompter
from groupwise.errors import InputError
from groupwise.records import Completion, Messages

_SAID = "probe_said"
_QUESTION = {"role": "user", "content": "?"}
_LONGEST_TOKEN = 64  # characters; what lies beyond so many for each allowed token is cut without being tokenised


def _calling(calls: Sequence[ToolCall]) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [each.entry(i) for i, each in enumerate(calls)]}


@dataclass(frozen=True)
class Said:
    """A turn in the parts that an OpenAI server returns."""

    content: str
    reasoning: str
    calls: tuple[ToolCall, ...]


class Dialogue:
    """Raises `InputError` if the chat template cannot carry the config's episodes."""

    def __init__(self, config: Config, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._turn_ends = {each for each in stop_ids if tokenizer.decode([each]) in str(tokenizer.chat_template)}
        self._prompter = prompter = Prompter(config, tokenizer, None)
        self._limit = config.episode.max_observation_tokens
        self._enders = re.compile("|".join(re.escape(tokenizer.decode([each])) for each in stop_ids) or "(?!)")
        tags = (each.content for each in tokenizer.added_tokens_decoder.values() if each.special or "<" in each.content)
        self._tags = re.compile("|".join(re.escape(tag) for tag in tags if len(tag) > 1) or "(?!)")
        self._format: CallFormat | None = None
        self._model = config.model.name
        self.tools: list[dict[str, Any]] = prompter.tools
        if self.tools:
            self._learn()

    def with_tools(self, schemas: list[dict[str, Any]]) -> "Dialogue":
        other = copy.copy(self)
        other.tools = schemas
        if schemas and not self._format:
            other._learn()
            self._format = other._format
        return other

    def _template(self, messages: Messages, **options: Any) -> str:
        options["tools"] = self.tools or None
        return self._prompter.template(messages, **options)

    def render(self, messages: Messages) -> list[int]:
        continued = messages[-1]["role"] == "assistant"
        text = self._template(messages, add_generation_prompt=not continued, continue_final_message=continued)
        return list(self._prompter.tokenise([text])[0].tolist())

    def read(self, context: Sequence[int], turn: Completion) -> Said:
        text = opened_reasoning(self._tokenizer.decode(context[-12:])) + turn.text
        content, calls = after_reasoning(text), tuple(self.calls(context, turn))
        reasoning = re.sub("</?think>", "", text.removesuffix(content)).strip()
        if self._format and calls and not any(each.problem for each in calls):
            content = self._format._marker.split(content)[0]
        return Said(content.strip(), reasoning, calls)

    def _learn(self) -> None:
        prompter, tokenizer = self._prompter, self._tokenizer
        way_out = "choose a model that was trained to call tools, set model.chat_template, or use episode.function"
        if not prompter.chat or self.tools[0]["function"]["name"] not in self._template([_QUESTION]):
            raise InputError(f"tools: {self._model} has no chat template that shows it any tools; {way_out}")
        try:
            if not getattr(tokenizer, "response_template", None):
                self._format = CallFormat(self._written)
            self.between(None, [{"role": "tool", "name": "probe", "content": "."}])
        except (ValueError, IndexError, InputError) as error:
            raise InputError(
                f"tools: cannot tell from its chat template how {self._model} calls a tool ({error}); "
                f"give its tokenizer a response_template, {way_out}"
            ) from None

    def _written(self, calls: Sequence[ToolCall]) -> str:
        before, after = self._ended({"role": "assistant", "content": _SAID}).split(_SAID)
        text = self._ended(_calling(calls))
        shared = common_start(before, text)
        return self._enders.split(text[len(shared.removesuffix("<").removesuffix("<|")) :].removesuffix(after))[0]

    def _ended(self, message: dict[str, Any]) -> str:
        return self._template([_QUESTION, message], add_generation_prompt=False)

    def calls(self, context: Sequence[int], turn: Completion) -> list[ToolCall]:
        if not self.tools:
            return []
        if self._format:
            opened = opened_reasoning(self._tokenizer.decode(context[-12:]))
            calls = self._format.read(opened + turn.text)
        else:
            before, said = (self._tokenizer.decode(ids) for ids in (context, turn.token_ids.tolist()))
            calls = declared_calls(self._tokenizer, before, said, self.tools)
        return [call.or_unreadable() for call in calls]

    def as_observation(self, text: str) -> str:
        """Within its limit, and with a zero-width space inside whatever would become one of the template's tokens."""
        text = text[: self._limit * _LONGEST_TOKEN].encode(errors="replace").decode()
        text = self._tags.sub(lambda tag: f"{tag[0][0]}\u200b{tag[0][1:]}", text)
        ids = self._encode(text)
        return text if len(ids) <= self._limit else self._tokenizer.decode(ids[: self._limit]) + "…"

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def between(self, last_token: int | None, observations: Messages) -> list[int]:
        """The end of a turn if the model wrote none, the observations, and the opening of the next turn."""
        if not self._prompter.chat:
            return self._encode("".join(each["content"] for each in observations))
        # A stand-in for the turn, since templates rewrite the earlier ones, such as by dropping their reasoning.
        calls = [ToolCall(each["name"], {"key": _SAID}) for each in observations if each["role"] == "tool"]
        turn, numbers = self._stand_in(calls), iter(range(len(calls)))
        observations = [
            each | ({"tool_call_id": calls[0].entry(next(numbers))["id"]} if each["role"] == "tool" else {})
            for each in observations
        ]
        whole = self._template([_QUESTION, turn, *observations])
        tail = whole.split(_SAID, self._ended(turn).count(_SAID))[-1]
        closing = self._ended(turn).rpartition(_SAID)[2]
        ender = self._enders.search(tail, 0, len(closing) + _LONGEST_TOKEN)
        closes = bool(self._enders.search(closing))  # where it does not, the next message's tag ends a turn
        if not ender or not (closes or ender.start() <= len(closing)):
            return self._encode(tail[len(common_start(closing, tail)) :] if "tool_calls" in turn else tail)
        ids = self._encode(tail[ender.start() :])
        return ids[1:] if last_token == ids[0] or (closes and last_token in self._turn_ends) else ids

    def _stand_in(self, calls: list[ToolCall]) -> dict[str, Any]:
        """A template may allow one call a turn, or know nothing of calls."""
        for turn in (_calling(calls), _calling(calls[:1])) if calls else ():
            with suppress(InputError):
                if _SAID in self._ended(turn):
                    return turn
        return {"role": "assistant", "content": _SAID}
