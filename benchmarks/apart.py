"""A learner or an engine in a process of its own, with the environment that its actor would have."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.work import Work, peak_memory, seconds
from groupwise import Config
from groupwise.learner.backend.process_group import all_gather, join_ranks
from groupwise.learner.profiling.profiler import Profiler
from groupwise.runtime.actor import send_output_to
from groupwise.services.cluster.actor_env import LOOPBACK_ENV, actor_environment
from groupwise.weight_sync.channel import Channel
from groupwise.weight_sync.protocol import BroadcastSpec

T = TypeVar("T")

_held: list[Any] = []


def _create(kind: type, config: Config) -> None:
    send_output_to(Path(config.model.name, "log"))
    _held.append(kind(config))


def _call(method: str, *args: Any) -> Any:
    return getattr(_held[0], method)(*args)


def alone(function: Callable[..., T], *args: Any) -> T:
    """Calls it in a process of its own, so that this one takes no memory on a GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


class Apart:
    """It is ready once it has been entered."""

    def __init__(self, kind: type["Side"], config: Config, **env: str) -> None:
        env = LOOPBACK_ENV | actor_environment(config, "learner", os.cpu_count()) | env
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, env):
            self._created = self._pool.submit(_create, kind, config)

    def __enter__(self) -> "Apart":
        self._created.result()
        return self

    def __exit__(self, *_: object) -> None:
        self("close")
        self._pool.shutdown()

    def start(self, method: str, *args: Any) -> Future[Any]:
        return self._pool.submit(_call, method, *args)

    def __call__(self, method: str, *args: Any) -> Any:
        return self.start(method, *args).result()


def on_gpu(index: int) -> dict[str, str]:
    """The environment of a process that sees only that one."""
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[index]}


@contextlib.contextmanager
def learner_ranks(config: Config) -> Iterator[Callable[..., Any]]:
    """Yields a way to call a method on every rank, which returns rank 0's result."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        places = [{"RANK": str(rank)} | on_gpu(rank) for rank in range(config.learner.workers)]
        ranks = [Apart(LearnerSide, config, RENDEZVOUS=f"{folder}/store", **place) for place in places]
        for rank in ranks:
            stack.enter_context(rank)

        def call(method: str, *args: Any) -> Any:
            calls = [rank.start(method, *args) for rank in ranks]
            for each in as_completed(calls):
                each.result()
            return calls[0].result()

        yield call
        call("close")  # together, since NCCL's ranks wait for each other as they leave


class Side:
    def __init__(self, config: Config) -> None:
        self._config = config

    def peak_memory(self) -> int:
        return peak_memory(self._config.device)

    def join_bare(self, invitation: BroadcastSpec, rank: int) -> None:
        self._bare = Channel(invitation, rank, torch.device(self._config.device, 0))
        size = sum(size for size, _ in self._bare._buckets)
        self._flat = torch.ones(size, dtype=torch.uint8, device=self._bare._device)

    def bare(self) -> None:
        """One broadcast of as many bytes as the weights have, between buffers that already exist."""
        self._bare._start(self._flat)
        self._bare._finish()

    def close(self) -> None:
        pass


class LearnerSide(Side):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        size = config.learner.workers
        store = (
            torch.distributed.FileStore(os.environ["RENDEZVOUS"], size) if size > 1 else torch.distributed.HashStore()
        )
        join_ranks(config.device, store, int(os.environ.get("RANK", 0)), size)
        from groupwise.learner.learner import Learner
        from groupwise.learner.sender import Sender

        gc.freeze()
        self._learner = Learner(config)
        sender = Sender(self._learner, 0, "127.0.0.1")
        self.invite, self.connect, self.send = sender.invite, sender.connect, sender.send
        self.invite_bare = Sender(self._learner, 0, "127.0.0.1").invite  # a sender keeps only its last group's store

    def notices(self) -> tuple[str, ...]:
        """After a step. A head that does not compile only gets slower, so that is asked here."""
        paths, compiled = self._learner.paths, torch._dynamo.utils.counters["stats"]["unique_graphs"]
        uncompiled = compiled < 2 and not os.environ.get("TORCHDYNAMO_DISABLE")
        unfused = self._config.device == "cuda" and paths.chunked and (uncompiled or not paths.fused)
        return (*paths.notices, *[f"Fused attention: {paths.fused}; compiled graphs: {compiled} of 2."] * unfused)

    def step(self, work: Work) -> dict[str, float]:
        from groupwise.learner.step import train_on_groups

        batch, metrics = work.batch(self._config), {}
        whole = seconds(lambda: metrics.update(train_on_groups(self._learner, batch)))
        return metrics | {"seconds": whole}

    def throughput(self, peak_rate: float | None = None) -> dict[str, float | None]:
        """The last step's, as a run logs it. `peak_rate` replaces the card's own."""
        from groupwise.learner.profiling.throughput import throughput

        ranks = [
            replace(rank, peak_rate=peak_rate or rank.peak_rate) for rank in all_gather(self._learner.meter.work())
        ]
        return throughput(ranks, self._learner.dims)

    def trace(self, work: Work, path: Path) -> str | None:
        """Writes a step's profile as a run does, and returns what went wrong."""
        profiler = Profiler(self._config.device)
        self.step(work)
        return profiler.save(path)

    def profile(self, work: Work) -> dict[str, tuple[float, float]]:
        """The seconds and the FLOP of each of torch's operators in a step."""
        with torch.profiler.profile(with_flops=True) as profiler:
            self.step(work)
        return {each.key: (each.self_cpu_time_total / 1e6, each.flops) for each in profiler.key_averages()}

    def first_moments(self) -> NDArray[np.float32]:
        """Up to 4,096 evenly spaced values of each tensor's."""
        engine, trained = self._learner.engine, self._learner.model.parameters()
        moments = (engine.read(each, "exp_avg").flatten() for each in trained if each.requires_grad)
        return torch.cat([each[:: len(each) // 4096 | 1].float().cpu() for each in moments]).numpy()

    def checksum(self) -> float:
        return sum(weight.double().sum().item() for _, weight in self._learner.weights())

    def close(self) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


class EngineSide(Side):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        from groupwise.rollout.engines.factory import create_engine

        async def create() -> Any:
            return create_engine(config)

        self._run = asyncio.Runner().run
        self._engine = self._run(create())

    def join(self, invitation: BroadcastSpec) -> None:
        self._run(self._engine.join(invitation, 1))

    def sleep(self) -> None:
        self._run(self._engine.sleep())

    def receive(self) -> None:
        self._run(self._engine.receive(1))
        self._run(self._engine.wake())

    def checksum(self) -> float:
        return sum(weight.double().sum().item() for weight in self._engine._model.parameters())

    def close(self) -> None:
        self._engine.close()


def connect(learner: Apart, engine: Apart) -> None:
    invitation = learner("invite", 1)
    for call in (learner.start("connect", invitation), engine.start("join", invitation)):
        call.result()


def update(learner: Apart, engine: Apart) -> None:
    for call in (learner.start("send"), engine.start("receive")):
        call.result()
