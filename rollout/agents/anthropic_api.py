"""Anthropic's Messages."""

import json
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from aiohttp import web
from pydantic import Field, PositiveInt

from groupwise.chat.messages import for_templates
from groupwise.records import Messages
from groupwise.rollout.agents.formats import Body, StopStrings, as_events, as_json, joined, text_of, tool_schema
from groupwise.rollout.agents.session import ChatReply, ChatRequest, ContextLengthError, Session

_KINDS = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class _Block(Body):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[dict[str, Any]] | None = None


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: list[_Block] | str


class _Tool(Body):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]


class _Messages(Body):
    model: str = ""
    system: str | list[dict[str, Any]] | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings | None = None
    thinking: dict[str, Any] | None = None
    stream: bool | None = None


def error(status: int, problem: Exception | str) -> web.Response:
    if isinstance(problem, ContextLengthError):
        problem = f"prompt is too long: {problem.tokens} tokens > {problem.limit} maximum. In training, {problem}."
    return as_json(
        {"type": "error", "error": {"type": _KINDS.get(status, "api_error"), "message": str(problem)}}, status
    )


def _as_messages(message: _Message) -> Messages:
    """Tools' results are messages of their own, before any text that came with them."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    blocks = message.content
    results = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": text_of(block.content)}
        for block in blocks
        if block.type == "tool_result"
    ]
    own = {
        "role": message.role,
        "content": joined((block.text for block in blocks), message.role),
        "reasoning_content": "".join(block.thinking for block in blocks) or None,
        "tool_calls": [
            {"id": block.id, "name": block.name, "arguments": json.dumps(block.input or {})}
            for block in blocks
            if block.type == "tool_use"
        ],
    }
    return results if results and not own["content"] else [*results, own]


def _request(body: _Messages) -> ChatRequest:
    messages = [{"role": "system", "content": system}] if (system := text_of(body.system)) else []
    messages += [part for message in body.messages for part in _as_messages(message)]
    tools = [tool_schema(tool.name, tool.description, tool.input_schema) for tool in body.tools or ()]
    return ChatRequest(list(map(for_templates, messages)), tools, body.max_tokens, tuple(body.stop_sequences or ()))


def _blocks(reply: ChatReply, *, with_thinking: bool) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    if with_thinking and reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": "unsigned"})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    return blocks + [
        {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]} for call in reply.calls
    ]


def _events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    opening = {"content": [], "usage": message["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
    yield {"type": "message_start", "message": message | opening}
    for index, block in enumerate(message["content"]):
        if (kind := block["type"]) == "tool_use":
            empty: dict[str, Any] = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


async def messages(session: Session, raw: Any) -> web.Response:
    body = _Messages.model_validate(raw)
    [reply] = await session.chat(_request(body))
    reason = "tool_use" if reply.calls else "stop_sequence" if reply.stop_string else "end_turn"
    message = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": body.model,
        "content": _blocks(reply, with_thinking=(body.thinking or {}).get("type", "disabled") != "disabled"),
        "stop_reason": "max_tokens" if reply.is_cut_off else reason,
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }
    return as_events((event["type"], event) for event in _events(message)) if body.stream else as_json(message)


async def count_tokens(session: Session, raw: Any) -> web.Response:
    return as_json({"input_tokens": session.count(_request(_Messages.model_validate(raw)))})
