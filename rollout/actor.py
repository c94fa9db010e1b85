"""The Ray shell round one sampler. Importing it does not import torch."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from groupwise.config.planned import PlannedConfig
from groupwise.errors import RunError
from groupwise.records import Request, Rollout
from groupwise.rollout.engines.factory import engine_class
from groupwise.rollout.sampler import Sampler
from groupwise.runtime.actor import Actor
from groupwise.runtime.imports import stop_searching_loaded
from groupwise.weight_sync.protocol import BroadcastSpec

_FATAL = re.compile(
    r"EngineCore (?:encountered a fatal error|failed to start).*?\] ([\w.]+(?:Error|Exception): [^\n]*)", re.S
)


@contextlib.contextmanager
def with_root_cause(log: Path) -> Iterator[None]:
    """Replaces vLLM's error, which only says to look above, with the cause that its engine process logged."""
    try:
        yield
    except Exception as error:
        causes = _FATAL.findall(log.read_text(errors="replace")) if "above" in str(error) else []
        if not causes:
            raise
        if "out of memory" in causes[-1]:
            raise RunError(
                "the sampler ran out of memory; lower rollout.max_sequences or rollout.vllm_args.gpu_memory_utilization"
            ) from error
        raise RuntimeError(f"vLLM's engine ended with {causes[-1]}") from error


class RolloutActor(Actor):
    """The Ray actor that hosts one `Sampler`."""

    _sampler: Sampler

    def __init__(self, log: Path, config: PlannedConfig) -> None:
        super().__init__(log)
        self._log, self._config = log, config
        self._started = False
        self._results: dict[int, asyncio.Future[Rollout]] = {}
        self._transferring = asyncio.Lock()

    def _progress(self) -> int | None:
        with with_root_cause(self._log):
            return self._sampler.progress() if self._started else None

    def _waiting_for(self) -> str | None:
        return self._sampler.waiting_for() if self._started and self._config.has_episodes else None

    def _create_sampler(self) -> Sampler:
        return Sampler(self._config)

    async def import_engine(self) -> None:
        """The part of its start that needs no device."""
        await asyncio.to_thread(engine_class, self._config.rollout)

    async def start(self) -> None:
        with with_root_cause(self._log):
            self._sampler = await asyncio.to_thread(self._create_sampler)
            if (self._config.device, self._config.rollout.engine) == ("cuda", "vllm"):
                await self._sampler.warm_up()
        stop_searching_loaded()
        self._started = True

    async def sleep(self) -> None:
        async with self._transferring:
            await self._sampler.engine.sleep()

    async def wake(self) -> None:
        async with self._transferring:
            with self._taking_memory():
                await self._sampler.engine.wake()

    async def submit(self, requests: dict[int, Request]) -> None:
        self._results.update(zip(requests, self._sampler.generate(list(requests.values())), strict=True))

    async def collect(self, _submitted: None, key: int) -> tuple[int, Rollout]:
        """Two return values: the driver reads the version, and passes the rollout on by reference.

        The first argument is the result of `submit`, which makes Ray run the two in order.
        """
        try:
            with with_root_cause(self._log):
                rollout = await self._results[key]
        finally:
            del self._results[key]
        return rollout.version, rollout

    async def cancel(self, _submitted: None, key: int) -> None:
        if key in self._results:
            self._results[key].cancel()

    async def join(self, spec: BroadcastSpec, first_rank: int) -> None:
        async with self._transferring:
            await self._sampler.engine.join(spec, first_rank)

    async def receive(self, version: int) -> None:
        async with self._transferring:
            with self._taking_memory():
                await self._sampler.engine.receive(version)

    @contextlib.contextmanager
    def _taking_memory(self) -> Iterator[None]:
        """vLLM survives this error, and a replacement would meet it again."""
        try:
            with with_root_cause(self._log):
                yield
        except Exception as error:
            if isinstance(error, RunError) or "out of memory" not in str(error):
                raise
            remedies = ["lower rollout.vllm_args.gpu_memory_utilization", "lower learner.bucket_mb"]
            if self._config.rollout.colocate and self._config.learner.offload_idle != "all":
                remedies.insert(0, "set learner.offload_idle to all")
            raise RunError(f"the sampler ran out of memory as it took new weights; {', or '.join(remedies)}") from error
