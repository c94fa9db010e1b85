"""Requests to a remote grader: many at once, tried again, and held back together while it is down."""

import asyncio
import contextlib
import itertools
import os
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Any, Literal

import aiohttp
from pydantic import Field, HttpUrl, NonNegativeFloat
from pydantic_core import from_json

from groupwise.config.marks import Mark
from groupwise.config.section import Section
from groupwise.errors import InputError, RunError
from groupwise.rundir.files import encode

_STRIKES = 3
_BUSY = {429, 503}
_WORTH_RETRYING = {408, 425, 500, 502, 504}
_LONGEST_PAUSE = 30.0


class RemoteArgs(Section):
    url: Annotated[HttpUrl, Mark.FREE]
    token_env: Annotated[str | None, Mark.FREE] = None
    retries: Annotated[int, Mark.FREE] = Field(default=3, ge=0, le=20)
    backoff: Annotated[NonNegativeFloat, Mark.FREE] = 0.5
    concurrency: Annotated[int, Mark.FREE] = Field(default=32, ge=1)


class RemoteError(Exception):
    """A request has failed for good."""


def _asked_pause(headers: Any) -> float:
    """`Retry-After` is seconds or a date, which is by the server's own clock."""
    asked = headers.get("Retry-After", "").strip()
    with contextlib.suppress(ValueError, TypeError):
        if asked.replace(".", "", 1).isdecimal():
            return float(asked)
        now = parsedate_to_datetime(headers["Date"]) if "Date" in headers else datetime.now(UTC)
        return (parsedate_to_datetime(asked) - now).total_seconds()
    return 0.0


@dataclass(frozen=True)
class _Attempt:
    """How one request went."""

    answer: bytes = b""
    problem: str | None = None
    blame: Literal["request", "either", "service"] = "request"
    is_busy: bool = False  # the service itself says so, and so is not one that was named by mistake
    pause: float = 0.0  # what it asked for


class RemoteService:
    """`patience` is the seconds for which an outage is waited out, after which the run fails with no prompt lost."""

    def __init__(self, args: RemoteArgs, reward: str, patience: float, *, role: str = "grader") -> None:
        if args.token_env and not os.environ.get(args.token_env, "").strip():
            owner = f"{reward} reward" if role == "grader" else role
            raise InputError(f"the {owner}'s token_env names {args.token_env}, which is not set")
        self._headers = {"Content-Type": "application/json"}
        if args.token_env:
            self._headers["Authorization"] = f"Bearer {os.environ[args.token_env].strip()}"
        self._args, self._name, self._patience = args, f"the {role} at {args.url.host}", patience
        self._slots = asyncio.Semaphore(args.concurrency)
        self._session: aiohttp.ClientSession | None = None
        self._outage = asyncio.Lock()  # held by the one request that tries for all
        self._last_answered: bytes | None = None
        self._answers = 0
        self._given_up: RunError | None = None
        self.has_worked = False  # in this run, so that its address is right
        self.waiting_for: str | None = None
        self.attempts = 0

    async def _send(self, url: str, content: bytes, timeout: float) -> _Attempt:
        if self._session is None:  # httpx's pool takes time by the square of its open requests
            self._session = aiohttp.ClientSession(
                headers=self._headers,
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
                trust_env=True,
            )
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.post(url, data=content, allow_redirects=False) as response,
            ):
                status, answer, pause = response.status, await response.read(), _asked_pause(response.headers)
        except TimeoutError:
            return _Attempt(problem=f"gave no answer within its timeout of {timeout:g} s", blame="either")
        except aiohttp.ClientError as error:
            problem = f"could not be reached ({type(error).__name__})"
            return _Attempt(
                problem=problem, blame="service" if isinstance(error, aiohttp.ClientConnectorError) else "either"
            )
        finally:
            self.attempts += 1
        if 200 <= status < 300:
            self._last_answered, self._answers, self.has_worked = content, self._answers + 1, True
            return _Attempt(answer)
        problem = f"answered {status}: {answer[:200].decode(errors='replace')!r}"
        if status in _BUSY:
            return _Attempt(problem=problem, blame="service", is_busy=True, pause=pause)
        return _Attempt(problem=problem, blame="either" if status in _WORTH_RETRYING else "request", pause=pause)

    async def _with_retries(self, url: str, content: bytes, timeout: float) -> _Attempt:
        for retry in itertools.count():
            async with self._slots:
                async with self._outage:
                    if self._given_up:
                        raise self._given_up
                attempt = await self._send(url, content, timeout)
            is_final = attempt.blame == "request" or retry == self._args.retries
            if is_final or (attempt.is_busy and self._patience):
                break
            await asyncio.sleep(min(max(self._backoff(retry), attempt.pause), _LONGEST_PAUSE))
        return attempt

    def _backoff(self, retry: int) -> float:
        return min(self._args.backoff * 2.0 ** min(retry, 20) * random.uniform(1, 1.5), _LONGEST_PAUSE)

    async def _wait_out(self, url: str, content: bytes, timeout: float, attempt: _Attempt, deadline: float) -> _Attempt:
        """Tries one request until the service is back, and returns how it last went.

        It is itself at fault if it keeps failing right after a request that was answered before is answered again.
        """
        strikes = 0
        try:
            for retry in itertools.count():
                if attempt.blame == "either" and self._last_answered:
                    while not (await self._send(url, self._last_answered, timeout)).problem:
                        attempt, strikes = await self._send(url, content, timeout), strikes + 1
                        if attempt.blame != "either" or strikes >= _STRIKES:
                            return attempt
                elif attempt.blame == "request":
                    break
                self.waiting_for = f"{self._name}, which {attempt.problem}"
                if (left := deadline - time.monotonic()) <= 0:
                    minutes = f"{self._patience / 60:g} minutes (recovery.outage_minutes)"
                    self._given_up = RunError(f"{self._name} {attempt.problem}, and was not back within {minutes}")
                    raise self._given_up
                await asyncio.sleep(min(max(self._backoff(retry), attempt.pause, 0.05), left))
                attempt = await self._send(url, content, timeout)
        finally:
            self.waiting_for = None
        return attempt

    async def post(self, url: str, body: Any, timeout: float) -> Any:
        """The answer's JSON, or its text if it is none. `timeout` is for one attempt."""
        content, deadline = encode(body), None
        while True:
            attempt, answers = await self._with_retries(url, content, timeout), self._answers
            if attempt.blame == "request" or not (self._patience and (attempt.is_busy or self.has_worked)):
                break
            deadline = deadline or time.monotonic() + self._patience
            is_first = not self._outage.locked()
            async with self._outage:
                if not self._given_up and (is_first or answers == self._answers):
                    attempt = await self._wait_out(url, content, timeout, attempt, deadline)
                    if attempt.blame != "service":
                        break
        if attempt.problem:
            raise RemoteError(f"{self._name} {attempt.problem}")
        with contextlib.suppress(ValueError):
            return from_json(attempt.answer)
        return attempt.answer.decode(errors="replace")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
