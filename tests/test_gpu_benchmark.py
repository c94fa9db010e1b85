"""`benchmarks.gpu`, as far as a CPU shows it cheaply."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import gpu
from benchmarks.gpu_bench import Bench, Card
from benchmarks.gpu_speed import CASES, Timing, against_target, as_asked, config_of
from benchmarks.trl_learner import TrlSide
from benchmarks.work import configure
from groupwise.learner.batching.rank_work import divide
from groupwise.records.summary import GroupSummary

H100 = Card("NVIDIA H100 80GB HBM3", 1, 80 * 10**9, True, 8e14)


@pytest.fixture
def bench(tmp_path):
    return Bench("cpu", H100, tmp_path)


def test_published_work_is_two_micro_batches_of_16384_inputs_that_are_all_in_the_loss():
    case = CASES["0.6B"]
    config = configure("unused", "cpu", learner={"micro_batch_tokens": case.budgets[0]}, **case.work.limits)
    [share] = divide(list(map(GroupSummary.of, case.work.batch(config))), config, 1, shared=True)
    [update] = share.minibatches
    assert [[part.tokens for part in parts] for parts in update.micro_batches] == [[16384], [16384]]
    assert update.tokens == 2 * 16384


def test_targets_are_shown_only_for_their_own_work_on_a_real_h100(bench):
    def verdicts(bench):
        timing = Timing([1.0], 17_000, 0.46, True)
        return [against_target(as_asked(case, bench), timing, bench) for case in CASES.values()]

    small, large, mfu = verdicts(bench)
    assert ("17,850: MISSED" in small, "9,345: met" in large, "45%: met" in mfu) == (True, True, True)
    for card in (replace(H100, computes=False), replace(H100, name="NVIDIA H200"), replace(H100, name="CPU")):
        assert verdicts(replace(bench, card=card)) == [None] * 3
    assert verdicts(replace(bench, shape="tiny")) == [None] * 3


def test_part_that_fails_or_hangs_is_reported_and_leaves_no_process(bench, capsys):
    started = []

    def leaves_a_process(bench):
        started.append(subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"]))
        raise ValueError("the cause")

    def hangs(bench):
        return subprocess.run([sys.executable, "-c", "import signal; signal.pause()"]).returncode == 0

    assert not gpu.attempt("first", leaves_a_process, bench, 60)
    assert started[0].wait(30) == -9
    assert not gpu.attempt("second", hangs, bench, 1)
    assert gpu.attempt("third", lambda bench: True, bench, 60)
    said = capsys.readouterr().out
    assert all(words in said for words in ("the cause", "first FAILED", "second has reached", "third passed"))


def test_trls_learner_takes_the_same_tokens(bench):
    """`steps` raises if TRL counts other tokens than it was given."""
    case = as_asked(CASES["4B"], bench := replace(bench, shape="tiny"))
    config = config_of(case, bench).with_values({"model.dtype": "float32"})
    assert len(TrlSide(config).steps(case.work, 2)) == 2
