"""Outages behind tools, environments, agents and MCP servers. The engine follows a script; all else is real."""

import asyncio
import contextlib
import functools
import socket
import subprocess
import sys
import urllib.request

import pytest

from groupwise import RunError, TryLater
from groupwise.chat.toolsets.mcp_servers import McpServers
from groupwise.config.episode import McpServer
from groupwise.runtime.outages import ServiceAwayError
from tests.rollout import conftest
from tests.support.chats import call, results
from tests.support.flaky import flaky_service
from tests.support.nodes import until
from tests.support.tiny import make_config


def failing(**statuses):
    """Each path answers with its statuses, and with 200 from then on."""
    left = {f"/{path}": iter(each) for path, each in statuses.items()}
    return flaky_service(lambda path: next(left[path], 200))


def test_tools_wait_off_the_clock_but_not_for_a_host_that_the_model_chose(stage):
    async def awaited(episode_row):
        return urllib.request.urlopen(episode_row["url"] + "/awaited").status

    async def fetch(url: str):
        return urllib.request.urlopen(url).status

    async def run():
        [rollout], waits = sampler.generate([asked]), set()
        while not (await asyncio.wait([rollout], timeout=0.02))[0]:
            waits.add(sampler.waiting_for())
        return rollout.result().completions[0], waits

    answers = {"/awaited": iter([(429, {}, {"Retry-After": "2"})]), "/page": iter([503])}
    with flaky_service(lambda path: next(answers[path], 200)) as url:
        lines = [call("awaited") + call("fetch", url=f"{url}/page"), "Done."]
        _, sampler, asked = stage(lines, tools=[awaited, fetch], row={"url": url}, timeout=1.5)
        completion, waits = asyncio.run(run())
    status, page = results(completion)
    assert (status, "503" in page, completion.transcript.ending) == ("200", True, "done")
    assert (len(sampler.engine.queries), completion.transcript.tool_failures) == (2, 1)
    assert waits == {None, "tool awaited, which got the status 429"}


def test_plain_tool_is_called_again_and_the_model_sees_only_its_answer(play):
    def plain(episode_row):
        return urllib.request.urlopen(episode_row["url"] + "/plain").status

    with failing(plain=[500]) as url:
        group = play([call("plain"), "Done."], tools=[plain], row={"url": url}, processes=1)
    assert (results(group.rollout.completions[0]), len(play.queries)) == (["200"], 2)


class Counter:
    def reset(self, url, **kwargs):
        self.url, self.count = url, 0
        urllib.request.urlopen(f"{url}/reset")

    def step(self):
        self.count += 1
        return urllib.request.urlopen(f"{self.url}/step").status

    def get_reward(self):
        return self.count


def test_environment_that_meets_an_outage_starts_again_with_a_clean_state(play):
    with failing(reset=[503], step=[500]) as url:
        group = play([call("step"), "Done."], environment=Counter, row={"url": url}, rewards=())
    assert (group.scores.totals, results(group.rollout.completions[0])) == ((1,), ["200"])


def test_function_is_played_again_and_an_error_of_our_own_endpoint_is_no_outage(play):
    async def agent(episode):
        import httpx

        await episode.turn()
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            if episode.seed:
                await client.post(f"{episode.base_url}/chat/completions", timeout=1e-6)
            return (await client.get(episode.row["url"] + "/agent")).raise_for_status().status_code

    with failing(agent=[529]) as url:
        group = play(["Done."], size=2, function=agent, row={"url": url}, rewards=())
    assert (group.scores.totals, group.scores.lengths, len(play.queries)) == ((200, 0), (6, 6), 3)
    assert "Timeout" in group.rollout.completions[1].transcript.error


def test_function_cannot_swallow_an_outage_that_outlasts_the_patience(stage, monkeypatch):
    async def away():
        raise TryLater

    async def careless(episode):
        with contextlib.suppress(Exception):
            await episode.call_tools(await episode.turn())
        return 1

    async def run():
        return await sampler.generate([asked])[0]

    monkeypatch.setattr(conftest, "make_config", functools.partial(make_config, recovery={"outage_minutes": 0.005}))
    _, sampler, asked = stage([call("away")], tools=[away], function=careless)
    with pytest.raises(RunError, match=r"tool away raised TryLater.*recovery\.outage_minutes"):
        asyncio.run(run())


PROGRAM = """
import json, os, sys, urllib.request

url, seed = json.load(sys.stdin)["url"], os.environ["GROUPWISE_SEED"]
body = json.dumps({"messages": [{"role": "user", "content": "?"}]}).encode()
key = {"x-api-key": os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
try:
    print(urllib.request.urlopen(f"{url}/seed{seed}").status)
except OSError:
    if seed != "0":
        raise
    sys.exit(75)
"""


def test_program_reports_an_outage_by_its_status_or_its_traceback(play):
    with failing(seed0=[400], seed1=[503], seed2=[404]) as url:
        group = play(["Done."], size=3, command=[sys.executable, "-IS", "-c", PROGRAM], row={"url": url}, rewards=())
    assert group.scores.totals == (200, 200, 0)


# It speaks the protocol's version with sessions.
SERVER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked, session = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), str(os.getpid())
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}
            },
            "tools/list": {"tools": [{"name": "pid", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": session}]},
        }.get(asked["method"])
        status = 202 if "id" not in asked else 200 if result else 400
        if self.headers.get("Mcp-Session-Id", session) != session:
            status = 404
        self.send_response(asked.get("params", {}).get("arguments", {}).get("status", status))
        self.send_header("Content-Type", "application/json")
        self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        if status == 200:
            self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}).encode())

ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@contextlib.contextmanager
def mcp_server(port):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "-IS", "-c", SERVER, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            until(listens, "the server to listen")
            yield str(process.pid)
        finally:
            process.kill()


def test_mcp_server_that_restarts_gets_a_new_session_and_is_an_outage_while_it_is_away():
    async def kind_of_outage(**arguments):
        with pytest.raises(ServiceAwayError) as raised:
            await servers.call("pid", arguments)
        return raised.value.outage.kind

    async def run():
        for _ in ("first", "restarted between two calls"):
            with mcp_server(port) as pid:
                assert await servers.call("pid", {}) == (pid, False)
                assert await kind_of_outage(status=503) == "busy"
        assert [await kind_of_outage(), await kind_of_outage()] == ["doubtful", "down"]
        with mcp_server(port) as pid:
            assert await servers.call("pid", {}) == (pid, False)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    servers = McpServers([McpServer(url=f"http://127.0.0.1:{port}/mcp")], {})
    asyncio.run(run())
