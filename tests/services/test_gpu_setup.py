"""A GPU node's driver and compiler are checked before any model is loaded."""

import json
import os
import shutil
import subprocess
import sysconfig
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchmarks.harness import Trainer, write_task
from groupwise import Config, InputError
from groupwise.services import local
from groupwise.services.cli.app import app
from groupwise.services.cluster import machine, ray_compat
from groupwise.services.cluster.compiler import compiler_problem
from groupwise.services.planning.gpu_setup import check_gpu_nodes
from groupwise.services.planning.hardware import MAX_NODES, GpuSetup, Hardware, Node
from groupwise.services.selftest.survey import gpu_problem
from tests.support.nodes import Cluster

NO_COMPILER = GpuSetup(("H100",), compiler_problem="has no C compiler")
PLAIN = {"learner": {"kernels": "plain", "head": "plain"}, "rollout": {"engine": "transformers"}}


def config_with(**sections):
    return Config(**{"model": {"name": "m"}, "data": {}, "rewards": ["accuracy"]} | sections)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Gives this machine one card under that driver, and a `libcuda` that is a real library. torch needs CUDA 13."""

    def install(release, cuda, *, libcuda=None, status=0):
        answers = {
            "nvmlInit": None,
            "nvmlDeviceGetCount": 1,
            "nvmlDeviceGetHandleByIndex": 0,
            "nvmlDeviceGetName": "H100",
            "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=80 * 2**30),
            "nvmlSystemGetDriverVersion": release,
            "nvmlSystemGetCudaDriverVersion": cuda,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(ray_compat.nvml(), name, lambda *_, answer=answer: answer)
        source = f"int cuDriverGetVersion(int* v) {{ *v = {libcuda or cuda}; return 0; }}"
        source += f"int cuInit(int flags) {{ return {status}; }}"
        subprocess.run(
            ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source.encode(), check=True
        )
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(machine, "_torch_build", lambda: ("2.13.0", "13.0"))

    return install


@pytest.mark.parametrize(
    ("release", "cuda", "compatibility", "named"),
    [
        ("580.95.05", 13000, {}, None),
        ("550.54.15", 12040, {}, "driver 550.54.15 for CUDA 12.4, which is too old for torch 2.13.0 and its CUDA 13.0"),
        ("550.54.15", 12040, {"libcuda": 13000}, None),
        ("550.54.15", 13000, {"libcuda": 13000}, None),
        ("550.54.15", 13000, {"libcuda": 13000, "status": 804}, "forward-compatibility libraries fail there"),
    ],
)
def test_old_driver_is_named_unless_forward_compatibility_works(driver, release, cuda, compatibility, named):
    driver(release, cuda, **compatibility)
    problem = machine.inspect_gpus().driver_problem
    assert (named in problem and problem.endswith("to 580 or later")) if named else problem is None


def test_torchs_build_is_read_rightly_without_importing_it():
    import torch

    assert machine._torch_build() == (torch.__version__, torch.version.cuda)


@pytest.mark.parametrize("command", ["check", "eval"])
def test_command_does_not_fall_to_the_cpu_under_an_old_driver(driver, tmp_path, models, monkeypatch, command):
    driver("550.54.15", 12040)
    monkeypatch.setattr(local.LocalScorer, "open", None)  # it is the first to load a model
    config = write_task(tmp_path, models(), device="auto")
    with pytest.raises(InputError, match=r"^this machine has NVIDIA driver 550.*580 or later.*set device to cpu$"):
        CliRunner().invoke(app, [command, str(config)], catch_exceptions=False)


def test_old_driver_does_not_stop_who_chose_the_cpu_or_hid_the_gpus(driver, monkeypatch):
    driver("550.54.15", 12040)
    check_gpu_nodes(config_with(device="cpu"), local.this_machine())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.own_gpus() is None


@pytest.mark.parametrize(("code", "named"), [("LIB_RM_VERSION_MISMATCH", True), ("LIBRARY_NOT_FOUND", False)])
def test_driver_that_awaits_a_reboot_is_not_taken_for_no_gpu(monkeypatch, code, named):
    nvml = ray_compat.nvml()

    def fail():
        raise nvml.NVMLError(getattr(nvml, f"NVML_ERROR_{code}"))

    monkeypatch.setattr(nvml, "nvmlInit", fail)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    setup = machine.own_gpus()
    assert "reboot" in setup.driver_problem if named else setup is None


@pytest.mark.parametrize(
    ("programs", "chosen", "headers", "named"),
    [
        (["gcc"], None, "own", None),
        (["clang"], None, "own", None),
        (["cc"], None, "own", "no C compiler: neither gcc nor clang is on PATH; install gcc"),
        (["cc"], "cc", "own", None),
        (["gcc"], "gcc -O2", "own", "CC is 'gcc -O2', which is no program"),
        (["gcc"], shutil.which("false"), "own", "that cannot build a library"),
        (["gcc"], None, "none", "no Python.h in"),
        (["gcc"], None, "CPATH", None),
        ([], None, "none", "no C compiler (neither gcc nor clang is on PATH) and no Python.h in"),
    ],
)
def test_compiler_is_refused_exactly_when_tritons_own_build_fails(
    tmp_path, monkeypatch, programs, chosen, headers, named
):
    from triton.runtime.build import _build

    for name, real in (dict.fromkeys(programs, "gcc") | {"as": "as", "ld": "ld"}).items():
        (tmp_path / name).symlink_to(shutil.which(real))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", chosen) if chosen else monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("CPATH", sysconfig.get_path("include") if headers == "CPATH" else "")
    if headers != "own":
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path / "include")})
    (tmp_path / "module.c").write_text("#include <Python.h>\n")

    def build():
        return _build("module", str(tmp_path / "module.c"), str(tmp_path), [], [], [], [])

    if named:
        assert named in compiler_problem()
        with pytest.raises((RuntimeError, OSError, subprocess.CalledProcessError)):
            build()
    else:
        assert (compiler_problem(), os.path.exists(build())) == (None, True)


@pytest.mark.parametrize(
    ("sections", "role", "user"),
    [
        (PLAIN, None, None),
        (PLAIN | {"rollout": {"engine": "vllm"}}, None, "for vLLM"),
        (PLAIN | {"rollout": {"engine": "vllm"}}, "learner", None),
        (PLAIN | {"learner": {"head": "plain"}}, None, "for the learner"),
        (PLAIN | {"learner": {}}, "rollout", None),
        ({"device": "cpu"}, None, None),
    ],
)
def test_missing_compiler_is_refused_only_where_triton_would_run(sections, role, user):
    """With a `role`, the node is kept for that, and a sound one has the other."""
    roles = frozenset([role] if role else [])
    others = Node(8, 1, roles=frozenset({"learner", "rollout"} - roles if role else []), setup=GpuSetup(("H100",)))
    hardware = Hardware((Node(8, 1, roles=roles, setup=NO_COMPILER, name="the node b"), others))
    if user:
        with pytest.raises(InputError, match=f"^the node b has no C compiler .*{user}") as refusal:
            check_gpu_nodes(config_with(**sections), hardware)
        assert gpu_problem(NO_COMPILER, 1, config_with(**sections)) in str(refusal.value), "the self-test says the same"
    else:
        check_gpu_nodes(config_with(**sections), hardware)


def test_recurrent_layers_need_the_compiler_where_fla_is_installed(architectures):
    setup = GpuSetup(("H100",), compiler_problem="has no C compiler", has_fla=True)
    dense, hybrid = (config_with(**PLAIN, model={"name": architectures(name)}) for name in ("Qwen3-8B", "Qwen3.5-4B"))
    assert (gpu_problem(setup, 1, dense), gpu_problem(NO_COMPILER, 1, hybrid)) == (None, None)
    assert "recurrent layers" in gpu_problem(setup, 1, hybrid)


@pytest.mark.slow
def test_train_names_an_unfit_node_whether_it_joins_later_or_is_there_and_starts_no_worker(tmp_path, models):
    config = write_task(tmp_path, models(), device="cuda")
    with Cluster() as cluster:
        cluster.env.pop("TORCHDYNAMO_DISABLE", None)
        cluster.start("head", {"num-cpus": 0, "num-gpus": 0})
        env = cluster.env | {"RAY_ADDRESS": f"127.0.0.1:{cluster.port}"}
        limits = {MAX_NODES: json.dumps([{"count": 1, "resources": {"CPU": 2, "GPU": 1}, "memory_gib": 32}])}
        with Trainer(config, env=env | limits) as early:
            early.until(lambda: early.look().get("state") == "waiting_for_capacity", "the wait for a node")
            cluster.start("late", {"num-cpus": 2, "num-gpus": 1}, {"CC": "no-such-cc"})
            assert (early.wait(), "CC is 'no-such-cc'" in early.output) == (2, True), early.output
        assert "GiB of its 32.0;" in early.output
        with Trainer(config, env=env) as second:
            assert (second.wait(), "CC is 'no-such-cc'" in second.output) == (2, True), second.output
    assert "Training" not in second.output
    assert [log.name for log in second.run.logs_dir.iterdir()] == ["driver.log"]
