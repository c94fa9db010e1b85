import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from groupwise.algorithms.advantages import learning_signal, weighted_sum
from groupwise.config.objective import Objective
from tests.support.tiny import make_completion, make_config, make_group

GRPO, CENTRED = Objective(), Objective(advantage_scale="none")
numbers = st.integers(-(10**4), 10**4).map(lambda value: value / 100)
groups = st.lists(st.none() | numbers, min_size=1, max_size=12)


def group_advantages(rewards, objective):
    return objective.algorithm.advantages(rewards)


def test_each_group_has_its_own_baseline():
    assert group_advantages([1, 3], GRPO) == pytest.approx([-1 / (2**0.5 + 1e-4), 1 / (2**0.5 + 1e-4)])
    assert group_advantages([5], GRPO) == [0]
    assert group_advantages([1, 1], GRPO) + group_advantages([0, 0], GRPO) == [0] * 4


@given(st.floats(-1e6, 1e6), st.integers(2, 17), st.booleans())
def test_equal_rewards_give_exactly_zero(reward, size, leave_one_out):
    assert group_advantages([reward] * size, Objective(leave_one_out=leave_one_out)) == [0] * size


def test_rounding_in_a_weighted_sum_is_no_signal():
    assert group_advantages([float(np.float32(0.35))] * 7, GRPO) == [0] * 7
    assert group_advantages(weighted_sum({"a": [0.1, 0.3], "b": [0.2, None]}, {"a": 1, "b": 1}), GRPO) == [0, 0]


def test_missing_reward_is_not_a_zero():
    assert group_advantages([-1, -0.5, None], CENTRED) == [-0.25, 0.25, 0]
    assert weighted_sum({"a": [1, None, None], "b": [2, 2, None]}, {"a": 1, "b": 0.5}) == [2, 1, None]


@given(groups)
def test_advantages_follow_the_formula_over_the_usable_completions(rewards):
    usable = np.array([reward for reward in rewards if reward is not None])
    assume(len(usable) > 1)
    expected = [0 if r is None else (r - usable.mean()) / (usable.std(ddof=1) + 1e-4) for r in rewards]
    assert group_advantages(rewards, GRPO) == pytest.approx(expected, abs=1e-8)


@given(groups, numbers, st.randoms(use_true_random=False))
def test_advantages_sum_to_zero_and_ignore_order_and_offset(rewards, offset, random):
    advantages = group_advantages(rewards, GRPO)
    order = random.sample(range(len(rewards)), len(rewards))
    moved = group_advantages([None if rewards[i] is None else rewards[i] + offset for i in order], GRPO)
    assert sum(advantages) == pytest.approx(0, abs=1e-8)
    assert moved == pytest.approx([advantages[i] for i in order], abs=1e-8)


@given(st.lists(numbers, min_size=2, max_size=9))
def test_leave_one_out_subtracts_the_mean_of_the_others(rewards):
    expected = [reward - np.delete(rewards, index).mean() for index, reward in enumerate(rewards)]
    assert group_advantages(rewards, Objective(advantage_scale="none", leave_one_out=True)) == pytest.approx(
        expected, abs=1e-9
    )


def test_batch_scaling_divides_by_the_deviation_of_the_whole_step():
    config = make_config(objective={"advantage_scale": "batch"})
    scores = [make_group(config, [1], [make_completion([5])] * 2, pair).scores for pair in ((0, 2), (4, 10))]
    assert [each.advantages for each in scores] == [(-1, 1), (-3, 3)]
    assert config.objective.algorithm.batch_factor(scores) == pytest.approx(1 / (np.std([0, 2, 4, 10], ddof=1) + 1e-4))


def test_normalised_rewards_count_by_their_weight_and_not_their_scale():
    signal = learning_signal({"big": [0, 1000], "small": [1, 0]}, {"big": 1, "small": 2}, normalize=True)
    assert signal == pytest.approx([0.7071, -0.7071], abs=1e-3)
