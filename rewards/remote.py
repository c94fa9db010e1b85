"""Requests to a remote grader: many at once, tried again, and held back together while it is down."""

import asyncio
import contextlib
import os
import random
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
from pydantic import Field, HttpUrl, NonNegativeFloat
from pydantic_core import from_json, to_json

from groupwise.config.section import Section
from groupwise.errors import InputError

_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 30.0


class RemoteArgs(Section):
    url: HttpUrl
    token_env: str | None = None
    retries: int = Field(default=3, ge=0, le=20)
    backoff: NonNegativeFloat = 0.5
    concurrency: int = Field(default=32, ge=1)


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


class RemoteService:
    def __init__(self, args: RemoteArgs, reward: str) -> None:
        if args.token_env and not os.environ.get(args.token_env, "").strip():
            raise InputError(f"the {reward} reward's token_env names {args.token_env}, which is not set")
        self._headers = {"Content-Type": "application/json"}
        if args.token_env:
            self._headers["Authorization"] = f"Bearer {os.environ[args.token_env].strip()}"
        self._args, self._name = args, f"the grader at {args.url.host}"
        self._slots = asyncio.Semaphore(args.concurrency)
        self._session: aiohttp.ClientSession | None = None
        self.attempts = 0

    async def _send(self, url: str, content: bytes, timeout: float) -> tuple[int, bytes, float]:
        if self._session is None:  # httpx's pool takes time by the square of its open requests
            self._session = aiohttp.ClientSession(
                headers=self._headers,
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
                trust_env=True,
            )
        async with asyncio.timeout(timeout), self._session.post(url, data=content, allow_redirects=False) as response:
            return response.status, await response.read(), _asked_pause(response.headers)

    async def post(self, url: str, body: Any, timeout: float) -> Any:
        """The answer's JSON, or its text if it is none. `timeout` is for one attempt."""
        content = to_json(body, inf_nan_mode="null", bytes_mode="base64", fallback=str)
        problem, pause = "", 0.0
        for attempt in range(self._args.retries + 1):
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))
            pause = self._args.backoff * 2**attempt * random.uniform(1, 1.5)
            try:
                async with self._slots:
                    status, answer, asked = await self._send(url, content, timeout)
            except TimeoutError:
                problem = f"gave no answer within its timeout of {timeout:g} s"
                continue
            except aiohttp.ClientError as error:
                problem = f"could not be reached ({type(error).__name__})"
                continue
            finally:
                self.attempts += 1
            if 200 <= status < 300:
                with contextlib.suppress(ValueError):
                    return from_json(answer)
                return answer.decode(errors="replace")
            problem = f"answered {status}: {answer[:200].decode(errors='replace')!r}"
            if status not in _WORTH_RETRYING:
                break
            pause = max(pause, asked)
        raise RemoteError(f"{self._name} {problem}")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
