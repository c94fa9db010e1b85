"""`rollout.vllm_args` takes only what leaves the sampler's log-probs alone."""

import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import write_task
from groupwise import InputError
from groupwise.config.vllm_args import ANY_VALUE, SOME_VALUES, check_max_model_len, checked_vllm_args
from groupwise.rundir.directory import RunDirectory
from groupwise.services.cli.export import export_checkpoint
from groupwise.services.orchestrator.resume import find_start, saved_config
from tests.support import devices
from tests.support.tiny import make_config

ROOT = Path(__file__).parents[2]


def checked(arguments, engine="vllm", **sections):
    return checked_vllm_args(make_config(rollout={"engine": engine, "vllm_args": arguments}, **sections))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hf_overrides": {"rope_theta": 5}}, "hf_overrides is refused: .*not the learner's.*model.yarn_factor"),
        ({"speculative_config": {"method": "ngram"}}, "speculative_config is refused: .*wrong log-probs"),
        ({"spec_method": "ngram"}, "spec_method is refused: .*wrong log-probs"),
        ({"quantization": "fp8"}, "quantization is refused: .*quantised"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype is refused: .*fp8.*it may be auto$"),
        ({"mamba_ssm_cache_dtype": "float16"}, "mamba_ssm_cache_dtype is refused: a cache in another dtype"),
        ({"attention_backend": "TURBOQUANT"}, "attention_backend is refused: .*FLASH_ATTN"),
        ({"attention_config": {"backend": "NO_ATTENTION"}}, r"attention_config\.backend is refused"),
        ({"attention_config": {"use_non_causal": True}}, r"attention_config\.use_non_causal is refused: it changes"),
        ({"compilation_config": {"mode": 0, "inductor_passes": {"a": "b"}}}, "inductor_passes is refused: it is not"),
        ({"compilation_config": '{"backend": "mine"}'}, "compilation_config is refused: it must be a mapping"),
        ({"compilation_config.mode": 0}, "as a nested mapping"),
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode is refused: groupwise sets it"),
        ({"tensor_model_parallel_size": 2}, "verl's name for rollout.tensor_parallel"),
        ({"free_cache_engine": True, "swap_space": 4}, "engine is refused: it is not needed.*\n.*it is not needed"),
        ({"gpu-memory-utilisation": 0.5}, "did you mean 'gpu_memory_utilization'"),
        ({"dtype": "half", "seed": 1, "load_format": "dummy"}, "dtype is refused.*\n.*load_format is refused"),
    ],
)
def test_argument_that_may_change_the_logprobs_is_refused_by_name_with_its_reason(arguments, message):
    with pytest.raises(InputError, match=message):
        checked(arguments)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("gpu_memory_utilization", ["high", 60, 0, True, float("nan"), [0.5]], "a number above 0 and at most 1$"),
        ("gpu_memory_utilization", ["0.6"], "a number .*YAML reads this value as text"),
        ("kv_cache_memory_bytes", ["4G", 0, 0.5, 10**400], "a whole number of bytes"),
        ("max_num_seqs", [-3, 2.5, True, 2**31], "a whole number from 1"),
        ("max_model_len", [-1, "auto"], "a whole number from 1"),
        ("enforce_eager", ["banana", "false"], "true or false"),
        ("cudagraph_capture_sizes", [8, [0]], "a list"),
    ],
)
def test_value_of_the_wrong_type_or_out_of_range_is_refused(name, values, message):
    for value in values:
        with pytest.raises(InputError, match=f"{name} is refused: it must be {message}"):
            checked({name: value})


@pytest.mark.parametrize(
    ("sections", "context", "needed", "setting"),
    [
        ({}, None, 3072, "sampling"),
        ({}, 2500, 2500, "sampling"),
        ({"eval": {"max_new_tokens": 4096}}, 8192, 5120, "eval"),
        ({"episode": {"function": "mine.py:play", "max_context_tokens": 2000}}, 8192, 2000, "sampling"),
    ],
)
def test_max_model_len_must_hold_the_longest_sequence(sections, context, needed, setting):
    def check(length):
        lengths = {"data": {"max_prompt_tokens": 1024}, "sampling": {"max_new_tokens": 2048}}
        rollout = {"engine": "vllm", "vllm_args": {"max_model_len": length}}
        check_max_model_len(make_config(rollout=rollout, **lengths, **sections), context)

    check(needed)
    with pytest.raises(InputError, match=rf"may have {needed:,}\. .*{setting}\.max_new_tokens"):
        check(needed - 1)


