"""The part of groupwise that runs inside vLLM's worker processes: it receives the weight broadcast."""

import itertools
import logging
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from groupwise.actor import die_with_parent
from groupwise.models import load_skeleton
from groupwise.rollout.engines.vllm.vllm_compat import reloading
from groupwise.transformers_compat import as_in_checkpoint
from groupwise.weight_sync.channel import Channel, NamedTensors, check_manifest
from groupwise.weight_sync.protocol import BroadcastError

logger = logging.getLogger(__name__)

Failure = tuple[str, str] | None


def _reported(work: Callable[[], None]) -> Failure:
    """vLLM's calls to its workers lose an exception's type, so it goes back as a value."""
    try:
        work()
    except Exception as error:
        logger.exception("weight transfer failed")
        return type(error).__name__, str(error)
    return None


def _checkpoint_named(skeleton: Any, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM reads a checkpoint's names and shapes, which differ from transformers' own for experts."""

    def layer(named: tuple[str, torch.Tensor]) -> str:
        match = re.match(r".*?\.\d+\.", named[0])
        return match[0] if match else named[0]

    for _, members in itertools.groupby(tensors, layer):
        yield from as_in_checkpoint(skeleton, dict(members)).items()


class WeightReceiver:
    """Mixed into vLLM's worker class, which provides the attributes declared here."""

    rank: int
    device: torch.device
    _groupwise_channel: Channel | None = None
    _groupwise_skeleton: Any = None

    def groupwise_join(self, settings: bytes, first_rank: int) -> Failure:
        def work() -> None:
            die_with_parent()
            invitation, model = pickle.loads(settings)
            if self._groupwise_channel is not None:
                self._groupwise_channel.close()
                self._groupwise_channel = None
            if self._groupwise_skeleton is None:
                self._groupwise_skeleton = load_skeleton(model)
            # vLLM itself only logs a layer that an update left out.
            check_manifest(invitation.manifest, {n: p.shape for n, p in self._groupwise_skeleton.named_parameters()})
            self._groupwise_channel = Channel(invitation, first_rank + self.rank, self.device)

        return _reported(work)

    def groupwise_receive(self) -> Failure:
        def work() -> None:
            if self._groupwise_channel is None:
                raise BroadcastError("there is no broadcast group")
            with reloading(self) as model:
                model.load_weights(_checkpoint_named(self._groupwise_skeleton, self._groupwise_channel.receive()))

        return _reported(work)
