"""The memory of one learner GPU, in bytes: measured activations, and what DeepSpeed holds at each ZeRO stage."""

from collections.abc import Iterator
from dataclasses import dataclass

from groupwise.config.planned import PlannedConfig
from groupwise.learner.backend.zero_buffers import PREFETCH, REDUCE_BUCKET, STEP_GROUP
from groupwise.services.planning.hardware import GIB
from groupwise.services.planning.model_profile import ModelProfile

RUNTIME = 3 * GIB // 2  # CUDA's context and NCCL's buffers, which are no tensors; assumed, and not measured
_BLAS_WORKSPACES = 2 * 33 * 2**20  # torch allocates them for the threads of the forward and the backward pass
_TUNING_BYTES = 2**26  # Inductor flushes the L2 cache with a buffer of its size, 50 MiB on an H100, to time a kernel
_BYTES_PER_TOKEN = 64  # of the ids, positions and log-probs of a whole step, which are on the GPU throughout
_ALL_REDUCE_BUCKET = 5 * 10**8  # DeepSpeed's, at stage 0


@dataclass(frozen=True)
class LearnerMemory:
    """The planned memory of one learner GPU, in bytes."""

    state: int  # weights, optimizer, reference and teacher, which stay between steps
    waiting: int  # the most between steps, when it writes a checkpoint or sends weights
    tensors: int  # the most at any time
    runtime: int

    @property
    def total(self) -> int:
        return self.tensors + self.runtime

    def holds(self, peak_bytes: float) -> bool:
        """Whether a real peak is as planned. cuDNN's workspaces are part of the runtime, and count as tensors."""
        return peak_bytes <= self.tensors + self.runtime / 3


class _RankMemory:
    def __init__(self, config: PlannedConfig, model: ModelProfile) -> None:
        self._config, self._model = config, model
        dims = config.learner.parallel_dims()
        self._ranks, self._stage, self._sharded = dims.world_size, dims.zero_stage, dims.shards_weights
        self._offloaded = config.learner.offload_optimizer
        self._shard = 4 * model.trained / (self._ranks if self._stage else 1)  # of the trained weights, in float32
        self._two_largest = 4 * (model.largest_trained + min(model.largest_trained, model.largest_layer))
        self._copies = model.copies(config)
        self._keeps_gradients = self._sharded or (self._stage == 1 and model.width == 2)

    def _weights(self, model: ModelProfile) -> float:
        return model.width * model.parameters / (self._ranks if self._sharded else 1)

    def _gradients(self) -> float:
        model = self._model
        if self._sharded:
            return 0 if self._offloaded else self._shard
        if self._stage == 2 and model.width == 2:
            return self._shard  # even with offloading, until the update
        # In float32, a rank keeps the whole gradient of every weight that reaches into its shard.
        own = min(self._shard + self._two_largest, 4 * model.trained) if self._stage and not self._offloaded else 0
        return own if self._stage == 2 else 4 * model.trained + (own if model.width == 4 else 0)

    def state(self) -> float:
        copies = 0 if self._config.learner.offload_reference else sum(map(self._weights, self._copies))
        if self._offloaded:
            optimizer = self._model.width * self._model.largest_trained if self._stage == 2 else 0.0
        else:
            optimizer = self._shard * (3 if self._stage else 2)  # two moments, and above stage 0 a master copy
        bucket = 4 * REDUCE_BUCKET if self._sharded else 0
        workspaces = _BLAS_WORKSPACES if self._config.device == "cuda" else 0
        gradients = self._gradients() if self._keeps_gradients else 0
        return self._weights(self._model) + copies + optimizer + bucket + workspaces + gradients

    def waiting(self) -> float:
        model, bucket = self._model, self._config.learner.bucket_mb * 2**20
        message = max(model.width * model.largest, bucket)
        sending = (4 if self._sharded else 3) * message  # gathered, and in the two buckets that are under way
        return self.state() + max(sending, self._two_largest)

    def _gathered(self, *, in_head: bool = False) -> float:
        """ZeRO-3 gathers ahead, into a buffer that it then copies. Without recomputation, experts stay gathered."""
        if not self._sharded:
            return 0
        model = self._model
        kept = model.outside_linear_layers
        if self._config.learner.gradient_checkpointing:
            kept = min(kept, model.largest_layer)
        return model.width * ((1 if in_head else 2) * (model.largest + PREFETCH) + kept)

    def peaks(self) -> Iterator[float]:
        """Of each phase, the cheapest to work out first."""
        config, model, stage = self._config, self._model, self._stage
        yield self.waiting()
        stepping = self.state() + (0 if self._keeps_gradients else self._gradients())
        if stage in (1, 2) and not self._keeps_gradients:
            stepping += 4 * REDUCE_BUCKET
        sampled = config.train.prompts_per_step * config.sampling.group_size * model.longest_sequence(config)
        stepping += _BYTES_PER_TOKEN * sampled * (split := config.learner.sequence_parallel) / self._ranks
        if stage == 3 and not self._offloaded:
            yield stepping + 4 * (STEP_GROUP + model.largest_trained / self._ranks)
        elif stage == 0:
            yield stepping + 4 * min(model.trained, _ALL_REDUCE_BUCKET + model.largest_trained)

        recompute = config.learner.gradient_checkpointing
        for batch in model.fullest_batches(config):
            tower = model.tower_bytes_per_token * sum(group.prompt for group in batch)
            beside = stepping + _TUNING_BYTES + (tower / 8 if recompute else tower)  # a tower has 12 layers or more
            measured = model.activations(batch, recompute=recompute, split=split)
            copied = 4 + (model.width if stage >= 2 else 0)  # bytes for each element of a gradient that is reduced
            yield beside + self._gathered() + measured.layers.with_copies(copied)
            yield beside + self._gathered(in_head=True) + measured.head.with_copies(copied)
            visits = config.learner.offload_reference and stage != 3
            for copy in (copy for copy in self._copies if visits or copy is not model):
                forward = copy.activations(batch, backward=False, split=split)
                gathered = 2 * copy.width * (copy.largest + PREFETCH) if stage == 3 else 0
                weights = self._weights(copy) if visits else gathered
                yield beside + weights + max(forward.layers.peak, forward.head.peak)


def runtime_bytes(device: str) -> int:
    return RUNTIME if device == "cuda" else 0


def learner_memory(config: PlannedConfig, model: ModelProfile) -> LearnerMemory:
    rank = _RankMemory(config, model)
    return LearnerMemory(int(rank.state()), int(rank.waiting()), int(max(rank.peaks())), runtime_bytes(config.device))


def learner_fits(config: PlannedConfig, model: ModelProfile, room: float) -> bool:
    """Stops measuring at the first phase that does not fit."""
    return all(peak + runtime_bytes(config.device) <= room for peak in _RankMemory(config, model).peaks())
