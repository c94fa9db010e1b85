"""The command of the pod of `helm test`, on a real Ray cluster with a process for each of the chart's pods."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from benchmarks.harness import GROUPWISE
from tests.support.chart import only, pod_templates, render
from tests.support.nodes import Cluster, until
from tests.support.release import Release

pytestmark = pytest.mark.slow


def container(objects):
    pod = only(objects, "Pod")["metadata"]
    assert (pod["name"], pod["annotations"]["helm.sh/hook"]) == ("demo-selftest", "test")
    return pod_templates(objects)["selftest"]["spec"]["containers"][0]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The release, its cluster, and a folder whose programs come first on the head."""
    volume, programs = tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("bin")
    release = Release(volume, rollout={"replicas": 0})
    with Cluster(release.secret["auth_token"]) as cluster:
        cluster.env["PATH"] = f"{programs}:{cluster.env['PATH']}"
        release.start(cluster)
        yield release, cluster, programs


def helm_test(release, cluster):
    env = {k: v.replace("http://demo-head-svc:8265", cluster.dashboard) for k, v in release.env("selftest").items()}
    assert env["RAY_API_SERVER_ADDRESS"] == cluster.dashboard
    env |= {name: cluster.env[name] for name in ("PATH", "HOME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")}
    return subprocess.run(container(release.objects)["command"], env=env, capture_output=True, text=True, timeout=500)


def test_selftest_passes_as_a_job_and_leaves_nothing_on_the_volume(installed):
    release, cluster, _ = installed
    done = helm_test(release, cluster)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("ok ")]
    assert passed == ["versions", "gpus", "storage", "workers", "broadcast", "gradient", "parity", "resume"]
    assert "is read and written by all 3 nodes" in done.stdout
    assert list(Path(release.env("head")["GROUPWISE_RUNS_DIR"]).iterdir()) == []
    assert json.loads(json.loads(release.env("selftest")["JOB_RUNTIME_ENV"])["env_vars"]["GROUPWISE_MAX_NODES"]) == [
        {
            "count": 1,
            "memory_gib": 64,
            "resources": {"CPU": 2, "GPU": 0, "groupwise_learner": 1, "groupwise_rollout": 1},
        },
        {"count": 1, "memory_gib": 16, "resources": {"CPU": 2, "GPU": 0, "groupwise_reward": 1}},
    ]


def test_node_that_lacks_the_storage_is_named(installed, tmp_path):
    """The path leads to each process's own working directory: one folder for these nodes, another for the newcomer."""
    _, cluster, _ = installed
    cluster.start("apart", {"num-cpus": 1}, cwd=tmp_path)
    try:
        env = cluster.env | {"RAY_ADDRESS": f"127.0.0.1:{cluster.port}", "GROUPWISE_RUNS_DIR": "/proc/self/cwd"}
        done = subprocess.run([GROUPWISE, "selftest", "--json"], env=env, cwd=cluster.home, capture_output=True)
    finally:
        cluster.nodes["apart"].terminate()
    checks = {each["name"]: each for each in json.loads(done.stdout)["checks"]}
    assert (done.returncode, checks["versions"]["passed"], checks["storage"]["passed"]) == (1, True, False)
    assert len(re.findall(r"the node \S+ \(127\.0\.0\.1, \w+\) does not see /proc", checks["storage"]["detail"])) == 1
    assert checks["gradient"]["detail"] == "not run, since storage failed"


def test_pod_fails_if_its_job_fails_or_is_stopped(installed):
    release, cluster, programs = installed
    own_id = """$(echo "$RAY_JOB_CONFIG_JSON_ENV_VAR" | grep -o 'selftest-[0-9]*' | head -1)"""
    endings = {
        "no broadcast": "echo no broadcast; exit 1",
        "was stopped": f"ray job stop --address {cluster.dashboard} {own_id}",
    }
    try:
        for words, stand_in in endings.items():
            (programs / "groupwise").write_text(f"#!/bin/sh\n{stand_in}\n")
            (programs / "groupwise").chmod(0o755)
            done = helm_test(release, cluster)
            assert (done.returncode, words in done.stdout) == (1, True), done.stdout
    finally:
        (programs / "groupwise").unlink()


def test_service_of_a_standing_cluster_submits_to_its_head(installed):
    release, cluster, _ = installed
    config = {"model": {"name": "m"}, "data": {"train": "absent.jsonl"}, "rewards": ["accuracy"]}
    with release.service(cluster) as client:
        assert httpx.get(client.base_url.join("/v1/runs")).status_code == 401
        assert client.post("/v1/runs", json={"id": "probe", "config": config}).status_code == 201
        error = until(lambda: client.get("/v1/runs/probe").json()["error"], "the trainer's answer")
    assert "absent.jsonl" in error
    shutil.rmtree(Path(release.env("head")["GROUPWISE_RUNS_DIR"], "probe"))


def test_pod_fails_in_job_mode_and_says_what_to_do():
    pod = container(render(values={"mode": "job", "job": {"config": {"seed": 1}}}))
    done = subprocess.run(pod["command"], capture_output=True, text=True)
    assert (done.returncode, "--set mode=cluster" in done.stdout) == (1, True)
