"""Plans for GPUs, worked out without any."""

import pytest

from groupwise import Config, InputError
from groupwise.services import layout, nodes
from groupwise.services.commands.check import described_hardware
from groupwise.services.environment import actor_environment
from groupwise.services.hardware import Gpu, Hardware, Node
from groupwise.services.memory import GIB, ModelSize, learner_memory

SMALL, MEDIUM, LARGE = (
    ModelSize(1_540_000_000, 1536, 28, 151936, 8960),
    ModelSize(7_600_000_000, 3584, 28, 152064, 18944),
    ModelSize(72_700_000_000, 8192, 80, 152064, 29568),
)


def plan(gpus, size, **sections):
    hardware = described_hardware(gpus)
    config, notices = layout.choose(
        Config(model={"name": "m"}, data={}, **{"rewards": ["accuracy"]} | sections), hardware, size, planning=True
    )
    return config, notices, hardware


@pytest.mark.parametrize(
    ("gpus", "size", "parallel", "expected"),
    [
        ("4x48", SMALL, 1, (2, 1, False, 2)),
        ("32x80", MEDIUM, 1, (16, 2, False, 16)),
        ("32x80", LARGE, 4, (24, 3, True, 2)),
    ],
)
def test_auto_picks_a_layout_that_fits(gpus, size, parallel, expected):
    config, notices, hardware = plan(gpus, size, rollout={"tensor_parallel": parallel})
    layout.check_fits(config, hardware)
    learner = config.learner
    assert (learner.workers, learner.zero_stage, learner.gradient_checkpointing, config.rollout.workers) == expected
    assert (config.device, config.model.dtype, config.rollout.engine, notices) == ("cuda", "bfloat16", "vllm", [])
    assert 18 * size.parameters / learner.workers < learner_memory(config, size) < hardware.gpu_memory


def test_falling_back_to_transformers_on_gpus_is_said(monkeypatch):
    monkeypatch.setattr(layout, "_engine_for", lambda device: "transformers")
    for engine, said in (("auto", 1), ("transformers", 0)):
        config = Config(model={"name": "m"}, data={}, rewards=["accuracy"], rollout={"engine": engine})
        _, notices = layout.choose(config, described_hardware("4x48"), SMALL)
        assert sum("vllm extra" in notice for notice in notices) == said


def test_model_that_does_not_fit_is_pointed_to_offload_which_makes_it_fit():
    _, [notice], _ = plan("4x48", MEDIUM)
    assert "offload_optimizer" in notice
    assert "LoRA" in notice
    config, notices, _ = plan("4x48", MEDIUM, learner={"offload_optimizer": True})
    assert (notices, learner_memory(config, MEDIUM) < 48 * GIB) == ([], True)


@pytest.mark.parametrize("remedy", [{"lora": {"rank": 16}}, {"learner": {"offload_optimizer": True}}], ids=str)
def test_one_gpu_is_shared_and_each_remedy_that_is_named_makes_the_model_fit(remedy):
    synchronous = {"train": {"max_staleness": 0}}
    [notice] = plan("1x24", SMALL, **synchronous)[1]
    assert all(words in notice for words in ("will not fit", "lora.rank", "learner.offload_optimizer"))
    config, notices, hardware = plan("1x24", SMALL, **synchronous, **remedy)
    layout.check_fits(config, hardware)
    assert (notices, config.rollout.colocate, config.learner.workers, config.rollout.workers) == ([], True, 1, 1)
    assert [layout.gpus_each(config, role) for role in ("learner", "rollout")] == [0.5, 0.5]
    for_sampler = config.rollout.vllm_args["gpu_memory_utilization"] * 24 * GIB
    assert 4 * SMALL.parameters < for_sampler < 24 * GIB - 2 * SMALL.parameters


def test_one_gpu_is_synchronous_holds_a_reward_model_too_and_refuses_more_workers():
    judge = {"name": "reward_model", "args": {"model": "m", "gpus": 0.25}}
    config, [notice], hardware = plan("1x80", SMALL, rewards=[judge])
    layout.check_fits(config, hardware)
    assert (config.train.max_staleness, config.staleness_bound, "acts as 0" in notice) == (1, 0, True)
    assert layout.gpus_each(config, "learner") == 0.37
    with pytest.raises(InputError, match="2 × rollout need 3 GPUs"):
        layout.check_fits(config.with_values({"rollout.workers": 2}), hardware)
    assert "sampler will not fit beside" in plan("1x24", MEDIUM, lora={"rank": 8})[1][-1]


def test_roles_fill_the_nodes_that_are_reserved_for_them_and_no_others():
    learning = Node(64, 8, 1, frozenset({"learner"}), Gpu(80 * GIB))
    hardware = Hardware((learning, Node(64, 8, 3, frozenset({"rollout"}), Gpu(16 * GIB))))
    config = Config(model={"name": "m"}, data={}, rewards=["accuracy"])
    config, _ = layout.choose(config, hardware, SMALL, planning=True)
    assert (config.learner.workers, config.rollout.workers) == (8, 24)
    assert (config.learner.zero_stage, config.learner.gradient_checkpointing) == (1, False), "planned for its own GPUs"
    with pytest.raises(InputError, match="groupwise_learner have 8"):
        layout.check_fits(config.with_values({"learner.workers": 9, "rollout.workers": 1}), hardware)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"learner": {"workers": 12}, "rollout": {"workers": 3, "tensor_parallel": 2}},
            r"needs 18 GPUs \(12 for .*, 6 for .* at most 16",
        ),
        ({"learner": {"workers": 1}, "rollout": {"workers": 1, "tensor_parallel": 12}}, "needs 12 GPUs on one node"),
    ],
)
def test_more_gpus_than_the_cluster_has_are_refused(sections, message):
    config, _, hardware = plan("16x80", SMALL, **sections)
    with pytest.raises(InputError, match=message):
        layout.check_fits(config, hardware)


def test_gpu_without_bfloat16_gets_float32():
    hardware = Hardware((Node(8, 1, gpu=Gpu(15 * GIB, bfloat16=False)),))
    config = Config(model={"name": "m"}, data={}, rewards=["accuracy"])
    assert layout.resolve_sampler(config, hardware, planning=True).model.dtype == "float32"


@pytest.mark.parametrize(
    ("text", "message"), [("8 GPUs", "Invalid JSON"), ('[{"count": -1, "resources": {}}]', r"NODES\.0\.count: ")]
)
def test_mistake_in_the_autoscalers_limits_is_named(text, message):
    with pytest.raises(InputError, match=message):
        nodes.declared(text)


def test_bfloat16_at_stage_0_runs_as_stage_1_with_a_notice():
    config, [notice], _ = plan("4x48", SMALL, learner={"zero_stage": 0})
    assert (config.learner.zero_stage, "Using ZeRO stage 1" in notice) == (1, True)


def test_both_sides_of_the_broadcast_get_the_same_nccl_settings():
    config = plan("4x48", SMALL)[0]
    learner, sampler = (
        {k: v for k, v in actor_environment(config, role, 8).items() if "NCCL" in k} for role in ("learner", "rollout")
    )
    assert learner == sampler
    assert learner["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
