"""Helm, kubectl and a real API server on loopback."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.support.needs import require
from tests.support.nodes import answers, free_port, until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "groupwise"
TOOLS = ROOT / ".tools" / "kubernetes" / "bin"


def tool(name, *arguments, kubeconfig=os.devnull, text=None):
    """The output, or an AssertionError with the complaint."""
    command = [require(TOOLS / name, "run make kubernetes"), *map(str, arguments)]
    env = os.environ | {"KUBECONFIG": str(kubeconfig)}
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def render(*arguments, values=None, release="demo"):
    text = tool("helm", "template", release, CHART, *arguments, "--values", "-", text=json.dumps(values or {}))
    return [each for each in yaml.safe_load_all(text) if each]


def only(objects, kind):
    [found] = (each for each in objects if each["kind"] == kind)
    return found


def ray_groups(objects):
    """The head and the worker groups by name, of a RayCluster or a RayJob."""
    [spec] = (each["spec"] for each in objects if each["kind"] in ("RayCluster", "RayJob"))
    spec = spec.get("rayClusterSpec", spec)
    return {"head": spec["headGroupSpec"]} | {each["groupName"]: each for each in spec["workerGroupSpecs"]}


def pod_templates(objects):
    templates = {name: group["template"] for name, group in ray_groups(objects).items()}
    for each in objects:
        if each["kind"] == "Deployment":
            templates["service"] = each["spec"]["template"]
        elif each["kind"] == "RayJob":
            templates["submitter"] = each["spec"]["submitterPodTemplate"]
        elif each["kind"] == "Pod":
            templates["selftest"] = {"metadata": each["metadata"], "spec": each["spec"]}
    return templates


def start_parameters(group):
    """A group's `rayStartParams` as `ray start` gets them, which is through a shell."""
    words = subprocess.check_output(["sh", "-c", "printf '%s\\n' " + " ".join(group["rayStartParams"].values())])
    return dict(zip(group["rayStartParams"], words.decode().splitlines(), strict=True))


@contextlib.contextmanager
def api_server(folder):
    """Yields a kubeconfig."""
    etcd, peer, port = (free_port() for _ in range(3))
    (folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
    key = folder / "certificates" / "apiserver.key"  # which the server makes before it reads the other keys
    commands = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": f"http://127.0.0.1:{etcd}",
            "advertise-client-urls": f"http://127.0.0.1:{etcd}",
            "listen-peer-urls": f"http://127.0.0.1:{peer}",
        },
        "kube-apiserver": {
            "etcd-servers": f"http://127.0.0.1:{etcd}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "cert-dir": key.parent,
            "token-auth-file": folder / "tokens.csv",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": "https://127.0.0.1",
            "service-cluster-ip-range": "10.0.0.0/24",
        },
    }
    server = f"https://127.0.0.1:{port}"
    config = {
        "clusters": [{"name": "test", "cluster": {"server": server, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": "admin-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    with contextlib.ExitStack() as stack:
        for name, options in commands.items():
            command = [require(TOOLS / name, "run make kubernetes"), *(f"--{k}={v}" for k, v in options.items())]
            log = stack.enter_context((folder / f"{name}.log").open("wb"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
        token = {"Authorization": "Bearer admin-token"}
        until(lambda: answers(f"{server}/readyz", headers=token, verify=False), f"the API server in {folder}", 90)
        yield folder / "kubeconfig"
