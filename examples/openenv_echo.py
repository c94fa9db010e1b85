"""Plays an OpenEnv server whose action is `{"message": text}`, as that of its echo environment is."""

import json
import os
from typing import Any

from websockets.asyncio.client import ClientConnection, connect

from groupwise import Episode


async def ask(server: ClientConnection, kind: str, **data: Any) -> Any:
    await server.send(json.dumps({"type": kind, "data": data}))
    reply = json.loads(await server.recv())
    if reply["type"] == "error":
        raise RuntimeError(f"OpenEnv: {reply['data']}")
    return reply["data"]


async def play(episode: Episode) -> float:
    async with connect(os.environ["OPENENV_URL"], proxy=None) as server:  # each connection is a session of its own
        state, total = await ask(server, "reset"), 0.0
        while not state["done"]:
            episode.observe(json.dumps(state["observation"]))
            if not (turn := await episode.turn()):
                break
            state = await ask(server, "step", message=turn.text)
            total += state["reward"] or 0
        return total
