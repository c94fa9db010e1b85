"""An agent that knows nothing of groupwise: it has the `openai` package, a tool, and a question to answer."""

import json
import re
from typing import Any

import openai

ADD = {
    "name": "add",
    "description": "Adds two numbers.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
}


def run_tool(name: str, arguments: dict[str, Any]) -> str:
    if name == "add" and {type(arguments.get(key)) for key in "ab"} == {int}:
        return str(arguments["a"] + arguments["b"])
    return "Error: call add with the integers a and b."


async def answer(client: openai.AsyncOpenAI, model: str, question: str) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        tools: Any = [{"type": "function", "function": ADD}]
        reply = (await client.chat.completions.create(model=model, messages=messages, tools=tools)).choices[0].message
        if not reply.tool_calls:
            return reply.content or ""
        messages.append(reply)
        for call in reply.tool_calls:
            result = run_tool(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


connections = openai.DefaultAsyncHttpxClient()  # making one takes longer than a turn


async def play(episode: Any) -> float:
    """All that training adds: where the model is, and whether the answer was right."""
    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=connections)
    try:
        said = await answer(client, episode.model, episode.row["prompt"])
    except openai.BadRequestError:  # it is out of turns
        return 0.0
    return float(re.findall(r"\d+", said.replace(",", ""))[-1:] == [episode.row["answer"]])
