"""A hub model is fetched at one commit, and once for each cache. The hub is a stand-in on loopback."""

import asyncio
import dataclasses
import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from groupwise import InputError
from groupwise.models.hub import download_weights
from groupwise.runtime.actor import Actor
from groupwise.services.planning.examination import resolve_model
from groupwise.services.workers import downloads
from groupwise.services.workers.downloads import downloads_by_role
from tests.support.tiny import make_config

OLD, NEW = "a" * 40, "b" * 40
INDEX = json.dumps({"weight_map": {"x": "one.safetensors", "y": "two.safetensors", "z": "two.safetensors"}})
FILES = {"config.json": "{}", "model.safetensors.index.json": INDEX, "one.safetensors": "1", "two.safetensors": "2"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = SimpleNamespace(main=OLD, files=FILES | {"pytorch_model.bin": "3"}, sent=[], status=200)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            revision, name = self.path.split("/")[-2:]
            commit, text = state.main if revision == "main" else revision, state.files.get(name)
            self.send_response(404 if text is None and state.status == 200 else state.status)
            headers = {
                "X-Repo-Commit": commit,
                "ETag": sha1(f"{commit}{name}".encode()).hexdigest(),
                "Content-Length": len(text or ""),
            }
            for key, value in (headers | ({"X-Error-Code": "EntryNotFound"} if text is None else {})).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET" and text:
                state.sent.append((commit, name))
                self.wfile.write(text.encode())

        do_GET = do_HEAD = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield state
        server.shutdown()


def test_weights_are_those_of_the_starts_commit_in_one_format_and_are_fetched_once(hub, monkeypatch):
    model = resolve_model(make_config("owner/model")).model
    hub.main = NEW
    for offline in (False, False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        download_weights(model)
    assert hub.sent == [(OLD, name) for name in FILES]


def test_unreachable_hub_is_no_success_and_no_mistake_of_the_users(hub, monkeypatch):
    model = resolve_model(make_config("owner/model")).model
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(OSError, match="cache"):
            download_weights(model)
    hub.files = {}
    with pytest.raises(InputError, match="owner/model has no weights"):
        download_weights(model)


def test_one_worker_downloads_alone_and_then_one_on_each_other_node():
    log = []

    class Worker:
        def __init__(self, node):
            self.node = node

        def send(self, method, *_):
            return method.__name__

        async def wait(self, call, *_):
            if call == "download":
                log.append(f"+{self.node}")
                await asyncio.sleep(0.01)
                log.append(f"-{self.node}")
            return self

    async def start(name):
        roles = downloads_by_role(make_config(name)).values()
        await asyncio.gather(*(role.before_start(Worker(node)) for node in "abc" for role in roles))

    asyncio.run(start("."))
    asyncio.run(start("owner/model"))
    assert log == ["+a", "-a", "+b", "+c", "-b", "-c"]


@pytest.mark.parametrize(
    ("objective", "learner", "sampler"),
    [
        ({"kl_coef": 0.1}, ["policy", "teacher", "reference"], ["policy"]),
        ({"type": "nash_md"}, ["policy", "reference"], ["policy", "reference"]),
    ],
    ids=["grpo", "nash_md"],
)
def test_each_role_downloads_the_models_that_it_loads(scenario, models, monkeypatch, objective, learner, sampler):
    folders = {"policy": models(), "teacher": models("llama", 1), "reference": models("llama", 2)}
    fetched, real_heartbeat = {}, Actor.heartbeat

    async def heartbeat(actor):
        """Each role has a node of its own."""
        return dataclasses.replace(await real_heartbeat(actor), node=type(actor).__name__)

    async def download(actor, model):
        fetched.setdefault(type(actor).__name__, []).append(model.name)

    monkeypatch.setattr(Actor, "heartbeat", heartbeat)
    monkeypatch.setattr(Actor, "download", download)
    monkeypatch.setattr(downloads, "is_on_hub", lambda model: True)
    teacher = {"teacher": {"name": folders["teacher"]}} if "teacher" in learner else {}
    scenario.train(objective=objective | {"reference_model": folders["reference"]}, train={"steps": 1}, **teacher)
    assert fetched == {
        "FakeLearnerActor": [folders[name] for name in learner],
        "FakeRolloutActor": [folders[name] for name in sampler],
    }
