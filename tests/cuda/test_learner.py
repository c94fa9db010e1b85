"""The learner's GPU kernels and DeepSpeed's CUDA code: what is compiled, what is allocated, and when the host waits."""

import re

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.profiler import ProfilerActivity, profile

from groupwise.learner.learner import Learner
from groupwise.learner.model.head import ChunkedHead, LogitTransform, tokens_in_a_chunk
from groupwise.learner.step import train_on_groups
from tests.support import stand_in
from tests.support.ranks import probe_config
from tests.support.tiny import make_batch

pytestmark = [pytest.mark.only_on("stand-in", "cuda"), pytest.mark.usefixtures("one_rank")]

BFLOAT16 = {"model": {"dtype": "bfloat16"}}


@pytest.mark.only_on("stand-in")
@pytest.mark.parametrize("kind", ["grpo", "online_dpo"])
def test_host_never_waits_for_the_gpu_within_a_micro_batch(model, monkeypatch, kind):
    settings = BFLOAT16 | {"objective": {"type": kind}, "learner": {"zero_stage": 1, "micro_batch_tokens": 30}}
    config = probe_config(model, **settings)
    learner, waits = Learner(config), []
    assert (learner.paths.fused, learner.paths.chunked, learner.notices) == (True, True, ())
    for _ in range(3):  # DeepSpeed's throughput timer would start now
        train_on_groups(learner, make_batch(config)[:1])
    accumulate = learner._accumulate

    def counting(*args):
        before, sums = stand_in.host_waits(), accumulate(*args)
        waits.append(stand_in.host_waits() - before)
        return sums

    monkeypatch.setattr(learner, "_accumulate", counting)
    before = stand_in.host_waits()
    train_on_groups(learner, make_batch(config))
    assert (len(waits) > 1, set(waits), stand_in.host_waits() > before) == (True, {0}, True)


@pytest.mark.parametrize("settings", [{}, {"head": "plain"}], ids=str)
def test_peak_memory_does_not_grow_with_the_number_of_micro_batches(models, settings):
    """Gemma 2's soft cap needs masks, whose size is the square of a sequence's."""
    config = probe_config(models("gemma2"), learner=settings | {"micro_batch_tokens": 1, "kernels": "plain"})
    learner, peaks = Learner(config), []
    for groups in (1, 1, 4):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train_on_groups(learner, make_batch(config, [(100, (200, 200), (0.0, 1.0))] * groups))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] < 1.03 * peaks[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"learner": {"zero_stage": 3, "gradient_checkpointing": True}, "objective": {"kl_coef": 0.1}},
        {"learner": {"zero_stage": 1, "packing": "plain"}, "lora": {"rank": 4}, "sampling": {"top_p": 0.9}},
    ],
    ids=["ZeRO-3", "padded LoRA"],
)
def test_nothing_is_compiled_after_the_first_of_30_steps(model, settings):
    config, generator = probe_config(model, **BFLOAT16, **settings), np.random.default_rng(0)
    learner, graphs = Learner(config), []
    # One token, and as many as a tensor is wide, are what torch would specialise on.
    awkward = [(9, 5), (1, 1), (1, 2), (2, 32), (56, 101), (2, 128), (2, 256)]
    for prompt, completion in awkward + generator.integers(1, 500, (23, 2)).tolist():
        train_on_groups(learner, make_batch(config, [(prompt, (completion, completion), (0.0, 1.0))]))
        graphs.append(counters["stats"]["unique_graphs"])
    assert (len(graphs), learner.notices, graphs[0] >= 10) == (30, (), True)
    assert graphs[-1] == graphs[0]


def test_head_reads_its_logits_twice_forward_and_once_backward_and_keeps_no_float32_copy():
    vocabulary = 151_936
    rows = tokens_in_a_chunk(vocabulary)
    linear = torch.nn.Linear(64, vocabulary, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    head = ChunkedHead(linear, LogitTransform(1.0, None, 0.7))

    def both_passes(tokens):
        hidden = torch.zeros(tokens, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        head(hidden, torch.zeros(tokens, dtype=torch.long, device="cuda")).logprobs.sum().backward()

    _, sources = run_and_get_code(both_passes, 17)  # as few as the self-check has
    assert [len(re.findall(rf"tl\.load\(in_ptr\d \+ \((r0_1 \+ {vocabulary}\*x0|x2)\)", s)) for s in sources] == [2, 1]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both_passes(5 * rows)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * (2 * rows * vocabulary)


@pytest.mark.parametrize("packing", ["plain", "auto"], ids=["padded", "blocks"])
def test_attention_does_not_take_cudnn_which_plans_for_each_shape(model, monkeypatch, packing):
    monkeypatch.setattr("groupwise.learner.model.attention.can_fuse", lambda *_: False)
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    config = probe_config(model, **BFLOAT16, learner={"zero_stage": 1, "packing": packing})
    learner = Learner(config)
    with profile(activities=[ProfilerActivity.CPU]) as run:
        train_on_groups(learner, make_batch(config, [(300, (200, 9), (0.0, 1.0))]))
    kernels = {each.name for each in run.events() if re.search("_(cudnn|flash|efficient)_attention", each.name)}
    assert (bool(kernels), [each for each in kernels if "cudnn" in each], learner.notices) == (True, [], ())
