"""The Helm chart, rendered, and installed on a real kube-apiserver. No operator runs, so no pod starts."""

import dataclasses
import json
import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from groupwise import load_config
from groupwise.services.api.prometheus import _GAUGES
from groupwise.services.cluster import nodes
from groupwise.services.planning.hardware import GIB, MAX_NODES, Gpu, Hardware, Node
from groupwise.services.planning.host_memory import plan_host_memory
from groupwise.services.planning.planner import make_plan
from tests.support.chart import CHART, ROOT, api_server, only, pod_templates, ray_groups, render, start_parameters, tool
from tests.support.needs import SHARED, require
from tests.support.nodes import until

pytestmark = pytest.mark.slow

EXAMPLES = CHART / "examples"
ARGUMENTS = {
    "defaults": [],
    "one-gpu": ["--values", EXAMPLES / "one-gpu.values.yaml"],
    "one-node": ["--values", EXAMPLES / "one-node.values.yaml"],
    "four-nodes": [
        *("--values", EXAMPLES / "four-nodes.values.yaml"),
        *("--set-file", f"job.config={EXAMPLES / 'four-nodes.config.yaml'}"),
    ],
    "everything": ["--values", Path(__file__).with_name("everything.values.yaml")],
}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    crds = Path(os.environ.get("KUBERAY_CRDS_DIR") or SHARED / "data" / "kuberay-crds")
    require(crds, "set KUBERAY_CRDS_DIR")
    folder = tmp_path_factory.mktemp("kubernetes")
    with api_server(folder) as kubeconfig:

        def call(name, *arguments, text=None):
            cache = ["--cache-dir", folder / "cache"] if name == "kubectl" else []
            return tool(name, *arguments, *cache, kubeconfig=kubeconfig, text=text)

        call("kubectl", "apply", "--server-side", "--filename", crds)
        until(lambda: call("kubectl", "api-resources", "-o=name").count(".ray.io") == 2, "the CRDs")
        call("kubectl", "create", "serviceaccount", "default")
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        call("kubectl", "create", "--filename", "-", text=json.dumps(runtime | {"handler": "nvidia"}))
        yield call


def validate(kubernetes, objects):
    strictly = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    kubernetes("kubectl", *strictly, "--filename", "-", text=yaml.safe_dump_all(objects))


def as_pods(objects):
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": each["metadata"] | {"name": name}, "spec": each["spec"]}
        for name, each in pod_templates(objects).items()
    ]


@pytest.mark.parametrize("example", ARGUMENTS)
def test_example_passes_strict_validation_and_its_templates_pass_as_pods(kubernetes, example):
    objects = render(*ARGUMENTS[example])
    validate(kubernetes, [each for each in objects if each["kind"] != "ServiceMonitor"])  # its CRD is not at hand
    kubernetes(
        "kubectl", "label", "--overwrite", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"
    )
    validate(kubernetes, as_pods(objects))


def test_validation_catches_a_misspelt_field_and_an_undeclared_volume(kubernetes):
    objects = render()
    ray_groups(objects)["rollout"]["replica"] = 2
    with pytest.raises(AssertionError, match="replica"):
        validate(kubernetes, [only(objects, "RayCluster")])
    with pytest.raises(AssertionError, match='Not found: "data"'):
        validate(kubernetes, as_pods(render(values={"volumeMounts": [{"name": "data", "mountPath": "/data"}]})))


def test_upgrades_keep_the_tokens_and_an_uninstall_keeps_the_volume(kubernetes):
    def names(kinds):
        return set(
            kubernetes("kubectl", "get", kinds, "--selector", "app.kubernetes.io/instance=life", "-o=name").split()
        )

    def tokens():
        return [
            json.loads(kubernetes("kubectl", "get", "secret", f"life-{n}", "-o=json"))["data"]
            for n in ("tokens", "hub")
        ]

    notes = kubernetes(
        "helm", "install", "life", CHART, *ARGUMENTS["one-node"], "--set", "secrets.huggingFace.token=hf_x"
    )
    assert "port-forward service/life-head-svc 8265" in notes
    assert "helm test life" in notes
    before = tokens()
    assert (len({*before[0].values()}), before[1]) == (2, {"token": "aGZfeA=="})

    kubernetes("helm", "upgrade", "life", CHART, *ARGUMENTS["one-node"], "--set", "rollout.maxReplicas=3")
    cluster = json.loads(kubernetes("kubectl", "get", "raycluster", "life", "-o=json"))
    assert (ray_groups([cluster])["rollout"]["maxReplicas"], cluster["spec"]["enableInTreeAutoscaling"]) == (3, True)

    jobs = []
    for seed in (1, 1, 2):
        job = ["--set", f"mode=job,job.config.seed={seed}"]
        kubernetes("helm", "upgrade", "life", CHART, *ARGUMENTS["one-node"], *job)
        [name] = names("rayclusters,rayjobs")
        jobs.append(name)
    assert jobs[0] == jobs[1] != jobs[2], "only another config makes another job"
    assert tokens() == before

    kubernetes("helm", "uninstall", "life")
    kinds = "rayclusters,rayjobs,deployments,services,secrets,configmaps,networkpolicies,pvc"
    assert names(kinds) == {"persistentvolumeclaim/life-shared"}
    kubernetes("helm", "install", "life", CHART, *ARGUMENTS["one-node"])


