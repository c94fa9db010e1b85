"""Before its first update, a learner stops if the sampler's log-probs are not its own."""

import asyncio

import pytest
import torch
import torch.distributed as dist

from groupwise import RunError
from groupwise.learner.batching.rank_work import divide
from groupwise.learner.learner import Learner
from groupwise.learner.sampler_check import check_sampler
from groupwise.learner.step import train_step
from groupwise.records import Request
from groupwise.records.summary import GroupSummary
from groupwise.rollout.sampler import Sampler
from tests.support.ranks import read_all
from tests.support.tiny import make_config, make_group, make_prompt


def sampled(config, model, rewards=(1.0, 0.0, 0.5, 0.0)):
    """Two groups, from a real engine that has this model."""
    sampler = Sampler(config.with_values({"model.name": model}))
    requests = [Request(make_prompt((1, token, 6)), (1, 2, 3, 4), config.sampling.temperature) for token in (5, 9)]

    async def sample():
        return await asyncio.gather(*sampler.generate(requests))

    try:
        rollouts = asyncio.run(sample())
    finally:
        sampler.close()
    return [make_group(config, each.request.prompt.token_ids, each.completions, rewards) for each in rollouts]


def outcomes(config, *batches):
    """For each step, any error and whether a weight changed."""
    learner, found = Learner(config), []
    for groups in batches:
        before, error = read_all(learner, "weights"), None
        summaries = list(map(GroupSummary.of, groups))
        shares = divide(summaries, config, dist.get_world_size(), shared=learner.paths.shared, checks_sampler=True)
        try:
            train_step(learner, shares[dist.get_rank()], dict(enumerate(groups)), horizon=10)
        except RunError as raised:
            error = str(raised)
        after = read_all(learner, "weights")
        found.append((error, any(not torch.equal(before[name], after[name]) for name in before)))
    return found


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"dtype": "bfloat16"}, "learner": {"zero_stage": 1}},
        {"sampling": {"top_p": 0.8}, "objective": {"correction": "none"}},
        {"sampling": {"top_k": 5}, "objective": {"minibatches": 2}},
    ],
    ids=["bfloat16", "top-p without parity", "top-k and mini-batches"],
)
def test_sampler_with_other_weights_stops_the_first_update_and_no_later_one(models, sections):
    config = make_config(models(), optimizer={"lr": 0.01}, **sections)
    own, other = sampled(config, models()), sampled(config, models(seed=1))
    [(error, changed)] = outcomes(config, other)
    assert ("sampler_mismatch" in error, "No update was applied" in error, changed) == (True, True, False)
    assert outcomes(config, own, other) == [(None, True)] * 2


@pytest.mark.device
@pytest.mark.usefixtures("one_rank")
def test_check_outlasts_a_step_with_nothing_usable_and_sees_one_with_only_ties(models):
    config = make_config(models(), optimizer={"lr": 0.01, "weight_decay": 0.1})
    unusable, ties = (sampled(config, models(seed=1), (reward,) * 4) for reward in (None, 1.0))
    first, (error, changed) = outcomes(config, unusable, ties)
    assert (first, "sampler_mismatch" in error, changed) == ((None, False), True, False)


@pytest.mark.slow
def test_ranks_stop_together_when_only_one_has_the_wrong_group(models, two_ranks):
    config = make_config(models(), optimizer={"lr": 0.01}, learner={"workers": 2, "zero_stage": 2})
    groups = [sampled(config, models())[0], sampled(config, models(seed=1))[1]]
    [(error, changed)], second = two_ranks.run(outcomes, config, groups)
    assert ("sampler_mismatch" in error, changed, second) == (True, False, [(error, False)])


def noise(mean, tokens=2000):
    """Heavy-tailed, with this mean size."""
    values = torch.randn(tokens, generator=torch.Generator().manual_seed(0)) ** 3
    return values * mean / values.abs().mean()


@pytest.mark.parametrize(
    ("gap", "dtype", "sampling", "has_experts", "stops"),
    [
        (noise(0.08), "bfloat16", {}, False, False),
        (noise(0.25), "bfloat16", {}, False, True),
        (noise(0.25), "bfloat16", {}, True, False),
        (noise(0.25), "bfloat16", {"temperature": 0.2}, False, False),
        (noise(0.01), "float32", {}, False, True),
        (torch.tensor([0.0] * 50 + [40.0] * 3), "float32", {}, False, False),
        (torch.tensor([2.0, -2.0]), "bfloat16", {}, False, False),
        (torch.full((8,), -5.0), "bfloat16", {}, True, True),
        (torch.full((99,), torch.nan), "float32", {}, False, False),
        (torch.full((99,), -3.0), "float32", {"top_k": 2}, False, False),
        (torch.full((99,), 0.5), "float32", {"top_k": 2}, False, True),
        (torch.full((99,), 0.5), "float32", {"repetition_penalty": 1.3}, False, False),
    ],
)
def test_limit_leaves_room_for_rounding_and_for_what_sampling_explains(gap, dtype, sampling, has_experts, stops):
    sections = {"sampling": {"temperature": 1.0} | sampling, "objective": {"correction": "none"}}
    config = make_config(device="cpu", model={"dtype": dtype}, **sections)
    try:
        check_sampler(gap.split(30), config, lambda tally: tally, has_experts=has_experts)
    except RunError:
        assert stops
    else:
        assert not stops
