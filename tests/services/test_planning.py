"""Plans for GPUs, worked out without any."""

import json
import re

import pytest

from groupwise import Config, InputError
from groupwise.config import handover
from groupwise.learner.backend import out_of_memory
from groupwise.services.checks.check import described_hardware
from groupwise.services.cluster import nodes
from groupwise.services.cluster.actor_env import actor_environment
from groupwise.services.planning import defaults
from groupwise.services.planning.hardware import GIB, Gpu, Hardware, Node
from groupwise.services.planning.planner import make_plan
from groupwise.services.planning.resources import check_fits, gpus_each
from tests.support.tiny import make_config, merged

pytestmark = pytest.mark.slow  # each plan measures a model of full size

SMALL, MEDIUM, LARGE = "Qwen2.5-1.5B", "Qwen2.5-7B", "Qwen2.5-72B"
LORA, REASONING = {"lora": {"rank": 16}}, {"sampling": {"max_new_tokens": 32768 - 512}}
LARGE_STEPS = {"train": {"prompts_per_step": 128}, "sampling": {"max_new_tokens": 2048}}


@pytest.fixture
def plan(architectures):
    def planned(gpus, name, **sections):
        config = Config(model={"name": architectures(name)}, data={}, **{"rewards": ["accuracy"]} | sections)
        return make_plan(config, described_hardware(gpus) if isinstance(gpus, str) else gpus, planning=True)

    return planned


def chosen(plan):
    learner, rollout = plan.config.learner, plan.config.rollout
    return learner.workers, learner.zero_stage, learner.gradient_checkpointing, rollout.workers, rollout.tensor_parallel


def test_reasoning_run_is_sized_by_its_longest_sequence(plan):
    result = plan("8x80", "Qwen3-8B", **LORA, **REASONING)
    assert (chosen(result), result.notices) == ((4, 1, True, 4, 1), [])
    assert (result.config.device, result.config.model.dtype, result.config.rollout.engine) == (
        "cuda",
        "bfloat16",
        "vllm",
    )
    assert "auto" not in {
        *result.config.learner.model_dump(exclude={"packing", "head", "kernels", "router_replay"}).values()
    }
    assert result.memory.sampler.sequence == 36 * 2 * 8 * 128 * 2 * 32768
    assert result.memory.sampler.sequences in range(10, 13), "about 55 GiB, at 4.5 each"
    with pytest.raises(InputError, match=r"needs 17\d\.\d GiB .* 32,768 tokens; set learner.gradient_checkpointing"):
        plan("8x80", "Qwen3-8B", **LORA, **REASONING, learner={"gradient_checkpointing": False, "sequence_parallel": 1})


def test_rows_are_split_only_when_one_sequence_does_not_fit_and_never_for_a_hybrid(plan):
    long = LORA | {"sampling": {"max_new_tokens": 32768 - 512, "group_size": 2}}
    assert plan("8x80", "Qwen3-8B", **long).config.learner.sequence_parallel == 1
    learner = plan("8x24", "Qwen3-8B", **long).config.learner
    assert (learner.sequence_parallel, learner.workers % 2) == (2, 0)
    assert "barely fits" in " ".join(plan("8x24", "Qwen3-8B", **long, learner={"sequence_parallel": 1}).notices)
    assert plan("7x80", "Qwen3-8B", **long, learner={"sequence_parallel": 2}).config.learner.workers == 4
    with pytest.raises(InputError, match=r"sequence_parallel: .*qwen3_5.* has linear_attention layers"):
        plan("8x80", "Qwen3.5-4B", **long, learner={"sequence_parallel": 2})


def test_across_nodes_recomputing_is_preferred_to_sending_the_gradient_in_every_micro_batch(plan):
    assert chosen(plan("32x80", MEDIUM, **LARGE_STEPS))[:2] == (16, 1)
    forced = plan("32x80", MEDIUM, **LARGE_STEPS, learner={"zero_stage": 2, "micro_batch_tokens": 1024})
    assert "of a step exchanging weights and gradients (ZeRO-2)" in forced.notices[0]


