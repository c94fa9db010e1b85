"""The tokens and the arithmetic that a step is credited with, against torch's own count and counts made by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from groupwise.config.parallel_dims import ParallelDims
from groupwise.learner.backend.process_group import all_gather
from groupwise.learner.batching.packing import lay_out
from groupwise.learner.learner import Learner
from groupwise.learner.profiling.flops import ModelFlops, input_tokens
from groupwise.learner.profiling.peak_rates import peak_rate
from groupwise.learner.profiling.profiler import Profiler
from groupwise.learner.profiling.throughput import RankThroughput, StepMeter, throughput
from groupwise.learner.step import train_on_groups
from groupwise.models import lora
from groupwise.records.datum import Datum
from tests.support import reference
from tests.support.published import PUBLISHED
from tests.support.tiny import make_batch, make_completion, make_config

CPU = torch.device("cpu")


def laid_out(prompt, lengths, shared=True):
    """No two completions begin alike."""
    completions = tuple(make_completion(np.full(length, 10 + index)) for index, length in enumerate(lengths))
    return lay_out([Datum(np.ones(prompt, np.int32), completions, (1.0,) * len(lengths))], CPU, shared=shared)


def without_weights(kind, **settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))


def query_by_query(module, query, key, value, _mask, sliding_window=None, **_):
    """Multiplies each query with the keys that it sees and no others, so that torch counts no masked pair."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    outputs = []
    for at in range(query.shape[2]):
        seen = slice(max(at + 1 - sliding_window, 0) if sliding_window else 0, at + 1)
        outputs.append((query[:, :, at : at + 1] @ key[:, :, seen].mT).softmax(-1) @ value[:, :, seen])
    return torch.cat(outputs, 2).transpose(1, 2), None


AttentionInterface.register("query_by_query", query_by_query)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        *[("Qwen3", None), ("Qwen3", 4), ("Qwen3-MoE", None), ("Qwen3-MoE", 4)],
        *[("Mistral", None), ("gpt-oss", None), ("DeepSeek-V3", None)],
    ],
)
def test_flop_count_is_torchs_for_a_forward_and_a_backward_pass(families, name, rank):
    model, prompt, length = reference.load(families(name)), 9, 17
    model.set_attn_implementation("query_by_query")
    if rank:
        lora.add(model, make_config(lora={"rank": rank}))
        model.enable_input_require_grads()  # the usual count has the first layer's input gradient, as every other's
    batch = laid_out(prompt, [length])
    with FlopCounterMode(display=False) as counter:
        model(batch.input_ids, logits_to_keep=length, use_cache=False).logits.sum().backward()
    rotary = sum(sum(each.values()) for path, each in counter.get_flop_counts().items() if path.endswith("rotary_emb"))
    assert ModelFlops.of(model).count(batch) == counter.get_total_flops() - rotary


def test_shared_prompt_counts_once_a_padded_one_in_each_row_and_padding_never(models):
    flops = ModelFlops.of(reference.load(models("qwen2")))  # one layer has a window of 6
    lengths = (2, 11, 5)
    alone = sum(flops.count(laid_out(9, [length])) for length in lengths)
    prompt = flops.count(laid_out(9, [1])) - flops.per_loss_token
    padded, shared = laid_out(9, lengths, shared=False), laid_out(9, lengths)
    assert (input_tokens(padded), flops.count(padded)) == (3 * 9 + 15, alone)
    assert (input_tokens(shared), flops.count(shared)) == (9 + 15, alone - 2 * prompt)


def test_prime_rls_published_speed_comes_to_its_published_mfu():
    kind, sizes = PUBLISHED["Qwen3-0.6B"]
    flops = ModelFlops.of(without_weights(kind, **sizes)).count(laid_out(1, [16384]))
    work = RankThroughput(16384, flops, 16384 / 11896, peak_rate("NVIDIA H100 80GB HBM3", "bfloat16"))
    assert throughput([work], ParallelDims(2, 0))["learner/mfu"] == pytest.approx(0.1108, abs=1e-4)


def test_hybrid_has_attention_in_some_layers_and_an_unknown_kind_of_layer_has_no_count(families):
    assert ModelFlops.of(reference.load(families("Qwen3.5"))).windows == {None: 1}
    sizes = {"vocab_size": 8, "hidden_size": 32, "num_hidden_layers": 1}
    assert ModelFlops.of(without_weights("mamba", **sizes)) is None
    assert ModelFlops.of(without_weights("llama4_text", **sizes)) is None  # its attention is in chunks


