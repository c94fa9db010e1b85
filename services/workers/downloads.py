"""Has hub models' weights downloaded once into each cache, before the workers that share the cache load them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from groupwise.actor import Actor
from groupwise.config.schema import ModelConfig
from groupwise.hub import is_on_hub
from groupwise.services.workers.handle import WorkerHandle


class Downloads:
    def __init__(self, models: Iterable[ModelConfig]) -> None:
        self._models = list(filter(is_on_hub, models))  # a folder needs none
        self._done: set[str] = set()  # nodes
        self._first = asyncio.Lock()
        self._on_node: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def before_start(self, worker: WorkerHandle[Actor]) -> None:
        """The first worker goes alone, as all nodes may share its cache. Then one on each node looks in its own."""
        if not self._models:
            return
        node = (await worker.wait(worker.send(Actor.heartbeat), "its start", "startup")).node
        async with self._first:
            if not self._done:
                await self._download(worker, node)
        async with self._on_node[node]:
            if node not in self._done:
                await self._download(worker, node)

    async def _download(self, worker: WorkerHandle[Actor], node: str) -> None:
        for model in self._models:
            await worker.wait(worker.send(Actor.download, model), "the model's download", "startup")
        self._done.add(node)
