"""The `http` reward: a remote grader."""

import asyncio
import os
import random

import httpx
from pydantic import Field, HttpUrl, NonNegativeFloat
from pydantic_core import to_json

from groupwise.config.section import Section
from groupwise.errors import InputError
from groupwise.rewards.inputs import RewardResult, Sample

_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 30.0


class HttpArgs(Section):
    url: HttpUrl
    token_env: str | None = None
    retries: int = Field(default=3, ge=0, le=20)
    backoff: NonNegativeFloat = 0.5
    concurrency: int = Field(default=32, ge=1)


class HttpGrader:
    def __init__(self, args: HttpArgs) -> None:
        if args.token_env and not os.environ.get(args.token_env, "").strip():
            raise InputError(f"the http reward's token_env names {args.token_env}, which is not set")
        headers = {"Content-Type": "application/json"}
        if args.token_env:
            headers["Authorization"] = f"Bearer {os.environ[args.token_env].strip()}"
        self._args = args
        self._slots = asyncio.Semaphore(args.concurrency)
        self._client = httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits(max_connections=None))
        self.attempts = 0

    async def score(self, sample: Sample, timeout: float) -> RewardResult:
        prompt, count = sample.prompt, len(sample.completions)
        body = {
            "prompt": prompt.content,
            "completions": sample.texts,
            "answer": prompt.answer,
            "columns": prompt.columns,
        }
        content = to_json(body, inf_nan_mode="null", bytes_mode="base64", fallback=str)
        problem, pause = "", 0.0
        for attempt in range(self._args.retries + 1):
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))
            pause = self._args.backoff * 2**attempt * random.uniform(1, 1.5)
            try:
                async with self._slots, asyncio.timeout(timeout):
                    response = await self._client.post(str(self._args.url), content=content)
            except TimeoutError:
                problem = f"gave no answer within its timeout of {timeout:g} s"
                continue
            except httpx.HTTPError as error:
                problem = f"could not be reached ({type(error).__name__})"
                continue
            finally:
                self.attempts += 1
            if response.is_success:
                return _read(response, count)
            problem = f"answered {response.status_code}: {response.text[:200]!r}"
            if response.status_code not in _WORTH_RETRYING:
                break
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                pause = max(pause, float(asked))
        return RewardResult.failed(count, f"the grader at {self._args.url.host} {problem}")

    async def close(self) -> None:
        await self._client.aclose()


def _read(response: httpx.Response, count: int) -> RewardResult:
    try:
        return RewardResult.of(response.json()["rewards"], count)
    except (ValueError, KeyError, TypeError):
        return RewardResult.failed(count, f'the grader answered {response.text[:200]!r}, not {{"rewards": [...]}}')
