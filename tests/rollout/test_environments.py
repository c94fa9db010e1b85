"""Environments, MCP servers, and tools that differ by row."""

import sys
import threading

import pytest

from groupwise import InputError
from groupwise.config.task import Source
from groupwise.toolsets.catalogue import Catalogue
from tests.support.chats import call, results
from tests.support.tiny import make_config


class Counter:
    """As one is written for TRL."""

    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, base, **kwargs):
        self.count = base
        return f" Start at {base}."

    def increment(self, step: int) -> int:
        """Counts on.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    def get_reward(self):
        return self.count


class Echo:
    async def reset(self, **kwargs): ...

    async def echo(self, text: str):
        return text


def shown(play, chat_model):
    return chat_model[1].decode(play.queries[0].token_ids)


def test_trls_environment_speaks_first_offers_its_methods_and_is_given_to_rewards(play, chat_model):
    def doubled(environments, **kwargs):
        return [2 * each.count for each in environments]

    lines = [call("increment", step=2) + call("increment", step="x") + call("echo", text="a"), "Done."]
    environments = {"count": Counter, "echo": Echo}
    group = play(lines, size=2, environment=environments, row={"environment": "count"}, rewards=[doubled])
    assert group.scores.rewards == {"doubled": (24, 24), "episode": (12, 12)}
    first, wrong, other = results(group.rollout.completions[0])
    assert (first, "wrong arguments" in wrong, other) == (
        "12",
        True,
        "Error: there is no tool echo; choose from increment",
    )
    assert all(part in shown(play, chat_model) for part in ("Go. Start at 10.<|im_end|>", "By how much."))
    assert group.rollout.request.prompt.token_ids.tolist() == play.queries[0].token_ids.tolist()


def test_episode_function_may_give_the_first_observation(play, chat_model):
    async def opening(episode):
        episode.observe(f"Room {episode.seed}.")
        return (await episode.turn()).text == "Done."

    group = play(["Done."], size=2, function=opening, rewards=())
    assert (group.scores.totals, group.scores.lengths) == ((1, 1), (6, 6))
    assert chat_model[1].decode(group.rollout.request.prompt.token_ids).endswith("user\nGo.\n\nRoom ")
    assert (
        chat_model[1].decode(group.rollout.completions[1].token_ids).startswith("1.<|im_end|>\n<|im_start|>assistant")
    )


SERVER = '''
from mcp.server import MCPServer

server = MCPServer("sums")

@server.tool()
def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b

server.run()
'''


@pytest.mark.slow
def test_mcp_server_gives_tools(play, chat_model, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    lines = [call("divide", a=1, b=2) + call("divide", a=1, b=0), "Done."]
    group = play(lines, mcp=[{"command": [sys.executable, str(tmp_path / "server.py")]}])
    half, failed = results(group.rollout.completions[0])
    assert (half, failed.startswith("Error:"), group.scores.episodes[0].tool_failures) == ("0.5", True, 1)
    assert "Divides." in shown(play, chat_model)


def search(query: str): ...


def fetch(url: str): ...


def test_row_chooses_its_tools_before_its_source_does():
    catalogue = Catalogue(make_config(tools=[search, fetch], data={"tools_column": "tools"}))

    def names(cell, **source):
        return [each["function"]["name"] for each in catalogue.tools(Source(path="-", **source), {"tools": cell})]

    assert [names(None), names(None, tools=["fetch"]), names(["search"], tools=["fetch"]), names("[]")] == [
        *(["search", "fetch"], ["fetch"], ["search"], [])
    ]
    with pytest.raises(InputError, match="did you mean 'fetch'"):
        names("fetcj")
    with pytest.raises(InputError, match="nothing runs the tool 'other'"):
        names([{"type": "function", "function": {"name": "other"}}])


def test_environment_given_as_a_tool_or_a_row_that_names_none_is_refused():
    with pytest.raises(InputError, match=r"Counter is an environment.*episode\.environment"):
        Catalogue(make_config(tools=[Counter]))
    with pytest.raises(InputError, match="has none called None"):
        Catalogue(make_config(episode={"environment": {"a": Echo}})).tools(Source(path="-"), {})
