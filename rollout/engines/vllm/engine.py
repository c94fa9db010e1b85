"""vLLM's asynchronous engine. Weights reach its workers through `worker.WeightReceiver`."""

import asyncio
import itertools
import os
from collections.abc import Sequence
from typing import Any

import cloudpickle
from vllm import AsyncEngineArgs, SamplingParams

from groupwise.config.planned import PlannedConfig
from groupwise.data.images import MAX_IMAGES
from groupwise.errors import InputError
from groupwise.models import context_length, sees_images
from groupwise.rollout.engines.protocol import Decoder, Query, Reply, SamplingError
from groupwise.rollout.engines.vllm.images import with_pictures
from groupwise.rollout.engines.vllm.vllm_compat import (
    AsyncLLM,
    RequestOutputKind,
    StatLoggerBase,
    UsageContext,
    current_platform,
    tokens_input,
)
from groupwise.weight_sync.protocol import BroadcastError, Invitation, WeightMismatchError


def engine_arguments(config: PlannedConfig) -> dict[str, Any]:
    longest = config.data.max_prompt_tokens + config.sampling.max_new_tokens
    tunable: dict[str, Any] = {
        "max_model_len": min(longest, context_length(config.model) or longest),
        "max_num_seqs": config.rollout.max_sequences,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
    }
    if config.device == "cpu":
        # The default block of 128 tokens is longer than many prompts, which then are never shared.
        tunable |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "block_size": 32}
        # A seeded request whose prompt is split over two iterations ends the engine: it rewinds a CUDA generator.
        tunable |= {"enable_chunked_prefill": False, "max_num_batched_tokens": max(longest, 4096)}
    if sees_images(config.model):
        tunable |= {"limit_mm_per_prompt": {"image": MAX_IMAGES, "video": 0}, "mm_processor_cache_gb": 0}
        tunable |= {"skip_mm_profiling": config.device == "cpu"}
    fixed = {
        "model": config.model.name,
        "revision": config.model.revision,
        "trust_remote_code": config.model.trust_remote_code,
        "dtype": config.model.dtype,
        "tensor_parallel_size": config.rollout.tensor_parallel,
        "distributed_executor_backend": "mp" if config.rollout.tensor_parallel != 1 else "uni",
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",
        "enable_sleep_mode": config.rollout.colocate and config.device == "cuda",
        "worker_extension_cls": "groupwise.rollout.engines.vllm.worker.WeightReceiver",
    }
    if sees_images(config.model):
        fixed["mm_device_do_normalize"] = False  # or Qwen's tower normalises our pixels a second time
    for key in config.rollout.vllm_args:
        if key in fixed or key not in AsyncEngineArgs.__dataclass_fields__:
            reason = "is set by groupwise" if key in fixed else "is not an argument of vLLM's engine"
            raise InputError(f"rollout.vllm_args.{key} {reason}; remove it")
    return tunable | config.rollout.vllm_args | fixed


class _StepCounter(StatLoggerBase):  # type: ignore[misc]
    """Counts the engine's iterations, so that progress shows without streaming every token."""

    steps = 0

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def log_engine_initialized(self) -> None: ...

    def record(self, *_: Any, **__: Any) -> None:
        _StepCounter.steps += 1


class VllmEngine:
    def __init__(self, config: PlannedConfig) -> None:
        if current_platform.device_type != config.device:
            raise InputError(
                f"the installed vLLM runs on {current_platform.device_type or 'GPUs, and found none'}, while this "
                f"run is on {config.device}; set rollout.engine to transformers"
            )
        if config.device == "cpu":
            # The sampler's few compiled functions take half a minute and a C++ compiler to build, and gain nothing.
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or the CPU platform adds a process for its one worker
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        self._config = config
        self._decoder = Decoder(config)
        self._llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**engine_arguments(config)),
            usage_context=UsageContext.LLM_CLASS,  # for throughput: it prefills 8,192 tokens or more at once, not 2,048
            stat_loggers=[_StepCounter],
        )
        self._request_ids = itertools.count()
        self._updates = 0
        self.version = 0
        self._asleep = False
        self._whole = asyncio.Event()  # clear from the start of an update until one has arrived whole
        self._whole.set()

    def progress(self) -> int:
        if self._llm.errored:
            raise self._llm.dead_error
        return _StepCounter.steps + self._updates

    def generate(self, queries: Sequence[Query]) -> list[asyncio.Future[Reply]]:
        return [asyncio.ensure_future(self._turn(query)) for query in queries]

    async def _turn(self, query: Query) -> Reply:
        sampling = self._config.sampling
        parameters = SamplingParams(
            seed=query.seed ^ (query.seed >> 32),  # on a CPU only the low half counts
            temperature=query.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            max_tokens=query.max_tokens,
            stop=list(sampling.stop),
            stop_token_ids=sorted(self._decoder.stop_ids),
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        while not self._whole.is_set():
            await self._whole.wait()
        # The salt keeps a new request from the prefix cache of older weights; running ones keep their cache.
        ids, salt = query.token_ids.tolist(), f"update-{self._updates}"
        if pictures := query.visuals.pictures:
            prompt = with_pictures(ids, pictures, self._llm.model_config.dtype, salt)
        else:
            prompt = tokens_input(ids, cache_salt=salt)
        version = self.version  # even if it waits past an update, it may read this version's cache
        try:
            [result] = [each async for each in self._llm.generate(prompt, parameters, str(next(self._request_ids)))]
        except Exception as error:
            if self._llm.errored:
                raise
            raise SamplingError(f"vLLM refused the request: {error.__cause__ or error!r}") from error
        output = result.outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise SamplingError(f"vLLM ended the request early: {output.finish_reason}")
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs or (), strict=False)]
        return Reply(self._decoder.completion(list(output.token_ids), logprobs), version)

    async def _on_workers(self, method: str, *args: Any) -> None:
        for failure in await self._llm.collective_rpc(method, args=args):
            if failure:
                kind, message = failure
                raise (WeightMismatchError if kind == WeightMismatchError.__name__ else BroadcastError)(message)

    async def join(self, invitation: Invitation, first_rank: int) -> None:
        await self._on_workers("groupwise_join", cloudpickle.dumps((invitation, self._config.model)), first_rank)

    async def sleep(self) -> None:
        self._whole.clear()
        if not self._asleep:
            await self._llm.sleep(level=2)  # which drops the weights, where 1 would copy them to the host
            self._asleep = True

    async def receive(self, version: int) -> None:
        self._whole.clear()
        if self._asleep:
            await self._llm.wake_up()
            self._asleep = False
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        await self._on_workers("groupwise_receive")
        self._updates += 1
        self.version = version
        await self._llm.resume_generation()
        self._whole.set()

    def close(self) -> None:
        self._llm.shutdown()
