"""A learner that gives its memory back between steps trains exactly as one that keeps it."""

import pytest
import torch

from tests.support import devices
from tests.support.ranks import Outcome, on_host, read_all
from tests.support.tiny import make_batch, make_config

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("one_rank")]


def in_memory(tensors):
    """Bytes."""
    storages = {tensor.untyped_storage() for tensor in tensors}
    unmapped = (storage for storage in storages if storage.resizable())  # on a CPU, weights stay mapped from their file
    return sum(storage.nbytes() for storage in unmapped if getattr(storage, "backing", storage) is not None)


def take_turns(config):
    """The outcome, the weights of the last hand-over, and the bytes that it held in each phase."""
    from groupwise.learner.backend.deepspeed_compat import own_shard
    from groupwise.learner.learner import Learner
    from groupwise.learner.step import train_on_groups
    from groupwise.learner.turns import SharedDevice

    learner = Learner(config)
    learner.warm_up()
    shared, engine, metrics, held = SharedDevice(learner), learner.engine, [], {}
    weights = [own_shard(each) for model in (learner.model, *learner.frozen_models()) for each in model.parameters()]
    state = [*weights, *engine.optimizer_tensors(), *engine.gradient_buffers()]
    keeps_gradients = config.learner.zero_stage == 3 or (config.learner.zero_stage, config.model.dtype) == (
        1,
        "bfloat16",
    )
    assert bool(engine.gradient_buffers()) == keeps_gradients, "DeepSpeed has renamed them"
    for _ in range(2):
        for phase in ("handover", "sampling", "sampling", "learning"):
            shared.enter(phase)
            held[phase] = in_memory(state)
            if phase == "handover":
                sent = on_host(learner.weights())
        metrics.append(train_on_groups(learner, make_batch(config), horizon=10))
    return Outcome(metrics, read_all(learner, "exp_avg_sq"), read_all(learner, "weights")), sent, held


@pytest.mark.parametrize(
    ("stage", "dtype", "more"),
    [
        (0, "float32", {"lora": {"rank": 4}}),
        (1, "bfloat16", {}),
        (2, "float32", {"objective": {"type": "ppo"}}),
        (3, "bfloat16", {"lora": {"rank": 4}, "objective": {"kl_coef": 0.1}}),
        (3, "bfloat16", {"objective": {"kl_coef": 0.1}, "teacher": True}),
    ],
)
def test_offloading_between_turns_frees_the_state_and_changes_no_bit(models, two_ranks, stage, dtype, more):
    more = more | ({"teacher": {"name": models("llama", 1)}} if "teacher" in more else {})
    found = {}
    for level in ("none", "all"):
        learner = {"zero_stage": stage, "offload_idle": level, "micro_batch_tokens": 40}
        config = make_config(models(), model={"dtype": dtype}, optimizer={"lr": 0.01}, learner=learner, **more)
        found[level] = two_ranks.run(take_turns, config)[1]
    (kept, kept_sent, kept_held), (moved, moved_sent, held) = found.values()
    exact = {} if devices.chosen() == "cuda" else {"atol": 0, "rtol": 0}
    torch.testing.assert_close(
        [moved.gradient, moved.weights, moved_sent], [kept.gradient, kept.weights, kept_sent], **exact
    )
    assert all(row["grad_norm"] > 0 for row in moved.metrics)
    assert set(kept_held.values()) == {held["learning"]}
    sent_bytes = sum(tensor.nbytes for tensor in moved_sent.values()) / (2 if stage == 3 else 1)
    assert (held["sampling"], held["handover"]) == (0, pytest.approx(sent_bytes, rel=0.02))
    assert held["learning"] > 2 * sent_bytes
