"""The policy that KL is measured from."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from groupwise import lora
from groupwise.config.planned import PlannedConfig
from groupwise.learner import snapshots, zero
from groupwise.learner.packing import MicroBatch
from groupwise.learner.policy import Policy, share_prompts
from groupwise.learner.selfcheck import Paths
from groupwise.models import load_model


class WithoutAdapter:
    """Under LoRA the reference shares the base model, and so costs no memory."""

    def __init__(self, model: nn.Module, engine: zero.ZeroEngine) -> None:
        self._model, self._engine = model, engine

    def logprobs(self, batches: Sequence[MicroBatch]) -> Iterator[Tensor]:
        with lora.as_at_the_start(self._model):
            for batch in batches:
                yield self._engine(batch)[0]


class FrozenCopy:
    def __init__(self, config: PlannedConfig, paths: Paths, device: torch.device, saved: Path | None) -> None:
        """The base model, or the reference that a checkpoint has saved."""
        images = bool(config.data.image_column)
        self.model: Any = load_model(config.model, weights=zero.loads_weights(config), images=images)
        if paths.shared:
            share_prompts(self.model, fused=paths.fused)
        if saved and zero.loads_weights(config):
            snapshots.load_weights(self.model, snapshots.trained(self.model), saved, "reference")
        self._device = device
        self._in_host_memory = config.learner.offload_reference and config.learner.zero_stage != 3
        policy = Policy(self.model, config.sampling.temperature, chunked=paths.chunked, images=images)
        self._policy = zero.frozen(policy, config, device)

    def logprobs(self, batches: Sequence[MicroBatch]) -> Iterator[Tensor]:
        with self._on_device():
            for batch in batches:
                yield self._policy(batch)[0]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """The host keeps its copy, so nothing has to travel back."""
        held = [(each, each.data) for each in self.model.parameters() if self._in_host_memory]
        try:
            for parameter, value in held:
                parameter.data = value.to(self._device, non_blocking=True, copy=True)
            yield
        finally:
            for parameter, value in held:
                parameter.data = value
