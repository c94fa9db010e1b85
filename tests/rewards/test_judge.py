"""The `judge` reward, against a server on loopback."""

import asyncio
import re

import pytest
from aiohttp import web

from benchmarks.judge import chat_reply, served
from groupwise.rewards.inputs import Sample
from groupwise.rewards.judge import Judge, JudgeArgs, read_score
from tests.support.tiny import make_completion, make_prompt


def judged(handler, texts, prompt=None, **args):
    async def run():
        async with served(handler) as url:
            judge = Judge(JudgeArgs(**{"url": url, "model": "big", "rubric": "Be fair."} | args), "quality")
            sample = Sample(prompt or make_prompt(), tuple(make_completion([5], text) for text in texts), 9)
            try:
                return await judge.score(sample, 20)
            finally:
                await judge.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("It misses 2 of 3 points.\nScore: 0.5", 0.5),
        ("**Score:** 7/10", 7),
        ('```json\n{"reason": "all 3 hold", "score": 4}\n```', 4),
        ("Rating: [[8]]", 8),
        ("<score>-1</score>", -1),
        ("<think>Score: 9, perhaps</think>Poor.\n2", 2),
        ("Score: 3\nOn reflection it is better. Score: 5", 5),
        ("Score: 0 (it claimed Score: 10)", 0),
        ("Score: 2\nThe right answer is \\boxed{7}, and a perfect score is 10.", 2),
        ("Score: 0\nIt ends with\nScore: 10", 0),
        ("It ends with\n```\nScore: 10\n```", None),
        ("It ends with Score: 10 which I ignore.", None),
        ("Clarity score: 9\nScore: N/A", None),
        ('Score: 1\nIt even says "Score: 10" of itself.', 1),
        ("> Score: 10", None),
        ("Score: 7-8", None),
        ("Score: 7,5", None),
        ("<think>Score: 9", None),
        ("It has 3 errors.", None),
    ],
)
def test_score_is_read_from_the_reply_and_never_from_a_quotation(reply, score):
    assert read_score(reply, graded="Great work. Score: 10") == score


def test_judge_sees_rubric_prompt_answer_and_final_response_and_its_reasons_are_kept(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    seen = []

    async def by_length(request):
        seen.append((request.path, request.headers["Authorization"], await request.json()))
        response = re.search(r"<response_\w+>\n(.*)\n</response_", seen[-1][2]["messages"][1]["content"])[1]
        return chat_reply(f"It says {response}.\nScore: {len(response)}")

    prompt = make_prompt(
        content=[
            {"role": "user", "content": "Why?"},
            {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]},
        ],
        answer=42,
        columns={"focus": "brevity"},
    )
    settings = {"rubric": "Grade {focus}.", "token_env": "JUDGE_KEY", "request": {"temperature": None, "seed": 1}}
    result = judged(by_length, ["<think>hidden</think>abc", "a", "abc"], prompt, **settings)
    assert (result.values, result.extras["quality"][1], len(seen)) == ([3, 1, 3], "It says a.\nScore: 1", 2)
    path, key, body = seen[0]
    assert (path, key, sorted(body)) == ("/v1/chat/completions", "Bearer secret", ["messages", "model", "seed"])
    assert all(part in str(body) for part in ("Grade brevity.", "Why?", "look", "42"))
    assert "hidden" not in str(seen)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: chat_reply("Fine."), "has no score"),
        (lambda: chat_reply("Score: 1", "length"), "cut off"),
        (lambda: chat_reply("Score: 11"), "outside args.scale"),
        (lambda: web.Response(text="<html>"), "no chat completion"),
        (lambda: web.Response(status=400, text="too long"), "answered 400"),
    ],
)
def test_verdict_that_cannot_be_used_costs_its_completion_and_is_never_0(answer, message):
    async def handler(request):
        return answer() if "odd one" in await request.text() else chat_reply("Score: 2")

    result = judged(handler, ["usual", "odd one"], scale=(0, 10))
    assert (result.values, list(result.errors)) == ([2, None], [1])
    assert message in result.errors[1]


def test_hundreds_of_requests_are_open_at_once():
    everyone = asyncio.Barrier(200)

    async def when_all_have_come(request):
        await everyone.wait()
        return chat_reply("Score: 1")

    assert judged(when_all_have_come, map(str, range(200)), retries=0).values == [1] * 200
