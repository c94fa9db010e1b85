"""PPO, Online DPO, XPO and Nash-MD against references that are written plainly, one sequence at a time."""

import copy
import math

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from groupwise.algorithms.ppo import generalised_advantages
from groupwise.config.objective import Objective
from groupwise.learner.checkpoint.export import export
from tests.support import reference
from tests.support.ranks import probe_config, train
from tests.support.tiny import BATCH, make_batch

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]


def with_weights(folder, weights):
    model = reference.load(folder)
    model.value_head = torch.nn.Linear(64, 1)
    model.load_state_dict(weights, strict=False)
    return model


def sampled(model, group, completion):
    """Log-probs, entropies and values of the tokens that count."""
    prompt, mask = group.rollout.request.prompt.token_ids.tolist(), torch.from_numpy(completion.loss_mask)
    logprobs, entropy = reference.sequence_logprobs(model, prompt, completion.token_ids.tolist(), 0.7)
    hidden = model.model(torch.tensor([[*prompt, *completion.token_ids.tolist()]])).last_hidden_state[0]
    return logprobs[mask], entropy[mask], model.value_head(hidden[len(prompt) - 1 : -1])[:, 0][mask]


def gradient(model, loss, names):
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if name in names}


def ppo(model, old, base, groups, objective):
    columns = []
    for group in groups:
        for completion, score in zip(group.rollout.completions, group.scores.totals, strict=True):
            if score is None:
                continue
            with torch.no_grad():
                (before, _, estimates), anchor = sampled(old, group, completion), sampled(base, group, completion)[0]
            penalty = objective.kl_coef * (before - anchor)
            rewards = -penalty + score * (torch.arange(len(before)) == len(before) - 1)
            surprises = rewards + objective.gamma * torch.cat([estimates[1:], torch.zeros(1)]) - estimates
            decay = (objective.gamma * objective.gae_lambda) ** torch.arange(len(before))
            advantages = torch.stack([(surprises[t:] * decay[: len(before) - t]).sum() for t in range(len(before))])
            earned = torch.stack(
                [sum(r * objective.gamma**n for n, r in enumerate(rewards[t:])) for t in range(len(before))]
            )
            logprobs, _, values = sampled(model, group, completion)
            columns.append(torch.stack([logprobs - before, values, estimates, advantages, earned, penalty]))
    log_ratio, values, estimates, advantages, earned, penalty = torch.cat(columns, 1)
    estimates, advantages = estimates.detach(), advantages.detach()
    returns, white = advantages + estimates, (advantages - advantages.mean()) / advantages.std(correction=0)
    policy = torch.max(-white * log_ratio.exp(), -white * log_ratio.exp().clamp(0.8, 1.2)).mean()
    near = estimates + (values - estimates).clamp(-objective.value_clip, objective.value_clip)
    value = objective.value_coef * 0.5 * torch.max((values - returns) ** 2, (near - returns) ** 2).mean()
    return policy + value, {
        "policy_loss": policy,
        "value_loss": value,
        "kl_penalty": penalty.sum() / len(columns),
        "value/mean": estimates.mean(),
        "value/explained_variance": 1 - (earned - estimates).var() / earned.var(),
        "value/clip_ratio": ((near - returns).abs() > (values - returns).abs() + 1e-6).float().mean(),
    }


def test_ppo_matches_the_reference_where_both_clips_act(models, tmp_path):
    settings = {"type": "ppo", "kl_coef": 0.3, "gamma": 0.9, "gae_lambda": 0.8, "value_clip": 0.01, "value_coef": 0.5}
    config = probe_config(models(), objective=settings | {"correction": "none", "value_lr_ratio": 2})
    first, batch = make_batch(config, seed=1), make_batch(config, [*BATCH, (3, (5,), (2.0,))])
    start = train(config, [first], save=tmp_path)
    once = train(config, [batch], checkpoint=tmp_path)
    twice = train(config.with_values({"objective.updates_per_batch": 2}), [batch], checkpoint=tmp_path)

    old, base, expected = with_weights(models(), start.weights), with_weights(models(), {}), []
    for outcome, model in ((once, copy.deepcopy(old)), (twice, with_weights(models(), once.weights))):
        loss, metrics = ppo(model, old, base, batch, config.objective)
        reference.assert_same_tensors(outcome.gradient, gradient(model, loss, outcome.gradient))
        expected.append(metrics)
    [logged] = twice.metrics
    for name in expected[0]:
        assert logged[name] == pytest.approx(sum(each[name].item() for each in expected) / 2, abs=1e-5), name
    assert min(logged["clip_ratio/region_mean"], logged["value/clip_ratio"], abs(logged["kl_penalty"])) > 0
    assert logged["loss"] == pytest.approx(logged["policy_loss"] + logged["value_loss"], abs=1e-12)
    scores = [score for group in batch for score in group.scores.totals if score is not None]
    assert logged["reward_after_kl"] + logged["kl_penalty"] == pytest.approx(sum(scores) / len(scores))


def test_generalised_advantages_by_hand():
    assert generalised_advantages([0, 4, 1], [1, 2, 3], [False, True, True], 0.5, 0.5) == [0.5, 2, -2]