def test_allowed_arguments_pass_as_they_are_and_a_null_removes_any():
    arguments = {"gpu_memory_utilization": 0.5, "kv_cache_dtype": "auto", "attention_backend": "triton_attn"}
    arguments |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1]}}
    arguments |= {"kernel_config": {"enable_jit_warmup": False}, "enable_prefix_caching": False}
    assert checked(arguments | {"quantization": None}) == arguments
    assert checked({"quantization": "fp8"}, engine="transformers") == {}
    with pytest.raises(InputError, match="router_replay needs vLLM's prefix cache"):
        checked(arguments, learner={"router_replay": True})


def test_commands_refuse_with_status_2_before_they_read_the_model_or_import_vllm(tmp_path):
    rollout = {"engine": "auto", "vllm_args": {"hf_overrides": {"key": "hunter22"}}}
    config = write_task(tmp_path, str(tmp_path), rollout=rollout)
    code = (
        "import atexit, sys; atexit.register(lambda: print({'vllm'} & set(sys.modules)));"
        "from groupwise.services.cli.app import main; main()"
    )
    for command in (["check", "--gpus", "8x80"], ["train"]):
        done = subprocess.run([sys.executable, "-c", code, *command, config], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (2, "set()\n"), done.stderr
        assert "rollout.vllm_args.hf_overrides is refused" in done.stderr
        assert "hunter22" not in done.stderr


def test_released_run_with_a_refused_argument_is_exported_and_resumes_without_it(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path, dirs_exist_ok=True)
    run = RunDirectory(tmp_path / "run")
    text = run.config_file.read_text().replace("/tmp/fixture", str(tmp_path))
    text = text.replace("vllm_args: {}", "vllm_args: {quantization: fp8}")
    run.config_file.write_text(text.replace("engine: transformers", "engine: vllm"))
    with pytest.raises(InputError, match="quantization is refused"):
        checked_vllm_args(saved_config(run))
    assert export_checkpoint(run.path, tmp_path / "exported", None)[0].startswith("Wrote step")
    config, identity = saved_config(run).with_values({"rollout.vllm_args": {}}), run.identity()
    del identity["run_id"]
    assert find_start(run, config, identity, fresh=False, from_step=None, allow_changes=False).checkpoint


def test_manual_lists_exactly_the_allowed_arguments():
    table = (ROOT / "docs" / "config.md").read_text().partition("| For | Arguments |\n")[2].partition("\n\n")[0]
    listed = set()
    for heading, names in re.findall(r"^\| (.*?) \| (.*) \|$", re.sub(r"\(.*?\)", "", table), re.MULTILINE):
        inside = "".join(f"{name}." for name in re.findall(r"`(\w+)`", heading))
        listed |= {inside + name for name in re.findall(r"`(\w+)`", names)}
    assert listed == {*ANY_VALUE, *SOME_VALUES}


@pytest.mark.slow
@pytest.mark.skipif(devices.lacks_vllm(), reason="this GPU machine has no vLLM for its CPU")
def test_installed_vllm_has_every_allowed_argument():
    from vllm import AsyncEngineArgs
    from vllm.config import AttentionConfig, CompilationConfig, KernelConfig

    owners = {"": AsyncEngineArgs, "attention_config.": AttentionConfig, "kernel_config.": KernelConfig}
    owners["compilation_config."] = CompilationConfig
    known = {prefix + field.name for prefix, owner in owners.items() for field in dataclasses.fields(owner)}
    assert {*ANY_VALUE, *SOME_VALUES} - known == set()


@pytest.mark.slow
@pytest.mark.skipif(devices.lacks_vllm(), reason="this GPU machine has no vLLM for its CPU")
def test_engine_gets_the_allowed_arguments_and_refuses_what_would_make_it_another_model(models):
    from groupwise.rollout.engines.vllm.arguments import engine_arguments

    def arguments(name, **given):
        settings = {"float32_head": True, "yarn_factor": 2}
        return engine_arguments(
            make_config(models(name), model=settings, rollout={"engine": "vllm", "vllm_args": given})
        )

    made = arguments("llama", max_num_seqs=3)
    assert made["max_num_seqs"] == 3
    assert made["hf_overrides"].keys() == {"head_dtype", "rope_parameters", "max_position_embeddings"}
    with pytest.raises(InputError, match="quantization is refused"):
        arguments("llama", quantization="fp8")
    with pytest.raises(InputError, match="max_model_len is refused"):
        arguments("llama", max_model_len=8)
    with pytest.raises(InputError, match="vLLM ignores the sliding window"):
        arguments("qwen2_moe")
