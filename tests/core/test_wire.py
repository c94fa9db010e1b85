"""The broadcast, with members on threads: over gloo on a CPU, and over NCCL on GPUs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from groupwise.weight_sync.channel import Channel, check_manifest, open_store, plan_buckets
from groupwise.weight_sync.protocol import BroadcastError, BroadcastSpec, TensorSpec, WeightMismatchError
from groupwise.weight_sync.transport import Broadcast
from tests.support import devices
from tests.support.through_host import ThroughHost

pytestmark = pytest.mark.device

TENSORS = {
    "odd": torch.arange(3.0).bfloat16(),
    "big": torch.rand(40, 7),
    "wide": torch.rand(5).double(),
    "one": torch.tensor(2.0),
}
MANIFEST = tuple(TensorSpec(name, tuple(t.shape), str(t.dtype).removeprefix("torch.")) for name, t in TENSORS.items())


def group(pool, size, timeout=10.0, present=None, bucket=100):
    store, port = open_store("127.0.0.1", timeout)
    through_host = devices.too_few_gpus_for(size)
    invitation = BroadcastSpec(
        "127.0.0.1", port, size, MANIFEST, bucket, timeout, ThroughHost() if through_host else Broadcast()
    )

    def member(rank):
        device = devices.device(rank if devices.chosen() == "cuda" and not through_host else 0)
        return Channel(invitation, rank, device, None if rank else store)

    return list(pool.map(member, range(present or size)))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def test_every_receiver_gets_every_tensor_of_every_update(pool):
    sender, *receivers = group(pool, 4)
    kept = []
    for factor in (1, 3):
        received = pool.map(lambda channel: dict(channel.receive()), receivers)
        sender.send((name, tensor * factor) for name, tensor in TENSORS.items())
        kept += [(factor, each) for each in received]
    for factor, tensors in kept:  # the first update's tensors are still whole
        assert {each.device.type for each in tensors.values()} == {devices.kind()}
        expected = {name: tensor * factor for name, tensor in TENSORS.items()}
        torch.testing.assert_close(tensors, expected, atol=0, rtol=0, check_device=False)


@pytest.mark.only_on("emulated")
def test_only_the_broadcasts_own_group_is_made_without_nccls_watchdog(pool, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    [alone] = group(pool, 1)
    assert set(alone._link._group.settings.items()) >= {
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"),
        ("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0"),
    }
    assert {name: value for name, value in os.environ.items() if name.startswith("TORCH_NCCL")} == {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"
    }


def test_buckets_keep_to_their_limit_unless_one_tensor_is_larger():
    assert [(size, len(slots)) for size, slots in plan_buckets(MANIFEST, 100)] == [(16, 1), (1120, 1), (64, 2)]


def test_next_bucket_travels_while_the_receiver_loads_the_last(pool):
    sender, receiver = group(pool, 2)
    sending, update = pool.submit(sender.send, TENSORS.items()), receiver.receive()
    assert [next(update)[0] for _ in range(2)] == list(TENSORS)[:2]
    sending.result(5)  # all three are sent, though the caller is still at the second
    assert [name for name, _ in update] == list(TENSORS)[2:]


def test_absent_member_ends_the_wait_with_its_name(pool):
    with pytest.raises(BroadcastError, match="every member to join"):
        group(pool, 3, timeout=0.5, present=2)


def test_silent_receiver_meets_the_deadline(pool):
    sender, _silent = group(pool, 2, timeout=0.5)
    with pytest.raises(BroadcastError, match=r"waited 0\.5 s for a bucket of weights \(timeouts\.broadcast\)"):
        sender.send(TENSORS.items())


def test_receiver_meets_the_deadline_although_the_store_has_gone_silent(pool):
    class Silent:
        def __getattr__(self, name):
            return lambda *args: released.wait()

    released, (_sender, receiver) = threading.Event(), group(pool, 2, timeout=0.5)
    receiver._store = Silent()
    try:
        with pytest.raises(BroadcastError, match=r"waited 0\.5 s for a bucket"):
            pool.submit(dict, receiver.receive()).result(10)
    finally:
        released.set()


def test_failing_receiver_releases_the_others_and_a_new_group_works(pool):
    sender, failing, sound = group(pool, 3, timeout=30, bucket=1)  # it fails with two of four still to ask for
    waiting = pool.submit(lambda: dict(sound.receive()))
    update = failing.receive()
    pool.submit(lambda: (next(update), update.throw(ValueError("no room for it"))))
    with pytest.raises(BroadcastError):
        sender.send(TENSORS.items())
    with pytest.raises(BroadcastError):
        waiting.result(10)

    sender, receiver = group(pool, 2)
    received = pool.submit(lambda: dict(receiver.receive()))
    sender.send(TENSORS.items())
    assert received.result().keys() == TENSORS.keys()


def test_sender_that_skips_a_tensor_is_stopped(pool):
    sender, receiver = group(pool, 2)
    received = pool.submit(lambda: dict(receiver.receive()))
    with pytest.raises(WeightMismatchError, match="big was due"):
        sender.send(each for each in TENSORS.items() if each[0] != "big")
    with pytest.raises(BroadcastError):
        received.result()


def test_wrong_shape_is_named():
    with pytest.raises(WeightMismatchError, match=r"big has shape \(40, 7\), not \(0,\)"):
        check_manifest(MANIFEST, {name: (0,) if name == "big" else t.shape for name, t in TENSORS.items()})
