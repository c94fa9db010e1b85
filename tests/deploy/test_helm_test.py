"""How the pod of `helm test` ends. Its command runs against a real Ray head, with a stand-in for the self-test."""

import base64
import json
import subprocess

import pytest

from tests.support.chart import only, pod_templates, render
from tests.support.nodes import Cluster

pytestmark = pytest.mark.slow


def container(objects):
    pod = only(objects, "Pod")["metadata"]
    assert (pod["name"], pod["annotations"]["helm.sh/hook"]) == ("demo-selftest", "test")
    return pod_templates(objects)["selftest"]["spec"]["containers"][0]


def test_pod_succeeds_only_if_the_job_does(tmp_path):
    objects = render(values={"rollout": {"replicas": 0}})
    pod = container(objects)
    secret = {key: base64.b64decode(value).decode() for key, value in only(objects, "Secret")["data"].items()}
    env = {each["name"]: each.get("value") or secret[each["valueFrom"]["secretKeyRef"]["key"]] for each in pod["env"]}
    stand_in = tmp_path / "groupwise"

    with Cluster(secret["auth_token"]) as cluster:
        cluster.start("head", {"num-cpus": 0}, {"PATH": f"{tmp_path}:{cluster.env['PATH']}"})
        env = {name: value.replace("http://demo-head-svc:8265", cluster.dashboard) for name, value in env.items()}
        assert env["RAY_API_SERVER_ADDRESS"] == cluster.dashboard
        env |= {name: cluster.env[name] for name in ("PATH", "HOME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")}

        def run(job):
            stand_in.write_text(f"#!/bin/sh\n{job}\n")
            stand_in.chmod(0o755)
            return subprocess.run(pod["command"], env=env, capture_output=True, text=True, timeout=200)

        passed = run(f'echo "asked for $*"; echo "$GROUPWISE_MAX_NODES" > {tmp_path}/nodes')
        failed = run("echo 'no broadcast'; exit 1")
        own_id = """$(echo "$RAY_JOB_CONFIG_JSON_ENV_VAR" | grep -o 'selftest-[0-9]*' | head -1)"""
        stopped = run(f"ray job stop --address {cluster.dashboard} {own_id}")

    assert (passed.returncode, "asked for selftest\n" in passed.stdout) == (0, True), passed.stdout + passed.stderr
    assert (failed.returncode, "no broadcast" in failed.stdout) == (1, True)
    assert (stopped.returncode, "was stopped" in stopped.stdout) == (1, True), stopped.stdout
    assert json.loads((tmp_path / "nodes").read_text()) == [
        {"count": 1, "resources": {"CPU": 8, "GPU": 1, "groupwise_learner": 1, "groupwise_rollout": 1}},
        {"count": 1, "resources": {"CPU": 4, "GPU": 0, "groupwise_reward": 1}},
    ]


def test_pod_fails_in_job_mode_and_says_what_to_do():
    pod = container(render(values={"mode": "job", "job": {"config": {"seed": 1}}}))
    done = subprocess.run(pod["command"], capture_output=True, text=True)
    assert (done.returncode, "--set mode=cluster" in done.stdout) == (1, True)
