"""The ways in which weights can get from the learner to the samplers. Importing this does not import torch.

To add one, subclass `WeightTransport` and list an instance in `TRANSPORTS`. A transport only moves buckets of bytes:
`Channel` fills and unpacks them, checks that every tensor is sent, and keeps the deadlines.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

from groupwise.config.planned import PlannedRolloutConfig

if TYPE_CHECKING:
    from torch import Tensor, device

    from groupwise.weight_sync.protocol import BroadcastSpec


class Link(Protocol):
    """One member's connection to the other members of a transfer."""

    device: "device"  # where its buckets must be

    def start(self, bucket: "Tensor") -> Any:
        """Begins to send the bucket or, on a receiver, to fill it. The result has `is_completed` and `wait`."""

    def abort(self, pending: Any = None) -> None:
        """Gives up without blocking. `pending` is an unfinished result of `start`. Any thread may call this."""


class WeightTransport(ABC):
    """How weights get from the learner to the samplers. An instance is sent to every member, and holds no state."""

    shares_device = False  # whether samplers must sleep while the learner works

    @abstractmethod
    def serves(self, rollout: PlannedRolloutConfig) -> bool:
        """Whether it can be used with this layout."""

    @abstractmethod
    def medium(self, device: str) -> str:
        """What the weights travel over, for messages."""

    @abstractmethod
    def connect(self, spec: "BroadcastSpec", store: Any, rank: int, device: "device") -> Link:
        """Every member calls this at the same time, and they find each other through the store."""

    def senders(self, learner_ranks: int) -> int:
        """How many of the learner's ranks send. They are the first members, and the samplers' devices follow."""
        return 1


class Broadcast(WeightTransport):
    """Rank 0 broadcasts to samplers on other devices: over NCCL, or over gloo on a CPU."""

    def serves(self, rollout: PlannedRolloutConfig) -> bool:
        return not rollout.colocate

    def medium(self, device: str) -> str:
        return "NCCL" if device == "cuda" else "gloo"

    def connect(self, spec: "BroadcastSpec", store: Any, rank: int, device: "device") -> Link:
        from groupwise.weight_sync.links import GlooLink, NcclLink

        return NcclLink(spec, store, rank, device) if device.type == "cuda" else GlooLink(spec, store, rank)


class SameDevice(WeightTransport):
    """Each rank hands the weights to the sampler that it takes turns with. They never leave the device."""

    shares_device = True

    def serves(self, rollout: PlannedRolloutConfig) -> bool:
        return rollout.colocate

    def medium(self, device: str) -> str:
        return "CUDA IPC" if device == "cuda" else "shared memory"

    def connect(self, spec: "BroadcastSpec", store: Any, rank: int, device: "device") -> Link:
        from groupwise.weight_sync.neighbour import NeighbourLink

        return NeighbourLink(spec, store, rank, device)

    def senders(self, learner_ranks: int) -> int:
        return learner_ranks


TRANSPORTS: list[WeightTransport] = [Broadcast(), SameDevice()]


def choose_transport(rollout: PlannedRolloutConfig) -> WeightTransport:
    """The first of `TRANSPORTS` that serves the layout."""
    return next(transport for transport in TRANSPORTS if transport.serves(rollout))
