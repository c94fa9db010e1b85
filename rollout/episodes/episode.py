"""What an episode function is given."""

import asyncio
import copy
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

from groupwise.chat.calls import ToolCall
from groupwise.records import Messages


@dataclass(frozen=True)
class Turn:
    """One reply of the model. Once the episode has reached a limit, it is empty and false."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: int = 0
    truncated: bool = False

    def __bool__(self) -> bool:
        return self.tokens > 0


@dataclass(frozen=True)
class EndpointAccess:
    """How an agent reaches the model, for as long as its episode lasts."""

    base_url: str
    api_key: str
    model: str


class Episode:
    """The argument of an episode function. Its methods may be called from any event loop."""

    def __init__(
        self,
        call_worker: Callable[..., Future[Any]],
        seed: int,
        row: dict[str, Any],
        messages: Messages,
        state: dict[str, Any],
        access: EndpointAccess,
    ) -> None:
        self._call_worker, self._messages = call_worker, messages
        self.seed, self.row, self.state = seed, row, state
        self.base_url, self.api_key, self.model = access.base_url, access.api_key, access.model

    @property
    def messages(self) -> Messages:
        return copy.deepcopy(self._messages)

    async def turn(self) -> Turn:
        turn, self._messages = await asyncio.wrap_future(self._call_worker("turn"))
        return cast(Turn, turn)

    def observe(self, text: str, *, role: str = "user") -> None:
        if not isinstance(text, str) or role not in ("user", "system", "tool"):
            raise TypeError(f"observe takes text, and the role user, system or tool; got {text!r:.60} and {role!r}")
        self._messages.append({"role": role, "content": text})
        self._call_worker("observe", str(text), role)

    async def call_tools(self, turn: Turn) -> bool:
        """Runs the turn's calls in order and observes their results. False if it made none."""
        if turn.tool_calls:
            _, self._messages = await asyncio.wrap_future(self._call_worker("call_tools", turn))
        return bool(turn.tool_calls)
