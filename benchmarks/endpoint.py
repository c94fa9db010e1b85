"""What the endpoint adds to a turn, with 256 episodes open.

The engine is a double that answers after about `--seconds`. The agents, in their own process, call a tool on each of 8
turns, and time each request; what the engine took is subtracted. The tokenizer is SmolLM2's, with Qwen 2.5's template.

    python -m benchmarks.endpoint --seconds 1
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Sequence

import numpy as np

from groupwise import Config, Episode
from groupwise.config.planned import PlannedConfig
from groupwise.models.loading import load_tokenizer
from groupwise.records import Prompt, Request
from groupwise.rollout.engines.protocol import Decoder, Query, Reply
from groupwise.rollout.sampler import Sampler
from groupwise.runtime.imports import stop_searching_loaded
from tests.support.chats import END, TEMPLATES, call

EPISODES, TURNS = 256, 8


class WaitingEngine:
    """Its call's argument is the number of the turn, under which `took` has the engine's own time."""

    version = 0

    def __init__(self, config: Config, seconds: float) -> None:
        self._seconds = seconds
        self.took: list[float] = []
        self._tokenizer, self._decoder = load_tokenizer(config.model), Decoder(config)

    def generate(self, queries: Sequence[Query]) -> list[asyncio.Future[Reply]]:
        return [asyncio.ensure_future(self._reply(time.monotonic())) for _ in queries]

    async def _reply(self, asked: float) -> Reply:
        await asyncio.sleep(self._seconds * random.uniform(0.5, 1.5))
        said = self._tokenizer.encode(call("search", turn=len(self.took)) + END, add_special_tokens=False)
        reply = Reply(self._decoder.completion(said, [-1.0] * len(said)), 0)
        self.took.append(time.monotonic() - asked)
        return reply

    def close(self) -> None: ...


async def agent(episode: Episode) -> dict[str, float]:
    import json

    import aiohttp

    parameters = {"type": "object", "properties": {"turn": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "search", "description": "Searches.", "parameters": parameters}}]
    messages, waited = [{"role": "user", "content": f"Task {episode.seed}. " + "Find the answer. " * 100}], {}
    await asyncio.sleep(random.random())
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {episode.api_key}"}) as client:
        for _ in range(TURNS):
            started = time.monotonic()
            body = {"messages": messages, "tools": tools}
            async with client.post(f"{episode.base_url}/chat/completions", json=body) as response:
                reply = (await response.json())["choices"][0]["message"]
            [called] = reply["tool_calls"]
            waited[str(json.loads(called["function"]["arguments"])["turn"])] = time.monotonic() - started
            messages += [reply, {"role": "tool", "tool_call_id": called["id"], "content": "A page of text. " * 50}]
    return waited


async def main(seconds: float) -> None:
    config = PlannedConfig.of(
        Config(
            device="cpu",
            model={
                "name": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "dtype": "float32",
                "chat_template": str(TEMPLATES / "qwen2_5.jinja"),
            },
            data={"max_prompt_tokens": 4000},
            episode={"function": agent, "max_turns": TURNS},
            sampling={"max_new_tokens": 4000},
            rollout={"engine": "vllm", "workers": 1, "tensor_parallel": 1, "colocate": False},
            learner={"workers": 1, "zero_stage": 0, "gradient_checkpointing": False, "micro_batch_tokens": 8192},
        )
    )
    sampler = Sampler(config, engine := WaitingEngine(config, seconds))
    stop_searching_loaded()  # as the rollout actor does
    request = Request(Prompt("made_up", 0, "", "", np.ones(1, np.int32)), tuple(range(EPISODES)), 1.0)
    played = [each.transcript for each in (await sampler.generate([request])[0]).completions]
    sampler.close()
    assert [(each.error, each.forks) for each in played] == [(None, [])] * EPISODES
    added = [1000 * (waited - engine.took[int(turn)]) for each in played for turn, waited in each.scores.items()]
    cuts = statistics.quantiles(added, n=100)
    print(f"{len(added):,} turns: {cuts[49]:.1f} ms added at the median, and {cuts[94]:.1f} ms at the 95th percentile")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="the mean length of a turn")
    asyncio.run(main(parser.parse_args().seconds))