def test_upgrade_with_reused_values_moves_sampling_into_the_learner_pods(kubernetes):
    def groups():
        return list(ray_groups([json.loads(kubernetes("kubectl", "get", "raycluster", "reuse", "-o=json"))]))

    kubernetes("helm", "install", "reuse", CHART, "--set", "rollout.replicas=0,rollout.maxReplicas=2")
    assert groups() == ["head", "learner", "rollout", "reward"]
    kubernetes("helm", "upgrade", "reuse", CHART, "--reuse-values", "--set", "rollout.maxReplicas=0")
    assert groups() == ["head", "learner", "reward"]


@pytest.mark.parametrize(
    ("rollout", "roles"),
    [
        ({"replicas": 0}, {"learner": ["learner", "rollout"], "reward": ["reward"]}),
        ({"replicas": 0, "maxReplicas": 2}, {"learner": ["learner"], "rollout": ["rollout"], "reward": ["reward"]}),
    ],
    ids=["no-rollout-pods", "autoscaled-from-zero"],
)
def test_learner_pods_sample_only_if_there_can_be_no_rollout_pods(rollout, roles):
    groups = ray_groups(render(values={"rollout": rollout, "learner": {"maxReplicas": 2}}))
    env = groups.pop("head")["template"]["spec"]["containers"][0]["env"]
    expected = {name: {f"groupwise_{role}": 1 for role in each} for name, each in roles.items()}
    assert {name: json.loads(start_parameters(group)["resources"]) for name, group in groups.items()} == expected
    [told] = (json.loads(each["value"]) for each in env if each["name"] == MAX_NODES)
    assert [kind["resources"].keys() - {"CPU", "GPU"} for kind in told] == [each.keys() for each in expected.values()]


@pytest.mark.parametrize(("example", "gpus"), [("one-gpu", "1"), ("one-node", "4")])
def test_example_for_one_node_has_all_its_gpus_in_one_pod(example, gpus):
    objects = render(*ARGUMENTS[example])
    limits = {name: pod["spec"]["containers"][0]["resources"]["limits"] for name, pod in pod_templates(objects).items()}
    asked = {name: each["nvidia.com/gpu"] for name, each in limits.items() if "nvidia.com/gpu" in each}
    assert (asked, ray_groups(objects)["learner"]["maxReplicas"]) == ({"learner": gpus}, 1)
    load_config(EXAMPLES / f"{example}.config.yaml")


def test_four_node_example_keeps_the_run_off_spot_nodes_but_for_its_samplers():
    pods = pod_templates(render(*ARGUMENTS["four-nodes"]))
    capacity = {
        name: pod["spec"].get("nodeSelector", {}).get("karpenter.sh/capacity-type") for name, pod in pods.items()
    }
    assert {name for name in pods if capacity[name] != "on-demand"} == {"rollout", "service"}


def test_every_pod_gets_the_pull_secrets():
    pods = pod_templates(render(*ARGUMENTS["everything"]))
    secrets = {name: pod["spec"].get("imagePullSecrets") for name, pod in pods.items()}
    names = ("head", "learner", "rollout", "reward", "submitter", "service", "selftest")
    assert secrets == {name: [{"name": "registry"}] for name in names}


@pytest.mark.parametrize("example", ARGUMENTS)
def test_every_ray_pod_has_shared_memory_and_time_to_drain(example):
    for group in ray_groups(render(*ARGUMENTS[example])).values():
        spec = group["template"]["spec"]
        [container] = spec["containers"]
        [mount] = (each["name"] for each in container["volumeMounts"] if each["mountPath"] == "/dev/shm")
        [shm] = (each["emptyDir"] for each in spec["volumes"] if each["name"] == mount)
        env = {each["name"]: each.get("value") for each in container["env"]}
        assert (shm["medium"], spec["enableServiceLinks"], len(env)) == ("Memory", False, len(container["env"]))
        assert int(shm["sizeLimit"].removesuffix("Gi")) * GIB > int(group["rayStartParams"]["object-store-memory"])
        assert 0 < int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < spec["terminationGracePeriodSeconds"]


def test_rdma_pods_that_run_as_root_may_lock_memory():
    values = {"rdma": {"enabled": True}, "podSecurityContext": {"runAsUser": 0, "runAsNonRoot": False}}
    pods = pod_templates(render(values=values))
    assert {name for name, pod in pods.items() if "IPC_LOCK" in json.dumps(pod)} == {"learner", "rollout"}


