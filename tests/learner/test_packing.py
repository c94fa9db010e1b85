import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from groupwise.learner.batching.layout import Layout, Segment
from groupwise.learner.batching.packing import lay_out
from groupwise.learner.model.attention_blocks import Blocks
from groupwise.records.datum import Datum
from tests.support.tiny import make_completion, planned

CPU = torch.device("cpu")
shapes = st.lists(
    st.tuples(st.integers(1, 40), st.lists(st.integers(1, 60), min_size=1, max_size=6)), min_size=1, max_size=6
)


def numbered(sizes):
    """Groups in which no token id occurs twice, and each completion's advantage is its first id."""
    ids = iter(range(1, 10**6))
    groups = []
    for prompt, lengths in sizes:
        completions = tuple(make_completion([next(ids) for _ in range(length)]) for length in lengths)
        advantages = tuple(float(each.token_ids[0]) for each in completions)
        groups.append(Datum(np.array([next(ids) for _ in range(prompt)], np.int32), completions, advantages))
    return groups


@given(shapes, st.integers(1, 300), st.integers(1, 5), st.booleans())
def test_every_token_is_predicted_once_from_its_own_context_within_the_budget(sizes, budget, ranks, shared):
    groups = numbered(sizes)
    expected = sorted(
        (int(token), int(before), len(group.prompt) - 1 + index, float(each.token_ids[0]))
        for group in groups
        for each in group.completions
        for index, (token, before) in enumerate(zip(each.token_ids, [group.prompt[-1], *each.token_ids], strict=False))
    )
    seen = []
    for pieces in (pieces for share in planned(groups, budget, ranks, shared=shared) for pieces in share):
        batch = lay_out(pieces, CPU, shared=shared)
        # Only a sequence that is over the budget by itself may exceed it; completions of one token add no input.
        assert (
            batch.input_ids.numel() <= budget or sum(len(c.token_ids) > 1 for p in pieces for c in p.completions) <= 1
        )
        assert not shared or batch.input_ids.all(), "shared packing has no padding"
        columns = (
            batch.targets,
            batch.input_ids.flatten()[batch.predictors],
            batch.position_ids.flatten()[batch.predictors],
            batch.advantages[batch.owners],
        )
        seen += zip(*(column.tolist() for column in columns), strict=True)
    assert sorted(seen) == expected


@given(shapes)
def test_prompt_is_computed_once_when_its_group_fits(sizes):
    [[pieces]] = planned(numbered(sizes), 10**6, 1, shared=True)
    expected = sum(prompt + sum(lengths) - len(lengths) for prompt, lengths in sizes)
    assert lay_out(pieces, CPU, shared=True).input_ids.shape == (1, expected)


@given(shapes, st.integers(2, 4))
def test_ranks_differ_by_at_most_one_piece(sizes, ranks):
    shares = [
        [piece.tokens for batch in share for piece in batch]
        for share in planned(numbered(sizes), 100, ranks, shared=True)
    ]
    assert max(map(sum, shares)) - min(map(sum, shares)) <= max(max(share, default=0) for share in shares)


def test_one_group_is_spread_over_idle_ranks():
    assert all(planned(numbered([(5, [30] * 4)]), 4096, 2, shared=True))


def test_attention_cost_follows_the_sequences_not_the_row():
    def pairs(groups):
        segments = []
        for start in range(0, groups * 500, 500):
            prompt = range(start, start + 100)
            segments += [
                Segment(range(0), prompt),
                *(Segment(prompt, range(at, at + 50)) for at in range(start + 100, start + 500, 50)),
            ]
        return sum(block.queries.numel() * block.keys.shape[1] for block in Blocks(Layout(segments, CPU), None).blocks)

    assert pairs(10) == 10 * pairs(1) == 10 * (100 * 100 + 8 * 50 * 150)


def test_mask_comes_from_lengths_and_never_from_token_values():
    piece = Datum(np.array([1, 0], np.int32), (make_completion([5, 0, 6, 2]), make_completion([2])), (1.0, -1.0))
    assert lay_out([piece], CPU, shared=True).targets.tolist() == [5, 0, 6, 2, 2]


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 1), min_size=1, max_size=30)] * 4), min_size=1, max_size=4))
def test_each_input_sees_exactly_its_own_context_when_starts_are_shared(groups):
    pieces = [
        Datum(np.array(prompt, np.int32), tuple(map(make_completion, rest)), (0.0,) * 3) for prompt, *rest in groups
    ]
    batch = lay_out(pieces, CPU, shared=True)
    ids = batch.input_ids[0].numpy()
    seen = {
        at: ids[segment.keys[: len(segment.prefix) + count]].tolist()
        for segment in batch.layout.segments
        for count, at in enumerate(segment.own, 1)
    }
    expected = [prompt + each[:count] for prompt, *rest in groups for each in rest for count in range(len(each))]
    assert [seen[at] for at in batch.predictors.tolist()] == expected
    assert batch.position_ids[0].tolist() == [len(seen[at]) - 1 for at in range(len(ids))]


def test_system_prompt_and_a_common_start_of_completions_are_computed_once():
    completions = tuple(make_completion([1, 2, 3, 4, own, 9]) for own in (5, 6))
    pieces = [Datum(np.array([*range(20), own], np.int32), completions, (0.0,) * 2) for own in (30, 31, 32)]
    assert lay_out(pieces, CPU, shared=True).input_ids.shape == (1, 20 + 3 * (1 + 4 + 2))