def test_large_model_gets_tensor_parallelism_more_ranks_and_a_budget_that_outweighs_its_traffic(plan):
    result = plan("64x80", LARGE, **LARGE_STEPS)
    assert chosen(result) == (32, 3, True, 8, 4)
    assert result.config.learner.micro_batch_tokens >= 8192
    assert 16 * 72.7e9 / 32 < result.memory.learner.total < 0.9 * 80 * GIB
    assert chosen(plan("32x80", LARGE, **LARGE_STEPS))[0] > 16


def test_sampler_is_left_room_to_receive_its_largest_tensor_three_times(plan):
    result = plan("4x24", MEDIUM, **LORA)
    assert (1 - result.config.rollout.vllm_args["gpu_memory_utilization"]) * 24 * GIB > 3 * 2 * 152064 * 3584
    [notice] = plan("4x24", MEDIUM, **LORA, rollout={"vllm_args": {"gpu_memory_utilization": 0.95}}).notices
    assert re.match("The sampler may not fit.*remove rollout.vllm_args.gpu_memory_utilization", notice)


def test_max_num_seqs_is_planned_in_place_of_max_sequences(plan):
    def sampler(**rollout):
        return plan("8x80", SMALL, rollout=rollout).memory.sampler

    assert sampler(vllm_args={"max_num_seqs": 4}) == sampler(max_sequences=4) != sampler()


@pytest.mark.parametrize(
    ("arguments", "room"),
    [
        ({"gpu_memory_utilization": 0.02}, r"gives the sampler 1\.6 GiB"),
        ({"kv_cache_memory_bytes": 2**20}, r"gives the KV cache 1\.0 MiB, and one longest sequence takes 21\.0"),
    ],
)
def test_refusal_says_how_much_room_a_limit_on_vllms_memory_gives(plan, arguments, room):
    with pytest.raises(InputError, match=f"sampler does not fit.*{room}; remove rollout.vllm_args"):
        plan("8x80", SMALL, rollout={"tensor_parallel": 1, "vllm_args": arguments})


@pytest.mark.parametrize(
    ("name", "per_sequence"),
    [
        ("Qwen3.5-4B", 8 * 2 * 4 * 256 * 2 * 768 + 24 * 4 * 32 * 128 * 128),
        ("Qwen3-30B-A3B", 48 * 2 * 4 * 128 * 2 * 768),
    ],
)
def test_kv_cache_counts_a_recurrent_layers_state_and_not_its_tokens(plan, name, per_sequence):
    assert plan("8x80", name, **LORA, learner={"micro_batch_tokens": 512}).memory.sampler.sequence == per_sequence


@pytest.mark.parametrize(
    ("gpus", "name", "sections", "message"),
    [
        ("8x80", "Qwen3-8B", {"rollout": {"tensor_parallel": 3}}, "32 attention heads cannot be divided among 3 GPUs"),
        ("8x80", MEDIUM, {"rollout": {"tensor_parallel": 7}}, "18944 MLP columns .* one of 1, 2, 4$"),
        ("64x80", LARGE, {"rollout": {"tensor_parallel": 1}}, r"weights take 135\.4 GiB.*give each sampler 2 GPUs"),
        ("64x80", LARGE, {"rollout": {"engine": "transformers"}}, "sampler does not fit.*use vLLM"),
        (
            "64x80",
            LARGE,
            {"rollout": {"tensor_parallel": 1, "vllm_args": {"kv_cache_memory_bytes": 2**32}}},
            "weights take 135",
        ),
        (
            "1x80",
            MEDIUM,
            LORA | {"rollout": {"vllm_args": {"gpu_memory_utilization": 0.9}}},
            "remove rollout.vllm_args",
        ),
        ("1x24", MEDIUM, LORA, "sampler does not fit.*the learner keeps 1.*add a GPU"),
        (
            "16x80",
            SMALL,
            {"learner": {"workers": 12}, "rollout": {"workers": 3, "tensor_parallel": 2}},
            r"needs 18 GPUs \(12 for .*, 6 for .* at most 16",
        ),
        ("16x80", SMALL, {"rollout": {"workers": 1, "tensor_parallel": 12}}, "needs 12 GPUs on one node"),
    ],
)
def test_layout_that_cannot_run_is_refused(plan, gpus, name, sections, message):
    with pytest.raises(InputError, match=message):
        plan(gpus, name, **sections)


