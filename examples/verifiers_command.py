"""Plays one row as a verifiers task, on token ids. It needs an interpreter of its own, and the model's tokenizer:

episode: {command: [verifiers-venv/bin/python, verifiers_command.py, Qwen/Qwen3-0.6B]}
"""

import asyncio
import json
import os
import sys

import verifiers.v1 as vf


class Question(vf.TaskData):
    answer: str


class ExactAnswer(vf.Task[Question]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)


if __name__ == "__main__":
    row = json.load(sys.stdin)
    # Without these, both the client and the runtime are Prime Intellect's hosted ones.
    client = vf.TrainClientConfig(
        base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY", renderer_model_name=sys.argv[1]
    )
    config = vf.AgentConfig(
        model=os.environ["OPENAI_MODEL"], client=client, runtime=vf.SubprocessConfig(), harness={"id": "null"}
    )
    trace = asyncio.run(vf.Agent(config).run(ExactAnswer(Question(prompt=row["prompt"], answer=str(row["answer"])))))
    if not trace.ok:
        sys.exit(str(trace.errors))
    print(trace.reward)
