"""The learner's end of a weight update."""

from collections import deque
from typing import Any

from groupwise.learner.learner import Learner
from groupwise.weight_sync.channel import Channel, abort, open_store
from groupwise.weight_sync.protocol import BroadcastError, BroadcastSpec
from groupwise.weight_sync.transport import choose_transport


class Sender:
    """Sends one rank's weights. A rank that the transport does not send from still takes part in ZeRO-3's gathers."""

    def __init__(self, learner: Learner, rank: int, host: str) -> None:
        self._learner, self._rank, self._host = learner, rank, host
        self._transport = choose_transport(learner.config.rollout)
        self._senders = self._transport.senders(learner.config.learner.workers)
        self._store: Any = None
        self._channel: Channel | None = None

    def _leave(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def invite(self, receivers: int) -> BroadcastSpec:
        """On rank 0: drops the present group and opens the store of a new one."""
        self._leave()
        learner, timeout = self._learner, self._learner.config.timeouts.broadcast
        self._store, port = open_store(self._host, timeout)
        size = self._senders + receivers
        return BroadcastSpec(
            self._host, port, size, learner.manifest(), learner.bucket_bytes, timeout, self._transport, self._senders
        )

    def connect(self, spec: BroadcastSpec) -> None:
        self._leave()
        if self._rank < self._senders:
            self._channel = Channel(spec, self._rank, self._learner.device, self._store)

    def send(self) -> None:
        weights = self._learner.weights()
        try:
            if self._rank < self._senders:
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