@pytest.mark.parametrize(("gpus", "name"), [("4x48", MEDIUM), ("1x24", SMALL)])
def test_each_remedy_that_is_named_makes_the_learner_fit(plan, gpus, name):
    synchronous = {"train": {"max_staleness": 0}}
    with pytest.raises(InputError, match="the learner does not fit") as refusal:
        plan(gpus, name, **synchronous)
    remedies = {"lora.rank": LORA, "learner.offload_optimizer": {"learner": {"offload_optimizer": True}}}
    assert set(re.findall(r"[a-z]+\.[a-z_]+", str(refusal.value))) == remedies.keys()
    for remedy in remedies.values():
        assert plan(gpus, name, **synchronous, **remedy).notices == []


def test_gpus_of_unknown_size_get_a_warning_and_no_refusal(plan):
    [notice] = plan(Hardware((Node(64, 4),)), MEDIUM).notices
    assert "taken to have 40 GiB. Then the learner does not fit" in notice


def test_model_that_cannot_be_measured_is_said_to_be_and_recomputes(plan, monkeypatch):
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

    monkeypatch.setattr(Qwen2MLP, "forward", lambda _, states: states[states.nonzero()[0].tolist()])
    result = plan("4x80", SMALL)
    assert "activations cannot be measured" in result.notices[0]
    assert result.config.learner.gradient_checkpointing is True
    longer = plan("4x80", SMALL, **REASONING).memory.learner
    assert longer.tensors > longer.state + 32768 * 28 * 1536 * 2, "a rule of thumb stands in"


@pytest.mark.parametrize("gpus", ["1x40", "2x22"])
def test_sampler_that_fits_by_what_is_certain_is_not_refused(plan, gpus):
    assert plan(gpus, MEDIUM, **LORA).memory.sampler.sequences > 0


@pytest.mark.parametrize("kind", ["gemma3", "gemma4_text", "gemma3n_text", "mamba", "deepseek_v3"])
def test_unusual_architecture_is_planned(tmp_path, kind):
    """With transformers' default sizes: an unused tower, layers that differ, no attention, and latent attention."""
    from transformers import AutoConfig

    AutoConfig.for_model(kind, **{"num_hidden_layers": 4} if kind in ("deepseek_v3", "mamba") else {}).save_pretrained(
        tmp_path
    )
    learner = {"micro_batch_tokens": 64, "gradient_checkpointing": True}
    settings = {"data": {"max_prompt_tokens": 8}, "sampling": {"max_new_tokens": 8}, "learner": learner}
    config = Config(model={"name": tmp_path}, rewards=["accuracy"], **settings)
    memory = make_plan(config, described_hardware("16x141"), planning=True).memory
    assert (memory.learner.tensors > memory.learner.state, memory.sampler.sequences > 0) == (True, True)
    assert kind not in ("gemma3", "deepseek_v3") or memory.model.unmeasurable is None


def test_falling_back_to_transformers_on_gpus_is_said(monkeypatch, models):
    monkeypatch.setattr(defaults, "engine_for", lambda device: "transformers")
    for engine, said in (("auto", 1), ("transformers", 0)):
        config = Config(model={"name": models()}, data={}, rewards=["accuracy"], rollout={"engine": engine})
        assert sum("vllm extra" in each for each in make_plan(config, described_hardware("4x48")).notices) == said


def test_one_gpu_is_synchronous_holds_a_reward_model_too_and_refuses_more_workers(plan):
    judge = {"name": "reward_model", "args": {"model": "m", "gpus": 0.25}}
    result = plan("1x80", SMALL, rewards=[judge])
    config, [notice] = result.config, result.notices
    assert (config.train.max_staleness, config.train.max_staleness, "acts as 0" in notice) == (1, 0, True)
    assert (config.rollout.colocate, gpus_each(config, "learner"), gpus_each(config, "rollout")) == (True, 0.37, 0.37)
    for_sampler = config.rollout.vllm_args["gpu_memory_utilization"] * 80 * GIB
    assert 20 * GIB < for_sampler < 60 * GIB - 18 * 1.54e9, "a quarter is the judge's, and the learner stays"
    with pytest.raises(InputError, match="2 × rollout need 3 GPUs"):
        check_fits(config.with_values({"rollout.workers": 2}), described_hardware("1x80"))


