"""Choosing a weight transport, and adding one from outside."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from groupwise.learner.sender import Sender
from groupwise.weight_sync import transport
from groupwise.weight_sync.channel import Channel
from groupwise.weight_sync.protocol import TensorSpec
from tests.support.tiny import make_config


@pytest.mark.parametrize(("colocate", "media"), [(False, ["NCCL", "gloo"]), (True, ["CUDA IPC", "shared memory"])])
def test_roles_take_turns_exactly_when_they_are_colocated(colocate, media):
    chosen = transport.choose_transport(make_config(rollout={"colocate": colocate}).rollout)
    assert (chosen.shares_device, chosen.medium("cuda"), chosen.medium("cpu")) == (colocate, *media)


class StoreLink:
    device = torch.device("cpu")

    def __init__(self, store, pair, sends):
        self._store, self._key, self._sends = store, f"pair-{pair}", sends

    def start(self, bucket):
        self._key += "+"
        if self._sends:
            self._store.set(self._key, bucket.numpy().tobytes())
        else:
            bucket.copy_(torch.tensor(list(self._store.get(self._key))))
        return SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    def abort(self, pending=None):
        pass


class ToNeighbour(transport.WeightTransport):
    """Each rank hands its weights to one receiver."""

    def serves(self, rollout):
        return True

    def medium(self, device):
        return "the store"

    def senders(self, learner_ranks):
        return learner_ranks

    def connect(self, spec, store, rank, device):
        pairs = spec.size // 2
        return StoreLink(store, rank % pairs, sends=rank < pairs)


@pytest.mark.parametrize(("added", "source"), [([], [0, 0]), ([ToNeighbour()], [0, 1])], ids=["built in", "added"])
def test_one_class_and_one_entry_change_which_rank_each_receiver_hears(monkeypatch, added, source):
    monkeypatch.setattr(transport, "TRANSPORTS", [*added, *transport.TRANSPORTS])
    cpu, manifest = torch.device("cpu"), tuple(TensorSpec(name, (4,), "float32") for name in "ab")

    def learner(rank):
        return SimpleNamespace(
            config=make_config(learner={"workers": 2}),
            device=cpu,
            bucket_bytes=16,
            manifest=lambda: manifest,
            weights=lambda: iter([("a", torch.full((4,), rank)), ("b", torch.full((4,), 10 + rank))]),
        )

    def send(sender):
        sender.connect(spec)
        sender.send()

    def receive(rank):
        return [tensor.tolist() for _, tensor in Channel(spec, rank, cpu).receive()]

    senders = [Sender(learner(rank), rank, "127.0.0.1") for rank in range(2)]
    spec = senders[0].invite(2)
    with ThreadPoolExecutor(4) as threads:
        sent, received = threads.map(send, senders), threads.map(receive, range(spec.size - 2, spec.size))
        assert list(received) == [[[rank] * 4, [10 + rank] * 4] for rank in source]
        list(sent)
