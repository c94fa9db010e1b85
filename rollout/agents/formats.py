"""The parts of requests and responses that the endpoint's APIs have in common."""

from collections.abc import Iterable
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, Field

from groupwise.errors import InputError
from groupwise.rundir.files import encode

StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]


class Body(BaseModel):
    """Base of request bodies. Undeclared fields, such as `temperature`, are ignored: the run's settings hold."""


def as_json(value: Any, status: int = 200) -> web.Response:
    # Clients retry some errors by themselves, and none of these would pass.
    return web.Response(
        body=encode(value), status=status, content_type="application/json", headers={"x-should-retry": "false"}
    )


def as_events(events: Iterable[tuple[str | None, Any]]) -> web.Response:
    """Server-sent events, each with any name. They are sent together, once the turn is whole."""
    lines = []
    for name, data in events:
        if name:
            lines.append(f"event: {name}\n".encode())
        lines.append(b"data: " + (data if isinstance(data, bytes) else encode(data)) + b"\n")
    return web.Response(body=b"".join(lines), content_type="text/event-stream")


def text_of(content: str | list[dict[str, Any]] | None, role: str = "user") -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part for part in content if not isinstance(part.get("text"), str)), None):
        raise InputError(f"the endpoint takes text only, and no part of the type {other.get('type')!r:.40}")
    return joined((part["text"] for part in content), role)


def joined(parts: Iterable[str], role: str) -> str:
    """Each on a line of its own, except the model's, which were one text."""
    return ("" if role == "assistant" else "\n").join(filter(None, parts))


def tool_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}
