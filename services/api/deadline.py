"""Closes connections whose request does not arrive in time. uvicorn would wait for one for ever."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10.0
BODY_SECONDS = 60.0


class DeadlineProtocol(H11Protocol):
    """uvicorn's HTTP protocol with a time limit for receiving a request, which arriving bytes do not extend."""

    _timer: asyncio.TimerHandle | None = None

    def _restart(self, seconds: float, waiting_in: tuple[object, ...]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._expire, waiting_in)

    def _expire(self, waiting_in: tuple[object, ...]) -> None:
        if self.conn.their_state in waiting_in:
            self.transport.abort()
        elif self.conn.their_state is h11.SEND_BODY:
            self._restart(BODY_SECONDS - HEADER_SECONDS, (h11.SEND_BODY,))

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart(HEADER_SECONDS, (h11.IDLE,))

    def on_response_complete(self) -> None:
        is_unread = self.conn.their_state is h11.SEND_BODY  # as after a refusal
        self._restart(HEADER_SECONDS, (h11.IDLE, h11.SEND_BODY) if is_unread else (h11.IDLE,))
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)
