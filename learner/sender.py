"""The learner's end of the weight broadcast."""

from collections import deque
from typing import Any

from groupwise.learner.learner import Learner
from groupwise.weight_sync.channel import Channel, abort, open_store
from groupwise.weight_sync.protocol import BroadcastError, BroadcastSpec


class Sender:
    """Rank 0 invites, connects and sends. The other ranks only call `send`, to take part in ZeRO-3's gathers."""

    def __init__(self, learner: Learner, rank: int, host: str) -> None:
        self._learner = learner
        self._rank = rank
        self._host = host
        self._store: Any = None
        self._channel: Channel | None = None

    def invite(self, receivers: int) -> BroadcastSpec:
        """Drops the present group and opens the store of a new one."""
        if self._channel is not None:
            self._channel.close()
            self._channel = None
        config = self._learner.config
        self._store, port = open_store(self._host, config.timeouts.broadcast)
        bucket_bytes = self._learner.bucket_bytes
        manifest, colocated = self._learner.manifest(), config.rollout.colocate
        return BroadcastSpec(
            self._host, port, receivers + 1, manifest, bucket_bytes, config.timeouts.broadcast, colocated
        )

    def connect(self, invitation: BroadcastSpec) -> None:
        self._channel = Channel(invitation, 0, self._learner.device, self._store)

    def send(self) -> None:
        weights = self._learner.weights()
        try:
            if self._rank == 0:
                if self._channel is None:
                    raise BroadcastError("there is no broadcast group")
                self._channel.send(weights)
        finally:
            deque(weights, maxlen=0)  # even after a failure: the other ranks are waiting in the remaining gathers

    def abort(self, reason: str) -> None:
        """May be called from another thread, while `connect` or `send` is waiting."""
        if self._store is not None:
            abort(self._store, reason)
        if (channel := self._channel) is not None:
            channel.interrupt()
