"""The objectives on values worked by hand."""

import math

import pytest
import torch

from groupwise.algorithms.table import ALGORITHMS
from groupwise.algorithms.tokens import Tokens
from groupwise.config.objective import Objective
from groupwise.config.schema import OptimizerConfig
from groupwise.learner.losses.objectives import Totals, k3, micro_batch_loss
from groupwise.learner.losses.schedules import learning_rate, next_kl_coef
from groupwise.learner.model.head import ChunkedHead, LogitTransform


def tokens(logprobs, advantages, owners=None, old=None, sampler=None, reference=None):
    logprobs = torch.tensor(logprobs, requires_grad=True)
    old = logprobs.detach() if old is None else torch.tensor(old)
    return Tokens(
        logprobs,
        old,
        old if sampler is None else torch.tensor(sampler),
        None if reference is None else torch.tensor(reference),
        torch.zeros_like(old),
        torch.tensor(owners or [0] * len(old)),
        torch.tensor(advantages),
    )


def loss_of(batch, totals=None, **settings):
    objective = Objective(**settings)
    totals = totals or Totals(len(batch.completion_advantages), len(batch.owners), 8)
    loss, _ = micro_batch_loss(batch, None, totals, objective, objective.kl_coef)
    return loss.item(), torch.autograd.grad(loss, batch.logprobs)[0].tolist()


@pytest.mark.parametrize(("kind", "expected"), [("dapo", 0.25), ("grpo", 0.5), ("dr_grpo", 1 / 16)])
def test_denominator_is_that_of_the_whole_update(kind, expected):
    pieces = [tokens([-1.0], [-1.0]), tokens([-1.0] * 3, [0.0])]
    assert sum(loss_of(piece, Totals(2, 4, 8), type=kind)[0] for piece in pieces) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.5, 1.0, -1.28, 0),
        (1.25, 1.0, -1.25, -1.25),
        (0.5, 1.0, -0.5, -0.5),
        (0.5, -1.0, 0.8, 0),
        (2.0, -1.0, 2, 2),
        (5.0, -1.0, 3, 0),
    ],
)
def test_low_high_and_dual_clip(ratio, advantage, loss, slope):
    value, gradient = loss_of(tokens([math.log(ratio)], [advantage], old=[0.0]), type="dapo", dual_clip=3)
    assert [value, *gradient] == pytest.approx([loss, slope])


def test_gspo_token_has_gspos_value_but_weights_each_tokens_gradient_by_itself():
    def batch():
        return tokens([-1.0, -2.0], [1.0], old=[-1.3, -1.9], sampler=[-1.3 + math.log(2), -1.9])

    ratio = math.exp(0.1)
    loss, gradient = loss_of(batch(), type="gspo", clip_high=0.2)
    assert [loss, *gradient] == pytest.approx([-0.75 * ratio, -0.375 * ratio, -0.375 * ratio])
    loss, gradient = loss_of(batch(), type="gspo_token", clip_high=0.2)
    assert [loss, *gradient] == pytest.approx([-0.75 * ratio, -0.25 * ratio, -0.5 * ratio])


def test_vespo_counts_a_sequence_level_correction_once():
    batch = tokens([-1.0, -1.0], [1.0], sampler=[-1.2, -1.1])
    weight = math.exp(0.3)
    kernel = weight**2 * math.exp(3 * (1 - weight))
    assert loss_of(batch, type="vespo", correction_level="sequence")[1] == pytest.approx([-kernel / 2] * 2, rel=1e-5)


def test_k3_and_its_derivative():
    logprob = torch.tensor(0.0, requires_grad=True)
    value = k3(math.log(2) - logprob)
    value.backward()
    assert (value.item(), logprob.grad.item()) == pytest.approx((0.306853, -1), abs=1e-6)


@pytest.mark.parametrize("kind", [kind for kind, algorithm in ALGORITHMS.items() if algorithm.kl_in_loss])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("gap", [200.0, -200.0])
def test_huge_log_ratios_keep_the_gradient_finite(kind, level, gap):
    other = [-300 + gap, -300 + gap, -300 - gap]
    batch = tokens([-300.0] * 3, [1.0, -1.0], [0, 1, 1], old=other, sampler=[-300.0] * 3, reference=other[::-1])
    loss, gradient = loss_of(batch, type=kind, kl_coef=0.1, kl_ratio=True, correction_level=level)
    assert all(abs(value) < 1e18 for value in (loss, *gradient))  # so that its square is finite too


def test_kl_still_pulls_back_at_a_huge_log_ratio():
    _, [slope] = loss_of(tokens([-201.0], [0.0], reference=[-1.0]), kl_coef=1)
    assert -1e5 < slope < -1e3


def test_head_takes_logprobs_at_the_temperature():
    head = torch.nn.Linear(1, 3, bias=False)
    head.weight.data = torch.tensor([[2.0], [1.0], [0.0]])
    logprob, *_ = ChunkedHead(head, LogitTransform(1.0, None, 0.5))(torch.ones(1, 1), torch.tensor([0]))
    assert logprob.item() == pytest.approx(-0.14293, abs=1e-5)


def test_chunked_head_with_bias_scale_and_cap_has_autograds_gradient():
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(6, 11), torch.randn(9, 6, requires_grad=True), torch.randint(11, (9,))
    distribution = torch.distributions.Categorical(logits=torch.tanh(head(hidden) * 2 / 1.5) * 1.5 / 0.7)
    outputs = (
        ChunkedHead(head, LogitTransform(2.0, 1.5, 0.7))(hidden, targets)[:2],
        (distribution.log_prob(targets), distribution.entropy()),
    )
    weights = torch.randn(2, 9)
    ours, expected = (
        torch.autograd.grad((torch.stack(each) * weights).sum(), (hidden, *head.parameters())) for each in outputs
    )
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0]),
        ({"schedule": "cosine", "min_lr_ratio": 0.2}, [1, 0.2 + 0.4 * (1 + math.sqrt(0.5)), 0.6, 0.2]),
        ({"schedule": "linear", "warmup_ratio": 0.5}, [0.05, 0.55, 1, 0]),
    ],
)
def test_schedules(settings, expected):
    assert [learning_rate(done, 40, OptimizerConfig(lr=1, **settings)) for done in (0, 10, 20, 99)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("kl", "expected"), [(10.0, 1.1), (0.11, 1.05), (0.0, 0.9), (None, 1.0)])
def test_adaptive_kl_coefficient_moves_towards_its_target(kl, expected):
    assert next_kl_coef(1.0, kl, Objective(kl_coef=1, kl_target=0.1, kl_rate=0.5)) == pytest.approx(expected)