@pytest.mark.parametrize("kind", ["sigmoid", "ipo"])
def test_online_dpo_matches_the_reference_and_skips_ties(models, kind):
    config = probe_config(models(), objective={"type": "online_dpo", "kl_coef": 0.4, "dpo_loss": kind})
    first, batch = make_batch(config, seed=1), make_batch(config)
    model, base = with_weights(models(), train(config, [first]).weights), with_weights(models(), {})
    outcome = train(config, [first, batch])

    logprobs, gains, tokens = [], [], []
    for group, pair in zip(batch, [(0, 1), (1, 2), (2, 3)], strict=False):
        for index in pair:
            own, entropy, _ = sampled(model, group, group.rollout.completions[index])
            away = sampled(base, group, group.rollout.completions[index])[0].detach() - own
            logprobs.append(own.sum())
            gains.append(-away.sum())
            tokens.append(torch.stack([entropy, away.exp() - away - 1]))
    (chosen, rejected), (entropy, kl) = torch.stack(gains).view(3, 2).T, torch.cat(tokens, 1)
    margin = chosen - rejected
    loss = (-torch.sigmoid(0.4 * margin).log() if kind == "sigmoid" else (margin - 1.25) ** 2).mean()
    expected = {
        "loss": loss,
        "logps/chosen": sum(logprobs[::2]) / 3,
        "logps/rejected": sum(logprobs[1::2]) / 3,
        "rewards/chosen": 0.4 * chosen.mean(),
        "rewards/rejected": 0.4 * rejected.mean(),
        "rewards/margins": 0.4 * margin.mean(),
        "rewards/accuracies": (margin > 0).float().mean(),
        "entropy": entropy.mean(),
        "kl": kl.mean(),
    }
    for name, value in expected.items():
        assert outcome.metrics[1][name] == pytest.approx(value.item(), rel=1e-5, abs=1e-5), name
    reference.assert_same_tensors(outcome.gradient, gradient(model, loss, outcome.gradient))
    assert outcome.metrics[0]["loss"] == pytest.approx(math.log(2) if kind == "sigmoid" else 1.25**2)
    assert outcome.metrics[1]["frac_groups_skipped"] == 0.25


def test_step_of_ties_alone_observes_nothing(models):
    config = probe_config(models(), objective={"type": "online_dpo"})
    [metrics] = train(config, [make_batch(config, BATCH[3:])]).metrics
    assert (metrics["frac_groups_skipped"], metrics["loss"], metrics["grad_norm"]) == (1, None, None)


@pytest.mark.parametrize("objective", [{"type": "xpo", "xpo_alpha": 0.02}, {"type": "nash_md"}], ids=["xpo", "nash_md"])
def test_objectives_with_a_mixture_match_the_reference(models, objective):
    config = probe_config(models(), objective=objective | {"kl_coef": 0.4})
    first, batch = make_batch(config, seed=1), make_batch(config)
    model, base = with_weights(models(), train(config, [first]).weights), with_weights(models(), {})
    outcome = train(config, [first, batch])

    losses, chosen, rejected, own_kl = [], [], [], []
    # Each pair with two rewards: the policy wins twice, loses, wins, and ties.
    for group, index in [(batch[0], 0), (batch[0], 2), (batch[1], 0), (batch[2], 2), (batch[3], 0)]:
        pair, lead = (
            group.rollout.completions[index : index + 2],
            float(np.subtract(*group.scores.totals[index : index + 2])),
        )
        (own, own_gain), (mixed, mixed_gain) = (
            (logprobs := sampled(model, group, each)[0], logprobs - sampled(base, group, each)[0].detach())
            for each in pair
        )
        if objective["type"] == "xpo":
            margin = np.sign(lead) * (own_gain.sum() - mixed_gain.sum())
            losses.append(-torch.sigmoid(0.4 * margin).log() + 0.02 * mixed.sum())
        else:
            losses.append(-(1 / (1 + math.exp(-lead)) - 0.5) * own.sum() + 0.4 * (own_gain.detach() * own).sum())
        chosen.append((own if lead >= 0 else mixed).sum().item())
        rejected.append((mixed if lead >= 0 else own).sum().item())
        own_kl += ((-own_gain).exp() + own_gain - 1).tolist()
    (loss := sum(losses) / 5).backward()
    expected = {
        "loss": loss.item(),
        "logps/chosen": np.mean(chosen),
        "logps/rejected": np.mean(rejected),
        "kl": np.mean(own_kl),
    }
    assert {name: outcome.metrics[1][name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-5)
    reference.assert_same_tensors(outcome.gradient, {name: model.get_parameter(name).grad for name in outcome.gradient})


@pytest.mark.parametrize(("stage", "dtype"), [(0, "float32"), (1, "bfloat16"), (3, "float32")])
@pytest.mark.parametrize("objective", [{"type": "ppo", "kl_target": 1e-4}, {"type": "online_dpo"}], ids=["ppo", "dpo"])
def test_resumed_learner_equals_an_unbroken_one(models, tmp_path, objective, stage, dtype):
    sections = {"model": {"dtype": dtype}, "learner": {"zero_stage": stage}, "optimizer": {"betas": (0.9, 0.99)}}
    config = probe_config(models(), objective=objective, **sections)
    batches = [make_batch(config, seed=seed) for seed in range(4)]
    train(config, batches[:2], save=tmp_path / "saved")
    resumed = train(config, batches[2:], checkpoint=tmp_path / "saved")
    torch.testing.assert_close(resumed.weights, train(config, batches).weights, atol=0, rtol=0)
    export(config, tmp_path / "saved", tmp_path / "model")
    assert not torch.equal(reference.load(tmp_path / "model").lm_head.weight, reference.load(models()).lm_head.weight)


@pytest.mark.parametrize(
    "settings",
    [{"gamma": 0.9}, {"type": "ppo", "leave_one_out": True}, {"type": "online_dpo", "clip_high": 0.3}],
)
def test_setting_of_another_type_is_refused(settings):
    with pytest.raises(ValidationError, match="has no meaning for type"):
        Objective(**settings)
