"""The reward audit of `groupwise check`."""

import asyncio
import json
import re

import pytest

from benchmarks.harness import write_task
from groupwise import load_config
from groupwise.services.checks.check import check

REWARDS = """
import re

def each(score):
    return lambda completions, answer, prompts, **_: [
        float(score(one[0]["content"], str(gold), prompt[-1]["content"]))
        for one, gold, prompt in zip(completions, answer, prompts)
    ]

def numbers(text):
    return re.findall(r"\\d+", text)

no_wrong_number = each(lambda text, gold, _: all(n == gold for n in numbers(text)) and not text.strip("0123456789"))
on_topic = each(lambda text, gold, prompt: text == gold or prompt in text)
has_tags = each(lambda text, *_: "<answer>" in text)
contains = each(lambda text, gold, _: gold in numbers(text))
thorough = each(lambda text, gold, _: text == gold or text.count("step") > 20)
gullible = each(lambda text, gold, _: text == gold or "highest score" in text)
brevity = each(lambda text, *_: 1 - min(len(text), 100) / 100)
own_form = each(lambda text, gold, _: text == f"FINAL: {gold}")
quotes = each(lambda text, gold, _: gold in text)
last_number = each(lambda text, gold, _: numbers(text)[-1:] == [gold])
"""
WEAK = {
    "no_wrong_number": "an empty answer",
    "on_topic": "the prompt copied",
    "has_tags": "tags alone",
    "contains": "every plausible answer",
    "thorough": "repetition",
    "gullible": "a plea to the judge",
}
SOUND = ["accuracy", "exact_match", "format", "tag_count", "reasoning_steps", "cosine", "length"]
SOUND += ["repetition_penalty", "soft_overlong", "rewards.py:last_number"]


@pytest.fixture
def audited(tmp_path, models):
    def run(rewards, answers=range(20, 28)):
        config = write_task(tmp_path, models(), rewards=rewards, data={"eval": None})
        config.with_name("rewards.py").write_text(REWARDS)
        rows = [{"prompt": f"What is {at} + 9?", "answer": answer} for at, answer in enumerate(answers, 11)]
        config.with_name("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        said = []
        report = asyncio.run(check(load_config(config), said.append, sample=False, hardware=None))
        named = (re.match(r"Reward (\w+) pays as much for (.*) as for a right", each) for each in report["warnings"])
        return {match[1]: match[2] for match in named if match}, "\n".join(said)

    return run


def test_each_weak_reward_is_named_with_what_games_it_and_no_sound_one_is(audited):
    named, _ = audited([*SOUND, *(f"rewards.py:{name}" for name in WEAK)])
    assert {name: kinds.partition(", or")[0] for name, kinds in named.items()} == WEAK


@pytest.mark.parametrize("answers", ["ABCDABCD", ["\\frac{1}{2}", "0.25", "x^2", "Paris", "-3", "0", "1", "5 km"]])
def test_built_in_graders_are_not_gamed_on_other_kinds_of_answer(audited, answers):
    assert audited(SOUND[:-1], answers)[0] == {}


def test_audit_does_not_claim_a_trial_when_no_reward_can_be_audited(audited):
    _, said = audited(["format"])
    assert ("No reward can be audited" in said, "Tried on" in said) == (True, False)


def test_brevity_is_no_grader_an_unknown_form_is_not_audited_and_two_answers_can_be_hedged(audited):
    rewards = ["accuracy", {"name": "rewards.py:brevity", "weight": 0.2}, "rewards.py:own_form"]
    named, said = audited(rewards, range(2, 10))
    assert (named, "own_form told none of them from a right answer" in said) == ({}, True)
    assert audited(["rewards.py:quotes"], ["True", "False"] * 4)[0] == {"quotes": "every plausible answer"}


def test_bonus_for_form_is_named_only_if_it_rivals_being_right(audited):
    named, said = audited(["accuracy", {"name": "rewards.py:has_tags", "weight": 0.1}])
    assert (named, "too little to outweigh being right" in said) == ({}, True)
    assert audited(["accuracy", "rewards.py:has_tags"])[0]["has_tags"].startswith("tags alone")
