"""What is handed to the GPU's kernels. Doubles stand in for them; `benchmarks.gpu` runs the real ones."""

import functools
import itertools

import pytest
import torch

from groupwise.learner import attention, attention_fused, head
from groupwise.learner.learner import Learner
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
    return learner.paths


@pytest.mark.parametrize(
    ("name", "shares_keys"),
    [("llama", True), ("qwen2", False), ("granite", True), ("gpt-oss", True), ("DeepSeek-V3", False)],
)
def test_ragged_layout_gives_the_plain_gradient(models, families, monkeypatch, name, shares_keys):
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)
    monkeypatch.setattr(attention_fused, "varlen_attn", kernel)
    monkeypatch.setattr(attention_fused, "_SHARES_KEYS", shares_keys)
    assert check_gradient(families(name) if name in FAMILIES else models(name)).fused


def test_kernel_that_fails_gives_way_to_blocks_with_a_notice(models, monkeypatch):
    monkeypatch.setattr(attention, "can_fuse", lambda *_: True)  # the real kernel has no CPU build
    paths = check_gradient(models())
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
    assert check_gradient(models(name), objective={"entropy_coef": entropy}).chunked
