import io

import pytest

from groupwise.services.reporting.console import Display
from groupwise.services.reporting.metrics import confidence_interval, group_metrics, pass_at, reward_metrics
from tests.support.tiny import make_completion, make_config, make_group


def scores(*rewards, reason="stop"):
    completions = [make_completion([5] * (index + 1), finish_reason=reason) for index in range(len(rewards))]
    return make_group(make_config(), [1], completions, rewards).scores


def test_rewards_are_taken_over_usable_completions_and_lengths_over_all():
    groups = [scores(0, 2, None), scores(4, 4), scores(None, 5)]
    metrics = reward_metrics(groups) | group_metrics(groups)
    assert (metrics["reward"], metrics["reward_std"], metrics["frac_reward_zero_std"]) == (3, 2, 0.5)
    assert (metrics["completions/mean_length"], metrics["completions/frac_unusable"]) == (12 / 7, 2 / 7)


def test_no_observation_is_none_and_not_zero():
    metrics = reward_metrics([scores(None, None)]) | group_metrics([scores(None, None)])
    assert [metrics[name] for name in ("reward", "reward_std", "rewards/score/mean", "frac_reward_zero_std")] == [
        None
    ] * 4


def test_cut_off_completions_with_equal_rewards_show_in_the_metrics():
    dead = [scores(0, 0, reason="length")]
    metrics = reward_metrics(dead) | group_metrics(dead)
    assert (metrics["completions/clipped_ratio"], metrics["frac_reward_zero_std"]) == (1, 1)


def test_pass_at_k_and_intervals_match_textbook_values():
    assert pass_at(2, 1, 4) == 0.5
    assert confidence_interval([1] * 5 + [0] * 5, binary=True) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert confidence_interval([1, 3], binary=False) == pytest.approx((2 - 1.96, 2 + 1.96), abs=1e-3)


def test_text_cannot_drive_the_terminal():
    stream = io.StringIO()
    Display(stream).say("\x1b[2J[red]hi")
    assert stream.getvalue() == "\\x1b[2J[red]hi\n"
