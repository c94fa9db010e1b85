"""The embedded engine: transformers' own `generate`, in batches, on a thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from groupwise.config.schema import Config, Sampling
from groupwise.errors import RunError
from groupwise.models import load_model
from groupwise.records import Request, Rollout, TokenIds
from groupwise.rollout.engine import Decoder, SamplingError
from groupwise.transfer import BroadcastError, Invitation
from groupwise.wire import Channel, check_manifest


@dataclass(frozen=True)
class _Job:
    request: Request
    wave: int  # which call of `generate` it came with
    result: Future[Rollout]


class _Batch:
    """The state of one call of `model.generate`. Each row draws from its own seed, whatever its neighbours."""

    def __init__(self, jobs: list[_Job], sampling: Sampling, decoder: Decoder, version: int) -> None:
        self._open = {}
        seeds: list[int] = []
        for job in jobs:
            self._open[range(len(seeds), len(seeds) + len(job.request.seeds))] = job
            seeds += job.request.seeds
        self._decoder = decoder
        self._version = version
        self._limit = sampling.max_new_tokens
        self._temperature = jobs[0].request.temperature
        self._uniforms = torch.from_numpy(np.stack([np.random.default_rng(seed).random(self._limit) for seed in seeds]))
        self._tokens: list[list[int]] = [[] for _ in seeds]
        self._logprobs: list[list[float]] = [[] for _ in seeds]
        self._position = 0
        self.done = [False] * len(seeds)
        self._shaping = transformers.LogitsProcessorList()
        if sampling.repetition_penalty != 1:
            self._shaping.append(transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
        if self._temperature not in (0, 1):
            self._shaping.append(transformers.TemperatureLogitsWarper(self._temperature))
        if self._temperature and sampling.top_k:
            self._shaping.append(transformers.TopKLogitsWarper(sampling.top_k))
        if self._temperature and sampling.top_p < 1:
            self._shaping.append(transformers.TopPLogitsWarper(sampling.top_p))

    def choose(self, input_ids: Any, scores: Any) -> Tensor:
        """A logits processor that samples, and leaves greedy `generate` no other choice."""
        live = [row for row, done in enumerate(self.done) if not done]
        logprobs = self._shaping(input_ids[live], scores[live]).log_softmax(-1)
        if self._temperature:
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
            draws = self._uniforms[live, self._position, None].to(scores.device) * cumulative[:, -1:]
            chosen = torch.searchsorted(cumulative, draws, right=True).clamp_(max=scores.shape[1] - 1)
        else:
            chosen = logprobs.argmax(-1, keepdim=True)
        self._position += 1
        for row, token, logprob in zip(
            live, chosen[:, 0].tolist(), logprobs.gather(1, chosen)[:, 0].tolist(), strict=True
        ):
            self._tokens[row].append(token)
            self._logprobs[row].append(logprob)
            self.done[row] = self._position == self._limit or self._decoder.ends(self._tokens[row])
        self._deliver()
        forced: Tensor = torch.zeros_like(scores)
        forced[live, chosen[:, 0]] = 1.0
        return forced

    def _deliver(self) -> None:
        """A group leaves as soon as it is whole, while the rest of the batch goes on."""
        for rows, job in list(self._open.items()):
            if job.result.cancelled():
                self.done[rows.start : rows.stop] = [True] * len(rows)
            if all(self.done[rows.start : rows.stop]):
                del self._open[rows]
                with suppress(InvalidStateError):  # cancelled
                    try:
                        completions = tuple(self._decoder.completion(self._tokens[r], self._logprobs[r]) for r in rows)
                        job.result.set_result(Rollout(job.request, completions, self._version))
                    except SamplingError as error:
                        job.result.set_exception(error)


def _common_start(prompts: list[TokenIds]) -> int:
    """How many tokens all prompts begin with, such as a system prompt's. Each keeps at least two of its own."""
    starts = np.stack([ids[: max(min(map(len, prompts)) - 2, 0)] for ids in prompts])
    return int((starts == starts[0]).all(0).cumprod().sum()) if len(prompts) > 1 else 0


def _allows_gaps(config: Any) -> bool:
    """Whether padding may stand inside a row: windows, chunks and convolutions would count it as distance."""
    layers = getattr(config, "layer_types", None)
    local = set(layers) != {"full_attention"} if layers else getattr(config, "sliding_window", None)
    return bool(getattr(config, "rope_parameters", None)) and not local and not getattr(config, "alibi", False)


