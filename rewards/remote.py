"""Requests to a remote grader: many at once, tried again, and held back together while it is down."""

import asyncio
import itertools
import os
from dataclasses import replace
from typing import Annotated, Any

import aiohttp
from pydantic import Field, HttpUrl, NonNegativeFloat
from pydantic_core import from_json

from groupwise.config.marks import Mark
from groupwise.config.section import Section
from groupwise.errors import InputError
from groupwise.masking import SHORTEST_SECRET, masked, remember
from groupwise.rundir.files import encode
from groupwise.runtime.outages import Kind, Outage, outage_of_body, outage_of_status, provider_error
from groupwise.runtime.retrying import LONGEST_PAUSE, Attempt, Retrier, backoff


class RemoteArgs(Section):
    """The `args` of a reward that calls a remote service."""

    url: Annotated[HttpUrl, Mark.FREE]
    token_env: Annotated[str | None, Mark.FREE] = None
    retries: Annotated[int, Mark.FREE] = Field(default=3, ge=0, le=20)
    backoff: Annotated[NonNegativeFloat, Mark.FREE] = 0.5
    concurrency: Annotated[int, Mark.FREE] = Field(default=32, ge=1)


class RemoteError(Exception):
    """A request has failed for good."""


class RemoteService:
    """Base of the clients of remote services. They wait out an outage for `patience` seconds, then fail the run."""

    def __init__(self, args: RemoteArgs, reward: str, patience: float, *, role: str = "grader") -> None:
        self._headers = {"Content-Type": "application/json"}
        if args.token_env:
            token = os.environ.get(args.token_env, "").strip()
            if not token:
                owner = f"{reward} reward" if role == "grader" else role
                raise InputError(f"the {owner}'s token_env names {args.token_env}, which is not set")
            self._headers["Authorization"] = f"Bearer {token}"
            remember([token] if len(token) >= SHORTEST_SECRET else [])  # only this node may have it
        self._args, self._name, self._patience = args, f"the {role} at {args.url.host}", patience
        self._slots = asyncio.Semaphore(args.concurrency)
        self._session: aiohttp.ClientSession | None = None
        self.retrier = Retrier(self._name, patience, args.backoff)
        self.has_worked = False  # in this run, so that its address is right
        self.attempts = 0

    def _failure(self, problem: str, outage: Outage | None) -> Attempt[Any]:
        error = RemoteError(f"{self._name} {problem}")
        return Attempt(error, outage and replace(outage, problem=problem), is_inconclusive=True)

    async def _send(self, url: str, content: bytes, timeout: float) -> Attempt[Any]:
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
                status, headers, raw = response.status, response.headers, await response.read()
        except TimeoutError:
            return self._failure(f"gave no answer within its timeout of {timeout:g} s", Outage("", "doubtful"))
        except aiohttp.ClientError as error:
            kind: Kind = "down" if isinstance(error, aiohttp.ClientConnectorError) else "doubtful"
            return self._failure(f"could not be reached ({type(error).__name__})", Outage("", kind))
        finally:
            self.attempts += 1
        problem = f"answered {status}: {masked(raw[:2000].decode(errors='replace'))[:200]!r}"
        if not 200 <= status < 300:
            return self._failure(problem, outage_of_status(status, headers))
        try:
            answer = from_json(raw)
        except ValueError:
            answer = raw.decode(errors="replace")
        if reported := provider_error(answer):
            return self._failure(problem, outage_of_body(reported))
        self.has_worked = True
        return Attempt(answer)

    async def post(self, url: str, body: Any, timeout: float) -> Any:
        """The answer's JSON, or its text if it is none. `timeout` is for one attempt."""
        retries = itertools.count()

        async def send(request: tuple[str, bytes]) -> Attempt[Any]:
            """Uses up `args.retries` before an error counts as an outage, unless the service says that it is busy."""
            while (attempt := await self._send(*request, timeout)).outage:
                if self._patience and attempt.outage.kind == "busy":
                    break
                if (retry := next(retries)) >= self._args.retries:
                    if self._patience and not self.has_worked:
                        raise InputError(f"{attempt.result}, and has given no answer in this run; check its url")
                    return attempt if self._patience else replace(attempt, outage=None)
                await asyncio.sleep(min(max(backoff(self._args.backoff, retry), attempt.outage.pause), LONGEST_PAUSE))
            return attempt

        async with self._slots:
            answer = await self.retrier.call(send, (url, encode(body)))
        if isinstance(answer, RemoteError):
            raise answer
        return answer

    async def close(self) -> None:
        if self._session:
            await self._session.close()
