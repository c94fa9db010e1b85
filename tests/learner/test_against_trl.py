"""Loss and gradient against the installed TRL, off-policy."""

import dataclasses

import pytest
import torch

from tests.support import reference
from tests.support.ranks import train
from tests.support.tiny import BATCH, make_batch, make_completion, make_config, make_group, make_tokenizer

CASES = {
    "grpo": ({}, {"loss_type": "grpo"}),
    "grpo, dual clip": ({"dual_clip": 1.5}, {"loss_type": "grpo", "delta": 1.5}),
    "dapo": ({"type": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dapo, entropy": (
        {"type": "dapo", "entropy_coef": 0.1},
        {"loss_type": "dapo", "epsilon_high": 0.28, "entropy_coef": 0.1},
    ),
    "dr_grpo": ({"type": "dr_grpo"}, {"loss_type": "dr_grpo"}),
    "gspo": (
        {"type": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ({"type": "cispo", "clip_high": 0.4}, {"loss_type": "cispo", "epsilon_high": 1.4}),
    "sapo": ({"type": "sapo"}, {"loss_type": "sapo"}),
    "vespo": ({"type": "vespo"}, {"loss_type": "vespo"}),
}
CORRECTIONS = [
    ("none", "token"),
    ("truncate", "token"),
    ("mask", "token"),
    ("truncate", "sequence"),
    ("mask", "sequence"),
]


def padded(rows, side="right"):
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, padding_side=side)


def trl_trainer(folder, tmp_path, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    arguments = GRPOConfig(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        temperature=0.7,
        max_completion_length=24,
        **settings,
    )
    data = Dataset.from_dict({"prompt": ["unused"]})
    trainer = GRPOTrainer(reference.load(folder), lambda **_: [0], arguments, data, processing_class=make_tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("kl_ratio", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradient_match_trl(models, tmp_path, monkeypatch, case, kl_ratio):
    from groupwise.algorithms.tokens import Tokens
    from groupwise.learner.batching.packing import lay_out
    from groupwise.learner.losses.objectives import Totals, micro_batch_loss, tally_of
    from groupwise.learner.model.policy import Policy, share_prompts
    from groupwise.records.datum import Datum

    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(variable)
    ours, theirs = CASES[case]
    config = make_config(objective=ours | {"kl_coef": 0.2, "kl_ratio": kl_ratio})
    trainer = trl_trainer(models(), tmp_path, beta=0.2, use_bias_correction_kl=kl_ratio, **theirs)
    model = reference.load(models())
    share_prompts(model)

    groups = make_batch(config, [BATCH[0], BATCH[1], BATCH[1], BATCH[3]])
    pieces = [Datum(g.rollout.request.prompt.token_ids, g.rollout.completions, g.scores.advantages) for g in groups]
    batch = lay_out(pieces, torch.device("cpu"), shared=True)
    logprobs, entropy, *_ = Policy(model, 0.7, chunked=True)(batch)
    torch.manual_seed(0)
    old, anchor = (logprobs.detach() + 0.35 * torch.randn_like(logprobs) for _ in range(2))
    sampler = old + 0.45 * torch.randn_like(old)
    tokens = Tokens(logprobs, old, sampler, anchor, entropy, batch.owners, batch.advantages)

    prompts = [piece.prompt.tolist() for piece in pieces for _ in piece.completions]
    completions = [each for piece in pieces for each in piece.completions]
    mask = padded([each.loss_mask for each in completions])
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(ids) for ids in prompts], "left"),
        "completion_ids": padded([each.token_ids.tolist() for each in completions]),
        "completion_mask": padded([[1] * len(each.token_ids) for each in completions]),
        "tool_mask": mask.long(),
        "advantages": batch.advantages,
        "num_items_in_batch": mask.sum(),
    } | {
        f"{name}_per_token_logps": torch.zeros(mask.shape).masked_scatter(mask, values)
        for name, values in (("old", old), ("ref", anchor), ("sampling", sampler))
    }

    for correction, level in CORRECTIONS:
        if (case, level) == ("vespo", "sequence"):  # a deliberate difference; see docs/objectives.md
            continue
        trainer.use_vllm = correction != "none"
        trainer.vllm_importance_sampling_mode = f"{level}_{correction}"
        trainer.vllm_importance_sampling_clip_max = 2.0
        trainer.model.zero_grad()
        expected = trainer._compute_loss(trainer.model, inputs)
        expected.backward()

        objective = config.objective.model_copy(update={"correction": correction, "correction_level": level})
        loss, sums = micro_batch_loss(
            dataclasses.replace(tokens), None, Totals(len(completions), len(old), 24), objective, 0.2
        )
        model.zero_grad()
        loss.backward(retain_graph=True)

        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        reference.assert_same_tensors(
            *({name: p.grad for name, p in m.named_parameters()} for m in (model, trainer.model))
        )
        metrics = tally_of([sums]).values()
        for name in ("kl", "entropy"):
            assert metrics[name] == pytest.approx(trainer._metrics["train"][name][-1], abs=1e-5)
        assert correction == "none" or 0 < metrics["sampling/frac_capped"] < 1
        if "clip_ratio/high_mean" in metrics:
            assert metrics["clip_ratio/high_mean"] > 0
            assert case == "cispo" or metrics["clip_ratio/low_mean"] > 0


@pytest.mark.usefixtures("one_rank")
def test_ten_updates_on_the_groups_that_trl_sampled_end_at_its_weights(models, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # The settings of `benchmarks/trl_side.py`: its schedule, clipping, AdamW and micro-batches.
    optimizer = {"lr": 1e-3, "schedule": "linear", "min_lr_ratio": 0.3}
    config = make_config(models(), optimizer=optimizer, objective={"correction": "none"}, sampling={"temperature": 1})
    tokenizer, batches = make_tokenizer(), []

    def low_tokens(prompts, completion_ids, **_):
        rewards = [float(ids[0] < 60) for ids in completion_ids]  # so that some groups are equal
        completions = list(map(make_completion, completion_ids))
        groups = (slice(start, start + 4) for start in range(0, len(prompts), 4))
        batches.append(
            [make_group(config, tokenizer.encode(prompts[g][0]), completions[g], rewards[g]) for g in groups]
        )
        return rewards

    arguments = GRPOConfig(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_steps=10,
        learning_rate=1e-3,
        lr_scheduler_type="polynomial",
        lr_scheduler_kwargs={"lr_end": 3e-4},
        max_completion_length=12,
        loss_type="grpo",
    )
    data = Dataset.from_dict({"prompt": [f"Row {row}" + "x" * (row % 5) for row in range(40)]})
    trainer = GRPOTrainer(reference.load(models()), low_tokens, arguments, data, processing_class=tokenizer)
    trainer.train()

    start, ours = reference.load(models()).state_dict(), train(config, batches).weights
    assert len(batches) == 10
    assert not all(group.scores.informative for batch in batches for group in batch)
    moved = {name: each.detach() - start[name] for name, each in trainer.model.named_parameters()}
    reference.assert_same_tensors({name: each - start[name] for name, each in ours.items()}, moved, 1e-3)
