"""Has hub models' weights downloaded once into each cache, before the workers that share the cache load them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from groupwise.config.frozen import FrozenModel
from groupwise.config.schema import Config, ModelConfig
from groupwise.models.hub import is_on_hub
from groupwise.runtime.actor import Actor
from groupwise.services.workers.handle import WorkerHandle


class _ModelDownload:
    """One model's download, shared by all the roles that load the model."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._done: set[str] = set()  # nodes
        self._first = asyncio.Lock()
        self._on_node: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def ensure(self, worker: WorkerHandle[Actor], node: str) -> None:
        """The first worker goes alone, as all nodes may share its cache. Then one on each node looks in its own."""
        async with self._first:
            if not self._done:
                await self._download(worker, node)
        async with self._on_node[node]:
            if node not in self._done:
                await self._download(worker, node)

    async def _download(self, worker: WorkerHandle[Actor], node: str) -> None:
        await worker.wait(worker.send(Actor.download, self._model), "the model's download", "startup")
        self._done.add(node)


@dataclass(frozen=True)
class Downloads:
    """The hub models that the workers of one role load."""

    models: tuple[_ModelDownload, ...]

    async def before_start(self, worker: WorkerHandle[Actor]) -> None:
        if not self.models:
            return
        node = (await worker.wait(worker.send(Actor.heartbeat), "its start", "startup")).node
        for model in self.models:
            await model.ensure(worker, node)


def downloads_by_role(config: Config) -> dict[str, Downloads]:
    """For `learner` and `rollout`. A reward model has one worker, which downloads the model as it loads it."""
    shared: dict[tuple[str, str], _ModelDownload] = {}

    def policy_and(frozen: Iterable[FrozenModel]) -> Downloads:
        models = [config.model, *(config.for_frozen(model).model for model in frozen)]
        on_hub = filter(is_on_hub, models)  # a folder needs no download
        return Downloads(tuple(shared.setdefault((hub.name, hub.revision), _ModelDownload(hub)) for hub in on_hub))

    reference = config.objective.reference_model
    return {
        "learner": policy_and(config.frozen_models.values()),
        "rollout": policy_and([reference] if reference and config.objective.algorithm.reference_in_sampler else []),
    }
