"""What the Makefile would run on machines with and without a GPU, told apart by a stand-in for nvidia-smi."""

import shlex
import shutil
import subprocess

import pytest

from groupwise import load_config
from tests.support.chart import ROOT

WORKING = "echo 'GPU 0: NVIDIA L4 (UUID: GPU-1)'; echo 'GPU 1: NVIDIA L4 (UUID: GPU-2)'"
SUITE = "--numprocesses=2 --dist=loadfile --no-loadscope-reorder"
QUICK, SLOW = f'{SUITE} -m "not slow"', f"{SUITE} -m slow"
EMULATED = "--numprocesses=2 --dist=loadfile -m device --device=emulated"
REAL = "-m device --device=cuda"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def make(tmp_path):
    """Runs make with a PATH of its own, which hides the machine's nvidia-smi."""
    (tmp_path / "grep").symlink_to(shutil.which("grep"))

    def call(*arguments, nvidia_smi=None):
        if nvidia_smi:
            script(tmp_path / "nvidia-smi", nvidia_smi)
        command = [shutil.which("make"), "--file", ROOT / "Makefile", *arguments]
        env = {"PATH": str(tmp_path), "GPU": "0"}  # a variable that users set for other tools
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return call


def arguments_of(program, done):
    assert (done.returncode, done.stderr) == (0, "")
    return [line.partition(program)[2].strip() for line in done.stdout.splitlines() if program in line]


@pytest.mark.parametrize(
    ("nvidia_smi", "settings", "gpu"),
    [
        (WORKING, [], True),
        (WORKING, ["GPU="], False),
        (None, [], False),
        ("echo 'No devices found.'", [], False),
        ("echo 'Failed to initialize NVML: GPU access blocked by the operating system'; exit 255", [], False),
    ],
    ids=["gpu", "cpu-forced", "no-driver", "no-card", "broken-driver"],
)
def test_targets_use_a_gpu_and_vllms_own_build_only_where_one_works(make, nvidia_smi, settings, gpu):
    def planned(target, program):
        return arguments_of(program, make("--dry-run", target, *settings, nvidia_smi=nvidia_smi))

    for target in ("install", "demo", "test", "test-slow", "test-device"):
        [sync] = planned(target, "uv pip install")
        assert ("--extra vllm " in sync, "--group vllm-cpu" in sync) == (gpu, not gpu)
    assert planned("test", "bin/pytest") == ([QUICK, REAL] if gpu else [QUICK])
    assert planned("test-slow", "bin/pytest") == ([SLOW] if gpu else [SLOW, f"{EMULATED} --one-case-each"])
    assert planned("test-device", "bin/pytest") == [REAL if gpu else EMULATED]
    [sync], [tests] = planned("test-cuda", "uv pip install"), planned("test-cuda", ".venv-cuda/bin/pytest")
    assert ("--python .venv-cuda " in sync, "--extra vllm " in sync) == (True, True)
    assert tests.endswith(f"--device={'cuda' if gpu else 'stand-in'} tests/cuda")
    path, _, *overrides = planned("demo", "groupwise train")[0].split()
    config = load_config(ROOT / path, overrides)
    assert (config.device, config.rollout.engine) == (("cuda", "vllm") if gpu else ("cpu", "transformers"))


def test_ci_runs_each_part_of_test_all_once(make):
    def passes(*arguments):
        return arguments_of("bin/pytest", make("--dry-run", *arguments, "ARGS="))

    lines = (ROOT / ".ci" / "run").read_text().splitlines()
    calls = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("make ")]
    everything = passes("test-all")
    assert everything == [*passes("test"), *passes("test-slow"), *passes("test-cuda")]
    assert sorted(command for arguments in calls for command in passes(*arguments)) == sorted(everything)


def test_environments_take_the_optimized_python_once_it_is_installed(make, tmp_path):
    def pythons():
        done = make("--dry-run", "install", "install-cuda")
        return [line.split()[3] for line in arguments_of("uv venv", done)]

    assert pythons() == [".tools/bin/python"] * 2
    (tmp_path / ".tools/python/bin").mkdir(parents=True)
    (tmp_path / ".tools/python/bin/python").touch()
    assert pythons() == [".tools/python/bin/python"] * 2


def test_arguments_of_the_demo_win_over_the_gpus_overrides(make):
    done = make("--dry-run", "demo", "ARGS=rollout.engine=transformers", nvidia_smi=WORKING)
    path, _, *overrides = arguments_of("groupwise train", done)[0].split()
    config = load_config(ROOT / path, overrides)
    assert (config.device, config.rollout.engine) == ("cuda", "transformers")


@pytest.mark.parametrize(
    ("selection", "code", "passes"), [("", 0, True), ("", 1, False), ("", 5, False), ("a", 5, True), ("a", 1, False)]
)
def test_slow_suite_fails_with_the_device_tests_unless_its_arguments_select_none(
    make, tmp_path, selection, code, passes
):
    script(tmp_path / "pytest", f'case "$*" in *--device=*) exit {code};; esac')
    installed = [f"--assume-old={target}" for target in ("install", "browser", "sandbox")]
    assert (make(*installed, "test-slow", f"BIN={tmp_path}", f"ARGS={selection}").returncode == 0) == passes
