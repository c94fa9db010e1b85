"""Packed kept sets, and reading them from vLLM's rows of top log-probs."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groupwise.records import KeptSets
from groupwise.rollout.engines.vllm.kept import LogprobReader

GEMMA_VOCABULARY = 262_144
IDS = st.integers(0, 600) | st.integers(0, GEMMA_VOCABULARY - 1)


@given(st.lists(st.lists(st.lists(IDS, min_size=1, unique=True), min_size=1), min_size=1, max_size=3))
def test_sets_come_back_the_same_after_packing_joining_and_pickling(turns):
    parts = [KeptSets.of([np.array(ids, np.int32) for ids in turn]) for turn in turns]
    kept = pickle.loads(pickle.dumps(KeptSets.joined([None, *parts])))
    sets = [sorted(ids) for turn in turns for ids in turn]
    for copy in (kept, KeptSets(kept.sizes, kept.ids)):
        assert (copy.sizes.dtype, copy.ids.dtype) == (np.int32, np.int32)
        assert copy.sizes.tolist() == [len(ids) for ids in sets]
        assert copy.ids.tolist() == [token for ids in sets for token in ids]


def test_largest_default_set_of_the_largest_vocabulary_takes_under_750_bytes():
    ids = np.linspace(0, GEMMA_VOCABULARY - 1, 528).astype(np.int32)
    assert len(pickle.dumps(KeptSets.of([ids] * 100))) < 100 * 750


@pytest.mark.parametrize(
    ("top", "ids", "chances", "kept", "chance"),
    [
        (3, [7, 9, 7, 2], [0.25, 0.75, 0.25, 0], [7, 9], 0.25),
        (2, [7, 9, 7, 2], [0.2, 0.6, 0.2, 0.2], [7, 9], 0.25),
        (2, [2, 9, 7], [0.1, 0.6, 0.1], [2, 7, 9], 0.125),
        (0, [7, 9, 7], [0.25, 0.75, 0.25], None, 0.25),
    ],
    ids=["whole set", "more ties than asked for", "sampled a tie that is not listed", "no set, in a wider batch"],
)
def test_logprob_is_over_the_set_that_is_reported(top, ids, chances, kept, chance):
    reader = LogprobReader(top)
    with np.errstate(divide="ignore"):
        reader.read(np.array(ids), np.log(np.array(chances, np.float32)))
    sets = reader.kept_sets()
    assert (sets and sets.ids.tolist()) == kept
    assert np.exp(reader.logprobs) == pytest.approx([chance])


def test_row_of_nans_raises_nothing_and_leaves_a_logprob_to_refuse():
    reader = LogprobReader(2)
    reader.read(np.array([0, 0, 1]), np.full(3, np.nan, np.float32))
    assert np.isnan(reader.logprobs).tolist() == [True]
