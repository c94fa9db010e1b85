"""How long a reward worker takes over requests to a loopback judge that answers each after a second.

python -m benchmarks.judge [REQUESTS]
"""

import asyncio
import contextlib
import sys
import time

import numpy as np
from aiohttp import ClientSession, TCPConnector, web

from groupwise import Config
from groupwise.records import Completion, Prompt, Request, Rollout
from groupwise.rewards.inputs import TrainerState
from groupwise.rewards.scorer import Scorer

GROUP_SIZE = 8


@contextlib.asynccontextmanager
async def served(handler):
    """Gives the URL at which a handler answers every POST."""
    app = web.Application()
    app.router.add_post("/{path:.*}", handler)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def chat_reply(text, finish_reason="stop"):
    return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})


def own_reward(url):
    """What a user would write: an `async` function with a request for each completion."""

    async def graded(completions, **kwargs):
        async def one(session, text):
            async with session.post(url, json={"text": text}) as response:
                return float((await response.json())["choices"][0]["message"]["content"].split()[-1])

        async with ClientSession(connector=TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(one(session, text) for text in completions))

    return graded


async def seconds_for(reward, requests):
    ids = np.ones(1, np.int32)
    rollouts = [
        Rollout(
            Request(Prompt("made_up", row, f"question {row}", "", ids), (), 1.0),
            tuple(Completion.written(ids, f"answer {index}") for index in range(GROUP_SIZE)),
            0,
        )
        for row in range(requests // GROUP_SIZE)
    ]
    scorer = Scorer(Config(model={"name": "unused"}, data={}, rewards=[reward]))
    try:
        await scorer.start()
        started = time.monotonic()
        groups = await asyncio.gather(*(scorer.score(each, TrainerState(), {}) for each in rollouts))
        assert {total for group in groups for total in group.scores.totals} == {1}
        return time.monotonic() - started
    finally:
        await scorer.close()


async def main(requests):
    async def slowly(request):
        await request.read()
        await asyncio.sleep(1)
        return chat_reply("Score: 1")

    async with served(slowly) as url:
        judge = {"name": "judge", "args": {"url": url, "model": "any", "rubric": "Is it right?"}}
        for name, reward in (("judge", judge), ("an async function", own_reward(url))):
            print(f"{name}: {requests} requests in {await seconds_for(reward, requests):.2f} s")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 256))
