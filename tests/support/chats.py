"""Published chat templates, from TRL's package, on a byte tokenizer; and an engine that says what it is told to."""

import asyncio
import importlib.util
import json
import re
from pathlib import Path

from groupwise.rollout.engines.protocol import Decoder, Reply
from tests.support.tiny import make_tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
END = "<|im_end|>"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def results(completion):
    return [each["content"] for each in completion.transcript.messages if each["role"] == "tool"]


def save_chat_tokenizer(folder, template, enders=("<|im_end|>",)):
    text = (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer = make_tokenizer(add_bos=False, chat_template=text)
    tokenizer.add_tokens(sorted({*re.findall(r"<\|\w+\|>", text), *enders}), special_tokens=True)
    tokenizer.save_pretrained(folder)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 4096}))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(enders)})
    )
    return tokenizer


class ScriptedEngine:
    """A double. Each episode's nth turn is the nth line, cut to the query's limit."""

    version = 0

    def __init__(self, config, tokenizer, lines):
        self._decoder, self._turns = Decoder(config), {}
        self._lines = [tokenizer.encode(line, add_special_tokens=False) for line in lines]
        self.queries = []

    def progress(self):
        return len(self.queries)

    def generate(self, queries):
        self.queries += queries
        return [asyncio.ensure_future(self._reply(query)) for query in queries]

    async def _reply(self, query):
        turn = self._turns.get(tuple(query.token_ids[: query.known]), 0)
        said = self._lines[min(turn, len(self._lines) - 1)][: query.max_tokens]
        self._turns[(*query.token_ids, *said)] = turn + 1
        return Reply(self._decoder.completion(said, [-1.0] * len(said), query.stop), self.version)

    def close(self):
        pass
