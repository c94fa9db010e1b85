"""From requests to rollouts: each seed of a request is one episode, whose turns go to the engine."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from groupwise.config.planned import PlannedConfig
from groupwise.config.schema import Config
from groupwise.conversation.dialogue import Dialogue
from groupwise.errors import InputError
from groupwise.records import Request, Rollout
from groupwise.rollout.engines.factory import create_engine
from groupwise.rollout.engines.protocol import Engine, Query, Reply, SamplingError, stop_ids
from groupwise.rollout.episodes.episode import Episode, EpisodeResources, EpisodeRunner
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.episodes.user_loop import UserLoop
from groupwise.usercode import load_function

_LINGER = 0.02  # seconds that a turn waits for others to go to the engine with


def load_episode_function(config: Config) -> Callable[[Episode], Awaitable[Any]] | None:
    if (setting := config.episode.function) is None:
        return None
    function = load_function(setting.name, setting.function, "episode.function")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise InputError(f"episode.function: {setting.label} should take one argument, the episode") from None
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise InputError(f"episode.function: {setting.label} has to wait for turns; write it with `async def`")
    return function


def load_dialogue(config: Config) -> Dialogue:
    from groupwise.models import load_tokenizer

    tokenizer = load_tokenizer(config.model)
    return Dialogue(config, tokenizer, stop_ids(config, tokenizer))


class _Wave:
    """Episodes that were asked for together. Their first turns reach the engine in one call."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._size = engine, size
        self._asked: list[tuple[Query, asyncio.Future[asyncio.Future[Reply]]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def ask(self, query: Query) -> Reply:
        loop = asyncio.get_running_loop()
        started: asyncio.Future[asyncio.Future[Reply]] = loop.create_future()
        self._asked.append((query, started))
        if len(self._asked) == self._size:
            self._send()
        elif self._timer is None:
            self._timer = loop.call_later(_LINGER, self._send)
        return await (await started)

    def _send(self) -> None:
        asked = [(query, started) for query, started in self._asked if not started.cancelled()]
        if self._timer:
            self._timer.cancel()
        self._asked, self._timer = [], None
        for (_, started), reply in zip(asked, self._engine.generate([query for query, _ in asked]), strict=True):
            started.set_result(reply)


class Sampler:
    def __init__(self, config: PlannedConfig, engine: Engine | None = None) -> None:
        self._config = config
        self._function = load_episode_function(config)
        self._resources = None
        if config.has_episodes:
            self._resources = EpisodeResources(load_dialogue(config), Toolbox(config), UserLoop())
        self._imager = None
        if config.data.image_column:
            from groupwise.rollout.imaging import Imager

            self._imager = Imager(config)
        self._imaging = ThreadPoolExecutor(1)
        self.engine = engine or create_engine(config)
        self._groups = self._turns = self._ticks = 0

    def progress(self) -> int:
        """Also rises while every episode is in the user's code, which has time limits of its own."""
        self._ticks += bool(self._groups and not self._turns)
        return self.engine.progress() + self._ticks

    def generate(self, requests: Sequence[Request]) -> list[asyncio.Future[Rollout]]:
        """Starts requests that belong together. Cancelling a future abandons its request."""
        wave = _Wave(self.engine, sum(len(request.seeds) for request in requests))
        if self._imager is None:
            return [asyncio.ensure_future(self._group(request, wave)) for request in requests]
        prepared = [asyncio.wrap_future(self._imaging.submit(self._prepare, request)) for request in requests]
        all_prepared = asyncio.gather(*prepared, return_exceptions=True)  # so that they still start together

        async def with_pictures(request: asyncio.Future[Request]) -> Rollout:
            await asyncio.shield(all_prepared)
            return await self._group(request.result(), wave)

        return [asyncio.ensure_future(with_pictures(request)) for request in prepared]

    def _prepare(self, request: Request) -> Request:
        assert self._imager is not None
        self._ticks += 1
        try:
            return replace(request, prompt=self._imager.prepare(request.prompt))
        except InputError as error:
            raise SamplingError(str(error)) from None

    async def _group(self, request: Request, wave: _Wave) -> Rollout:
        async def ask(query: Query) -> Reply:
            self._turns += 1
            try:
                return await wave.ask(query)
            finally:
                self._turns -= 1

        runners = [EpisodeRunner(self._config, self._resources, request, seed, ask) for seed in request.seeds]
        tasks = [asyncio.ensure_future(runner.run(self._function)) for runner in runners]
        self._groups += 1
        try:
            completions = await asyncio.gather(*tasks)
        finally:
            self._groups -= 1
            for task in tasks:
                task.cancel()
        version = min((version for runner in runners for version in runner.versions), default=self.engine.version)
        return Rollout(request, tuple(completions), version)

    def close(self) -> None:
        self.engine.close()
        self._imaging.shutdown(cancel_futures=True)
        if self._resources:
            self._resources.toolbox.close()
            self._resources.user_loop.close()
