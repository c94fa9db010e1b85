"""A real Ray cluster of several nodes on loopback, with token auth, started as KubeRay starts one."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from groupwise.services.cluster.actor_env import PRIVATE_RAY_ENV

BIN = Path(sys.executable).parent
# The switch that keeps Ray to loopback also makes `ray start` refuse to join a cluster. This lifts only the refusal.
_RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
# One for all, since making a client takes longer than a poll's pause.
_CLIENT = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, what, timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)
    return value


def answers(url, verify=True, **options):
    with contextlib.suppress(httpx.TransportError):
        get = _CLIENT.get if verify is True else functools.partial(httpx.get, verify=verify, trust_env=False)
        return get(url, **options).is_success


class Cluster:
    def __init__(self, token="a-token-for-tests"):
        self.home = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))  # socket paths must stay short
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks cloud metadata addresses
        self.port, self.dashboard = free_port(), f"http://127.0.0.1:{free_port()}"
        self.env = os.environ | PRIVATE_RAY_ENV | {"HOME": str(self.home), "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self.headers = {"Authorization": f"Bearer {token}"}
        self.nodes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.nodes):
            self.kill(name)
        shutil.rmtree(self.home, ignore_errors=True)

    def start(self, name, parameters, env=None, cwd=None):
        """`head` first. Each node has a folder of its own, so a job's working directory differs between them."""
        options = (
            {"object-store-memory": 2**27, "include-log-monitor": False} | parameters | {"temp-dir": self.home / name}
        )
        options |= dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0)
        if name == "head":
            options |= {"port": self.port, "ray-client-server-port": free_port(), "dashboard-host": "127.0.0.1"}
            options |= {"dashboard-port": self.dashboard.rpartition(":")[2]}
        joining = "--head" if name == "head" else f"--address=127.0.0.1:{self.port}"
        command = [sys.executable, "-c", _RAY, "start", "--block", joining, *(f"--{k}={v}" for k, v in options.items())]
        log = self.home / f"{name}.log"
        with log.open("wb") as file:
            env = self.env | (env or {}) | {"PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(command, env=env, cwd=cwd or self.home, stdout=file, stderr=file)
        self.nodes[name] = psutil.Process(process.pid)
        until(lambda: "block forever" in log.read_text() or process.poll() is not None, f"the node {name}")
        assert process.poll() is None, log.read_text()
        until(lambda: answers(f"{self.dashboard}/api/jobs/", headers=self.headers), "the Jobs API")

    def processes(self, name):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.nodes[name], *self.nodes[name].children(recursive=True)]
        return []

    def kill(self, name):
        """As when a machine loses power."""
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.pop(name).wait(30)

    def addresses(self):
        """Every host that the nodes' processes listen on or talk to."""
        found = set()
        for process in (each for name in self.nodes for each in self.processes(name)):
            with contextlib.suppress(psutil.NoSuchProcess):
                found |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
        return {address.removeprefix("::ffff:") for address in found}

    def job(self, action, *arguments, cwd=None):
        """Runs `ray job ACTION`."""
        command = [BIN / "ray", "job", action, "--address", self.dashboard, *arguments]
        done = subprocess.run(command, env=self.env, cwd=cwd, capture_output=True, text=True, timeout=400)
        return done.returncode, done.stdout + done.stderr

    def node_count(self):
        answer = _CLIENT.get(f"{self.dashboard}/api/v0/nodes", headers=self.headers).json()
        return sum(each["state"] == "ALIVE" for each in answer["data"]["result"]["result"])

    def job_status(self, name):
        return _CLIENT.get(f"{self.dashboard}/api/jobs/{name}", headers=self.headers).json()["status"]

    def follow(self, name, condition, what):
        """Waits for something that the job should bring about before it ends."""

        def reached():
            ended = self.job_status(name) in ("FAILED", "SUCCEEDED", "STOPPED")
            return condition() or (ended and "ended")

        assert until(reached, what) != "ended", f"the job ended before {what}:\n{self.job('logs', name)[1]}"
