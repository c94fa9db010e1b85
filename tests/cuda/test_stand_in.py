"""The stand-in cards are only worth having if they refuse what a GPU refuses."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import stand_in

pytestmark = pytest.mark.only_on("stand-in")

_held = []


def hold(gib):
    _held.append(torch.empty(gib * 2**30, dtype=torch.uint8, device="cuda:0"))


def join(path, name, rank, card):
    _held.append(dist.ProcessGroupNCCL(dist.PrefixStore(name, dist.FileStore(path)), rank, 2))
    torch.cuda.set_device(card)
    _held[-1].allreduce([torch.zeros(1, device="cuda")]).wait()


def reduce(size):
    """Whether it is done at once."""
    return _held[-1].allreduce([torch.zeros(size, device="cuda")]).is_completed()


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, stand_in.environment(tmp_path_factory.mktemp("cards"), 2)))
        yield [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in range(2)]


def test_ranks_wait_for_each_other_and_may_neither_disagree_nor_share_a_card(processes, tmp_path):
    def join_on(name, cards):
        joins = [
            each.submit(join, str(tmp_path / "store"), name, rank, cards[rank]) for rank, each in enumerate(processes)
        ]
        return [str(each.exception(120)) for each in joins]

    assert all("Duplicate GPU" in each for each in join_on("shared", (0, 0)))
    assert join_on("apart", (0, 1)) == ["None", "None"]
    assert [each.submit(reduce, 4).result() for each in processes] == [False, True]
    processes[0].submit(reduce, 4).result()
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all-reduce of 5 .* rank 0 all-reduce of 4"):
        processes[1].submit(reduce, 5).result()


def test_processes_share_a_cards_memory(processes):
    processes[0].submit(hold, 50).result()
    with pytest.raises(torch.OutOfMemoryError):
        processes[1].submit(hold, 30).result()
    processes[1].submit(hold, 27).result()


def test_values_are_zeros_and_reading_one_is_a_wait():
    before = stand_in.host_waits()
    assert torch.tensor([1.0, 2.0]).to("cuda", non_blocking=True).exp().tolist() == [0, 0]
    assert stand_in.host_waits() == before + 1