SHAPES = [(9, (3, 7), (1.0, 0.0)), (4, (2, 11, 5), (0.0, 2.0, -1.0)), (13, (8, 3), (1.0, 1.0))]
TOKENS = (9 + 2 + 6) + (4 + 1 + 10 + 4)  # the last group is skipped


def work_of(config, shapes=SHAPES):
    learner = Learner(config)
    for _ in range(2):
        train_on_groups(learner, make_batch(config, shapes))
    return all_gather(learner.meter.work())


@pytest.mark.usefixtures("one_rank")
def test_step_counts_each_update_and_no_skipped_group_recomputation_or_pass_without_a_gradient(models):
    [once] = work_of(make_config(models()))
    learner = {"gradient_checkpointing": True, "zero_stage": 3}
    [thrice] = work_of(make_config(models(), learner=learner, objective={"minibatches": 3, "updates_per_batch": 9}))
    assert once.tokens == TOKENS
    # A mini-batch of nothing but a group with equal rewards is computed all the same.
    [skipped] = work_of(make_config(models()), SHAPES[2:])
    assert (thrice.tokens, thrice.flops) == (3 * (TOKENS + skipped.tokens), 3 * (once.flops + skipped.flops))


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("split", [1, 2], ids=["a filler pass", "split rows"])
def test_two_ranks_are_credited_with_the_work_of_one(models, two_ranks, split):
    learner = {"zero_stage": 2, "micro_batch_tokens": 1}  # five micro-batches
    [alone] = work_of(make_config(models(), learner=learner))
    config = make_config(models(), learner=learner | {"workers": 2, "sequence_parallel": split})
    ranks = [replace(rank, seconds=1.0, peak_rate=alone.flops) for rank in two_ranks.run(work_of, config)[0]]
    assert throughput(ranks, ParallelDims(2, 0, split)) == {
        "learner/tokens_per_second": alone.tokens,
        "learner/mfu": 0.5,
    }


def test_speed_is_over_the_slowest_rank_and_null_where_a_term_is_unknown():
    fast, slow = RankThroughput(30, 600, 1.0, 100.0), RankThroughput(10, 200, 4.0, 300.0)
    assert throughput([fast, slow], ParallelDims(2, 0)) == {"learner/tokens_per_second": 10, "learner/mfu": 0.5}
    for unknown in (replace(slow, peak_rate=None), replace(slow, flops=None)):
        assert throughput([fast, unknown], ParallelDims(2, 0)) == {"learner/tokens_per_second": 10, "learner/mfu": None}
    assert set(throughput([RankThroughput(0, 0, 0.1, 100.0)], ParallelDims(2, 0)).values()) == {None}


def test_time_of_the_updates_includes_the_wait_for_the_gpu_and_not_the_reference_pass(monkeypatch):
    clock, queued = [0.0], []
    monkeypatch.setattr("groupwise.learner.profiling.throughput.time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 PCIe")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: clock.insert(0, clock[0] + queued.pop()))
    meter = StepMeter(None, torch.device("cuda", 0), "bfloat16")
    for name, seconds in (("layout", 1), ("old_and_reference", 10), ("forward_backward", 100), ("optimizer", 1000)):
        with meter.phase(name):
            queued.append(seconds)
    assert meter.work() == RankThroughput(0, None, 1101, 756e12)


def test_profile_of_a_gpu_that_shows_no_kernel_is_kept_and_says_so(tmp_path):
    assert "no GPU activity" in Profiler("cuda").save(tmp_path / "trace.json.gz")
    assert (tmp_path / "trace.json.gz").exists()


@pytest.mark.parametrize(
    ("card", "teraflops"),
    {
        "H100 80GB HBM3": 989,
        "H100 NVL": 835,
        "H100 PCIe": 756,
        "H200": 989,
        "H200 NVL": 835,
        "H20": 148,
        "GH200 480GB": 989,
        "GB200": 2500,
        "A100-SXM4-80GB": 312,
        "A100 80GB PCIe": 312,
        "A10": 125,
        "L4": 121,
        **dict.fromkeys(("H100 80GB HBM3 MIG 3g.40gb", "GeForce RTX 4090 Laptop GPU", "A10G", "RTX A1000")),
    }.items(),
)
def test_card_is_told_from_those_of_a_like_name(card, teraflops):
    assert peak_rate(f"NVIDIA {card}", "bfloat16") == (teraflops and teraflops * 1e12)
    assert teraflops is None or peak_rate(f"NVIDIA {card}", "float32") < teraflops * 1e12 / 2