def test_roles_fill_the_nodes_that_are_reserved_for_them_and_no_others(plan):
    learning = Node(64, 8, 1, frozenset({"learner"}), Gpu(80 * GIB))
    hardware = Hardware((learning, Node(64, 8, 3, frozenset({"rollout"}), Gpu(16 * GIB))))
    result = plan(hardware, SMALL, **LARGE_STEPS)
    assert chosen(result) == (8, 1, False, 24, 1)
    assert result.memory.learner.total > 16 * GIB, "planned for its own GPUs"
    with pytest.raises(InputError, match="groupwise_learner have 8"):
        check_fits(result.config.with_values({"learner.workers": 9, "rollout.workers": 1}), hardware)


@pytest.mark.parametrize(
    ("sections", "longest", "named"),
    [
        ({}, 500, {"gradient_checkpointing", "micro_batch_tokens", "offload_optimizer", "rank"}),
        (LORA | {"learner": {"gradient_checkpointing": True}}, 32768, {"max_new_tokens"}),
        ({"learner": {"workers": 2, "offload_optimizer": True}}, None, {"zero_stage", "rank"}),
        (LORA | {"learner": {"workers": 2, "zero_stage": 3}}, None, {"workers"}),
    ],
)
def test_out_of_memory_advice_names_only_settings_that_would_help(sections, longest, named):
    advice = out_of_memory.advice(make_config(**merged({"device": "cuda"}, sections)), longest)
    assert set(re.findall(r"[a-z]+\.([a-z_]+)", advice)) == named


def test_gpu_without_bfloat16_gets_float32():
    hardware = Hardware((Node(8, 1, gpu=Gpu(15 * GIB, bfloat16=False)),))
    config = Config(model={"name": "m"}, data={}, rewards=["accuracy"])
    assert defaults.resolve_device(config, hardware, planning=True).model.dtype == "float32"


@pytest.mark.parametrize(
    ("text", "message"), [("8 GPUs", "Invalid JSON"), ('[{"count": -1, "resources": {}}]', r"NODES\.0\.count: ")]
)
def test_mistake_in_the_autoscalers_limits_is_named(text, message):
    with pytest.raises(InputError, match=message):
        nodes.declared(text)


def test_bfloat16_at_stage_0_runs_as_stage_1_with_a_notice(plan):
    result = plan("4x48", SMALL, learner={"zero_stage": 0})
    assert (result.config.learner.zero_stage, "Using ZeRO stage 1" in result.notices[0]) == (1, True)


def test_only_learners_get_expandable_segments_and_no_actor_loses_nccls_watchdog():
    learner, sampler = (actor_environment(make_config(device="cuda"), role, 8) for role in ("learner", "rollout"))
    assert dict(learner.items() - sampler.items()) == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert [name for name in sampler if "NCCL" in name] == []


@pytest.mark.parametrize(("job", "threads"), [(None, "1"), ({}, "4"), ({"env_vars": {"OMP_NUM_THREADS": "1"}}, "1")])
def test_one_thread_is_the_users_choice_unless_a_jobs_supervisor_set_it(monkeypatch, job, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if job is not None:
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": job}))
    assert actor_environment(make_config(device="cuda"), "learner", 8)["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize("role", ["learner", "rollout", "reward"])
def test_actors_send_no_usage_statistics_and_inherit_no_secrets_of_the_job(monkeypatch, role):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.setenv(handover.VARIABLE, "abc")
    env = actor_environment(make_config(device="cuda"), role, 8)
    assert (env["VLLM_NO_USAGE_STATS"], env[handover.VARIABLE]) == ("1", "")