def test_network_policies_and_the_monitor_select_what_they_should():
    objects = render(*ARGUMENTS["everything"], release="a-release-name-of-the-full-53-characters-helm-allowed")
    labels = {name: each["metadata"]["labels"] for name, each in pod_templates(objects).items()}

    def selected(selector):
        barred = [value for each in selector.get("matchExpressions", ()) for value in each["values"]]
        return {name for name in labels if selector["matchLabels"].items() <= labels[name].items()} - {*barred}

    ray, service = sorted(
        (each["spec"] for each in objects if each["kind"] == "NetworkPolicy"), key=lambda s: -len(s["ingress"])
    )
    assert (selected(ray["podSelector"]), selected(service["podSelector"])) == (
        labels.keys() - {"service"},
        {"service"},
    )
    assert selected(ray["ingress"][0]["from"][0]["podSelector"]) == labels.keys()
    monitored = only(objects, "ServiceMonitor")["spec"]["selector"]["matchLabels"]
    assert monitored.items() <= only(objects, "Service")["metadata"]["labels"].items()
    job = only(objects, "RayJob")["metadata"]
    assert (len(job["name"]) <= 47, job["labels"]["kueue.x-k8s.io/queue-name"]) == (True, "research")


@pytest.mark.parametrize(
    ("example", "gpu_memory", "gpus", "workers"),
    [("one-gpu", 24, 1, 1), ("one-node", 48, 4, 4), ("four-nodes", 80, 32, 16)],
)
def test_example_config_fills_the_cluster_that_rays_autoscaler_reads_from_its_values(
    architectures, example, gpu_memory, gpus, workers
):
    [ray] = (each for each in render(*ARGUMENTS[example]) if each["kind"] in ("RayCluster", "RayJob"))
    resource = {
        "metadata": {"name": "demo", "namespace": "default"},
        "spec": ray["spec"].get("rayClusterSpec", ray["spec"]),
    }
    types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"].values()
    limits = [
        nodes.node_with(each["resources"], each["max_workers"], each["resources"]["memory"])
        for each in types
        if each["max_workers"]
    ]
    env = pod_templates([ray])["head"]["spec"]["containers"][0]["env"]
    told = [nodes.declared(each["value"]) for each in env if each["name"] == MAX_NODES]
    assert told == ([limits] if resource["spec"].get("enableInTreeAutoscaling") else [])
    [head] = (each["resources"]["memory"] for each in types if not each["max_workers"])
    pods = (dataclasses.replace(each, gpu=Gpu(gpu_memory * GIB)) for each in limits)
    hardware = Hardware((*pods, Node(0, 0, memory=head, has_driver=True)))
    for overrides in ([], ["learner.workers=auto", "rollout.workers=auto"]):
        config = load_config(EXAMPLES / f"{example}.config.yaml", overrides)
        model = architectures(config.model.name.removeprefix("Qwen/").removesuffix("-Instruct"))
        plan = make_plan(config.with_values({"model.name": model}), hardware, planning=True)
        assert (plan.config.learner.workers, plan.config.rollout.workers, hardware.gpus) == (workers, workers, gpus)
        assert plan.notices == []
        assert plan_host_memory(plan.config, plan.memory, hardware).notices == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rollout": {"replica": 2}}, "'replica' not allowed"),
        ({"learner": {"gpus": 0.5}}, "/learner/gpus"),
        ({"rollout": {"replicas": 3, "maxReplicas": 2}}, "maxReplicas above replicas"),
        ({"learner": {"replicas": 0}}, "learner needs replicas above 0"),
        ({"head": {"shmGiB": 16}}, "head.memoryGiB includes head.shmGiB"),
        ({"mode": "job"}, "needs a training config"),
        ({"job": {"config": {"seed": 1}}}, "only with mode: job"),
        ({"mode": "job", "job": {"config": "config.yaml"}}, "use --set-file"),
        ({"mode": "job", "job": {"config": {"output_dir": "/tmp/run"}}}, "not on the shared volume"),
        ({"mode": "job", "job": {"config": {"rollout": {"colocate": True}}}}, "set rollout.replicas to 0"),
        ({"service": {"ingress": {"enabled": True}}}, "service.ingress.host is required"),
    ],
)
def test_mistake_in_the_values_is_named(values, message):
    with pytest.raises(AssertionError, match=message):
        render(values=values)


def test_versions_come_from_pyproject_and_the_constraints():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (
        f"ray=={only(render(), 'RayCluster')['spec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    )
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    assert ("==" in dockerfile, {*re.findall(r"--extra (\w+)", dockerfile)}) == (
        False,
        {*project["optional-dependencies"]},
    )


def test_dashboard_asks_only_for_gauges_and_labels_that_are_served():
    [text] = (
        each["data"]["groupwise.json"]
        for each in render("--set", "service.grafanaDashboard=true")
        if each["kind"] == "ConfigMap"
    )
    for expression in (target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]):
        kept = {*re.search(r"by \((.*?)\)", expression)[1].split(", ")}
        for gauge in re.findall(r"groupwise_run_(\w+)", expression):
            assert kept == {"run", *_GAUGES[gauge][1]}, expression