class TransformersEngine:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._decoder = Decoder(config)
        self._device = torch.device("cuda", 0) if config.device == "cuda" else torch.device("cpu")
        self._model = load_model(config.model).to(self._device)
        self._model.generation_config = transformers.GenerationConfig()  # the checkpoint's must have no say
        self._shapes = {name: each.shape for name, each in self._model.named_parameters()}
        self._channel: Channel | None = None
        self._version = self._waves = self._progress = 0
        self._failure: BaseException | None = None
        self._waiting: deque[_Job] = deque()
        self._arrival = threading.Condition()
        self._closed = False
        self._model_lock = threading.Lock()
        self._whole = threading.Event()  # clear from the start of an update until one has succeeded
        self._whole.set()
        threading.Thread(target=self._serve, daemon=True).start()

    def progress(self) -> int:
        if self._failure is not None:
            raise self._failure
        return self._progress

    def generate(self, requests: Sequence[Request]) -> list[asyncio.Future[Rollout]]:
        self._waves += 1
        jobs = [_Job(request, self._waves, Future()) for request in requests]
        with self._arrival:
            self._waiting += jobs
            self._arrival.notify()
        return [asyncio.wrap_future(job.result) for job in jobs]

    def _next_jobs(self) -> list[_Job]:
        # A synchronous run never mixes waves, so its batches, and with them its rounding, do not depend on timing.
        mix = self._config.staleness_bound > 0
        with self._arrival:
            self._arrival.wait_for(lambda: self._waiting or self._closed)
            if self._closed:
                return []
            jobs = [self._waiting.popleft()]
            room = self._config.rollout.max_sequences - len(jobs[0].request.seeds)
            while self._waiting and (mix or self._waiting[0].wave == jobs[0].wave):
                request = self._waiting[0].request
                room -= len(request.seeds)
                if room < 0 or request.temperature != jobs[0].request.temperature:
                    break
                jobs.append(self._waiting.popleft())
            return jobs

    def _serve(self) -> None:
        while jobs := self._next_jobs():
            self._take_model()
            try:
                if wanted := [job for job in jobs if not job.result.cancelled()]:
                    self._sample(wanted)
            except Exception as error:
                self._failure = error
                if "out of memory" in str(error) or "can't allocate memory" in str(error):
                    self._failure = RunError("the sampler ran out of memory; lower rollout.max_sequences")
                for job in jobs:
                    with suppress(InvalidStateError):
                        job.result.set_exception(self._failure)
            finally:
                self._model_lock.release()

    def _take_model(self) -> None:
        while True:
            self._whole.wait()
            self._model_lock.acquire()
            if self._whole.is_set():
                return
            self._model_lock.release()

    @torch.inference_mode()
    def _sample(self, jobs: list[_Job]) -> None:
        batch = _Batch(jobs, self._config.sampling, self._decoder, self._version)
        prompts = [job.request.prompt.token_ids for job in jobs]
        width = max(map(len, prompts))
        common = _common_start(prompts) if _allows_gaps(self._model.config) else 0
        # Padding follows the common start. It repeats a token, so that the repetition penalty sees no new one.
        padded = np.stack([np.insert(ids, common, np.full(width - len(ids), ids[0])) for ids in prompts])
        input_ids = torch.from_numpy(padded).to(self._device, torch.long)
        masks = [[1] * common + [0] * (width - len(ids)) + [1] * (len(ids) - common) for ids in prompts]
        mask = torch.tensor(masks, device=self._device)
        rows = torch.tensor([i for i, job in enumerate(jobs) for _ in job.request.seeds], device=self._device)

        def at_token_boundary(*_: Any, **__: Any) -> Tensor:
            self._progress += 1
            self._model_lock.release()
            self._take_model()
            return torch.tensor(batch.done, device=self._device)

        self._model.generate(
            input_ids=input_ids[rows],
            attention_mask=mask[rows],
            generation_config=transformers.GenerationConfig(max_new_tokens=self._config.sampling.max_new_tokens),
            logits_processor=transformers.LogitsProcessorList([batch.choose]),
            stopping_criteria=transformers.StoppingCriteriaList([at_token_boundary]),
            **self._prefill(input_ids[:, :-1], mask[:, :-1], common, rows),
        )

    def _prefill(self, input_ids: Tensor, mask: Tensor, common: int, rows: Tensor) -> dict[str, Any]:
        """Computes the common start once and the rest of each prompt once; each completion gets a copy."""
        if input_ids.shape[1] == 0 or self._model._is_stateful:
            return {}
        positions, cache = (mask.cumsum(1) - 1).clamp(min=0), None
        if common:
            cache = self._model.base_model(input_ids=input_ids[:1, :common], use_cache=True).past_key_values
            cache.reorder_cache(rows.new_zeros(len(input_ids)))
        cache = self._model.base_model(
            input_ids=input_ids[:, common:],
            attention_mask=mask,
            position_ids=positions[:, common:],
            past_key_values=cache,
            use_cache=True,
        ).past_key_values
        cache.reorder_cache(rows)
        return {"past_key_values": cache}

    async def join(self, invitation: Invitation, first_rank: int) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None
        check_manifest(invitation.manifest, self._shapes)
        self._channel = await asyncio.to_thread(Channel, invitation, first_rank, self._device)

    async def sleep(self) -> None:
        await asyncio.to_thread(self._sleep)

    def _sleep(self) -> None:
        self._whole.clear()
        with self._model_lock:
            for parameter in self._model.parameters():
                parameter.data = parameter.new_empty(0)
        torch.cuda.empty_cache()

    async def receive(self, version: int) -> None:
        await asyncio.to_thread(self._receive, version)

    def _receive(self, version: int) -> None:
        if self._channel is None:
            raise BroadcastError("there is no broadcast group")
        self._whole.clear()
        with self._model_lock:
            parameters = dict(self._model.named_parameters())
            for name, tensor in self._channel.receive():
                if parameters[name].shape != tensor.shape:  # asleep
                    parameters[name].data = parameters[name].new_empty(tensor.shape)
                parameters[name].data.copy_(tensor)
                self._progress += 1
            self._version = version
        self._whole.set()

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        with self._arrival:
            self._closed = True
            self._arrival.notify()
