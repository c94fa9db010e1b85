"""What is handed to the GPU's kernels. Doubles stand in for them; `benchmarks.gpu` runs the real ones."""

import collections
import functools
import itertools

import pytest
import torch

from groupwise.learner import attention, attention_fused, fusion, head, kernels
from groupwise.learner.inputs import filler
from groupwise.learner.learner import Learner
from groupwise.learner.packing import lay_out
from tests.support import reference
from tests.support.families import FAMILIES
from tests.support.ranks import probe_config, read_all
from tests.support.tiny import make_batch

pytestmark = pytest.mark.usefixtures("one_rank")


def kernel(query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size, **options):
    """As torch documents `varlen_attn`, with the last query of a sequence level with its last key."""
    assert (query_starts.dtype, query_starts[-1], key_starts[-1]) == (torch.int32, len(query), len(key))
    assert (most_queries, most_keys, window_size[1]) == (query_starts.diff().max(), key_starts.diff().max(), 0)
    assert options.get("enable_gqa") or query.shape[1] == key.shape[1]
    assert query.shape[-1] == value.shape[-1]
    outputs, sums = [], []
    for (q0, q1), (k0, k1) in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        behind = torch.arange(k1 - k0)[q0 - q1 :, None] - torch.arange(k1 - k0)
        seen = (behind >= 0) & (behind <= (window_size[0] if window_size[0] >= 0 else most_keys))
        parts = [each.transpose(0, 1) for each in (query[q0:q1], key[k0:k1], value[k0:k1])]
        output = torch.nn.functional.scaled_dot_product_attention(*parts, seen, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
        scores = scale * parts[0] @ parts[1].repeat_interleave(len(parts[0]) // len(parts[1]), 0).mT
        sums.append(scores.masked_fill(~seen, -torch.inf).logsumexp(-1).detach())
    return (torch.cat(outputs), torch.cat(sums, 1)) if "return_aux" in options else torch.cat(outputs)


def check_gradient(folder, **sections):
    config = probe_config(folder, **sections)
    learner = Learner(config, horizon=1)
    learner.step(make_batch(config))
    expected = reference.loss_and_gradient(reference.load(folder), make_batch(config), config)[1]
    reference.assert_same_tensors(read_all(learner, "exp_avg"), expected)
    return learner


@pytest.mark.parametrize(
    ("name", "shares_keys"),
    [("llama", True), ("qwen2", False), ("granite", True), ("gpt-oss", True), ("DeepSeek-V3", False)],
)
def test_ragged_layout_gives_the_plain_gradient(models, families, monkeypatch, name, shares_keys):
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)
    monkeypatch.setattr(attention_fused, "varlen_attn", kernel)
    monkeypatch.setattr(attention_fused, "_SHARES_KEYS", shares_keys)
    assert check_gradient(families(name) if name in FAMILIES else models(name)).paths.fused


def test_kernel_that_fails_gives_way_to_blocks_with_a_notice(models, monkeypatch):
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)  # the real kernel has no CPU build
    paths = check_gradient(models()).paths
    assert (paths.shared, paths.fused, "fused attention kernel cannot be used" in paths.notices[0]) == (
        True,
        False,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "entropy"), [("llama", 0.0), ("gemma2", 0.1)])
def test_head_is_traced_whole_and_gives_the_plain_gradient(models, monkeypatch, name, entropy):
    monkeypatch.setattr(head, "_FUSED_ON", ("cpu",))
    whole = functools.partial(torch.compile, dynamic=True, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(head, "_fused", functools.cache(whole))
    assert check_gradient(models(name), objective={"entropy_coef": entropy}).paths.chunked


@pytest.fixture
def kernels_run(monkeypatch):
    """Fuses on a CPU, and counts the calls of each kernel. Each must be traced whole."""
    calls = collections.Counter()

    def compiled(function):
        calls[function.__name__] += 1
        return traced(function)

    torch.compiler.reset()
    traced = functools.cache(functools.partial(torch.compile, dynamic=True, fullgraph=True, backend="eager"))
    monkeypatch.setattr(fusion, "_FUSED_ON", ("cpu",))
    monkeypatch.setattr(kernels, "_compiled", compiled)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stage", "norms"), [("Qwen3", 3, 4), ("Gemma 3, text only", 1, 6)])
def test_norms_rotary_embedding_and_gates_are_fused_and_give_the_plain_gradient(
    families, kernels_run, name, stage, norms
):
    learner = check_gradient(families(name), learner={"zero_stage": stage, "gradient_checkpointing": stage == 3})
    assert not learner.notices
    kernels_run.clear()
    with torch.no_grad():
        learner.engine(lay_out([filler()], learner.device, shared=True))
    assert kernels_run == {"rms_norm": 2 * norms + 1, "gated": 2, "apply_rotary_pos_emb": 2}


def test_kernel_that_computes_something_else_is_not_used(models, monkeypatch):
    monkeypatch.setattr(fusion, "_FUSED_ON", ("cpu",))
    monkeypatch.setattr(kernels, "_compiled", lambda function: function)
    monkeypatch.setattr(fusion, "gated", lambda gate, up, activation: (activation(up) * gate,))
    assert "self-check for LlamaMLP; the model's own code runs" in check_gradient(models()).notices[0]
