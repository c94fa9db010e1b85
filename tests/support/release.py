"""A rendered release of the chart, whose pods run as processes of this machine."""

import base64
import contextlib
import subprocess

import httpx

from tests.support.chart import only, pod_templates, ray_groups, render, start_parameters
from tests.support.nodes import answers, free_port, until

SMALL = {"cpus": 2, "shmGiB": 1}


class Release:
    def __init__(self, volume, **values):
        groups = {"head": SMALL} | dict.fromkeys(("learner", "rollout", "reward"), SMALL | {"gpus": 0})
        self.port = free_port()
        service = {"host": "127.0.0.1", "port": self.port}
        self.objects = render(values=groups | {"storage": {"mountPath": str(volume)}, "service": service} | values)
        self.secret = {k: base64.b64decode(v).decode() for k, v in only(self.objects, "Secret")["data"].items()}

    def container(self, name):
        return pod_templates(self.objects)[name]["spec"]["containers"][0]

    def env(self, name):
        return {
            variable["name"]: variable.get("value") or self.secret[variable["valueFrom"]["secretKeyRef"]["key"]]
            for variable in self.container(name)["env"]
            if variable["name"] != "HF_TOKEN"
        }

    def start(self, cluster, *names):
        for name in names or ray_groups(self.objects):
            cluster.start(name, start_parameters(ray_groups(self.objects)[name]), self.env(name))

    @contextlib.contextmanager
    def service(self, cluster):
        head = "http://demo-head-svc:8265"
        env = {name: value.replace(head, cluster.dashboard) for name, value in self.env("service").items()}
        container, url = self.container("service"), f"http://127.0.0.1:{self.port}"
        with subprocess.Popen(container["command"], env={"PATH": cluster.env["PATH"]} | env) as process:
            try:
                until(lambda: answers(url + container["readinessProbe"]["httpGet"]["path"]), "the service")
                yield httpx.Client(base_url=url, headers={"Authorization": f"Bearer {self.secret['api_token']}"})
            finally:
                process.kill()
