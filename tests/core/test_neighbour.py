"""Handing weights to the sampler on the same device. The members are threads, which CUDA IPC would refuse."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from groupwise.weight_sync import neighbour
from groupwise.weight_sync.channel import Channel, open_store
from groupwise.weight_sync.protocol import BroadcastError, BroadcastSpec, TensorSpec
from groupwise.weight_sync.transport import SameDevice

TENSORS = {"odd": torch.arange(3.0), "over the limit": torch.rand(40, 7), "last": torch.rand(5)}
MANIFEST = tuple(TensorSpec(name, tuple(tensor.shape), "float32") for name, tensor in TENSORS.items())


@pytest.fixture
def pool():
    with ThreadPoolExecutor(6) as threads:
        yield threads


@pytest.fixture
def group(pool, monkeypatch):
    """Each letter is a member's place. A CPU's number, which torch ignores, stands for it."""
    monkeypatch.setattr(neighbour, "_place", lambda device: f"card {chr(device.index)}")

    def joined(senders, receivers):
        (store, port), places = open_store("127.0.0.1", 30), senders + receivers
        spec = BroadcastSpec("127.0.0.1", port, len(places), MANIFEST, 100, 30, SameDevice(), len(senders))

        def member(rank):
            return Channel(spec, rank, torch.device("cpu", ord(places[rank])), None if rank else store)

        return list(pool.map(member, range(len(places))))

    return joined


def send(pool, senders, update):
    return [
        pool.submit(sender.send, [(name, tensor + 10 * rank + update) for name, tensor in TENSORS.items()])
        for rank, sender in enumerate(senders)
    ]


@pytest.mark.parametrize(("senders", "receivers", "sources"), [("abc", "ca", [2, 0]), ("aab", "aba", [0, 2, 1])])
def test_each_sampler_hears_the_rank_on_its_own_device(pool, group, senders, receivers, sources):
    members, kept = group(senders, receivers), []
    for update in (1, 2):
        sending = send(pool, members[:3], update)
        kept += zip(pool.map(lambda channel: dict(channel.receive()), members[3:]), sources, [update] * 3, strict=False)
        for each in sending:
            each.result()
    for received, rank, update in kept:
        expected = {name: tensor + 10 * rank + update for name, tensor in TENSORS.items()}
        torch.testing.assert_close(received, expected, atol=0, rtol=0, check_device=False)


def test_sampler_on_a_device_without_a_rank_is_refused(group):
    with pytest.raises(BroadcastError, match="a sampler on card b has no learner rank beside it"):
        group("a", "b")


@pytest.mark.parametrize("dying", ["learner", "sampler"])
def test_end_of_one_process_releases_the_other_long_before_the_deadline(pool, group, dying):
    sender, receiver = group("a", "a")
    waiting = pool.submit(dict, receiver.receive()) if dying == "learner" else send(pool, [sender], 0)[0]
    (sender if dying == "learner" else receiver)._link._peer.close()
    with pytest.raises(BroadcastError, match=f"lost the {dying} beside it"):
        waiting.result(10)
