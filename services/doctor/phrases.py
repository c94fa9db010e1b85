"""The phrases and tool calls that are in more of a run's completions than they used to be."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

Sample = dict[str, Any]

_COMPLETIONS = 128  # that are read of each time
_CHARACTERS = 1000  # that are read at each end of a completion
_UNIT = re.compile(r"[a-zA-Z]{1,30}|\S")  # a word, or any other character
_LONGEST = 4  # units in a phrase
_LEAST_GAIN = 0.05  # for a phrase that the advantages favour
_LARGE_GAIN = 0.5  # for any other, since one that every completion has is no longer favoured
_BEYOND_CHANCE = 2.5  # standard errors
_SHOWN = 3


def _mappings(holder: Sample, key: str) -> list[Sample]:
    """The dictionaries in a list. An agent's messages are saved as it sent them, so they may be malformed."""
    listed = holder.get(key)
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def _calls(sample: Sample) -> list[tuple[str, str]]:
    entries = (call for message in _mappings(sample, "messages") for call in _mappings(message, "tool_calls"))
    calls = (call for entry in entries if isinstance(call := entry.get("function", entry), dict))
    return [(str(call.get("name")), json.dumps(call.get("arguments"), ensure_ascii=False)[:80]) for call in calls]


def _text(sample: Sample) -> str:
    """What the model wrote, without the middle of a long text."""
    replies = (message for message in _mappings(sample, "messages") if message.get("role") == "assistant")
    said = [str(reply.get("content") or "") for reply in replies]
    text = "\n".join(said) or str(sample.get("completion") or "")
    return text if len(text) <= 2 * _CHARACTERS else f"{text[:_CHARACTERS]} {text[-_CHARACTERS:]}"


def _features(sample: Sample) -> set[tuple[str, str]]:
    text = _text(sample)
    units = list(_UNIT.finditer(text))
    spans = ((first, last) for at, first in enumerate(units) for last in units[at : at + _LONGEST])
    calls = (call for name, arguments in _calls(sample) for call in (f"{name}(", f"{name}({arguments})"))
    return {("phrase", text[first.start() : last.end()]) for first, last in spans} | {("call", call) for call in calls}


def _advantage(sample: Sample) -> float:
    return value if isinstance(value := sample.get("advantage"), float) else 0.0


def _favoured(samples: list[Sample], features: list[set[tuple[str, str]]]) -> set[tuple[str, str]]:
    """The features whose completions did better than their groups. One that depends on the prompt cancels out."""
    sums, squares = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], float](float)
    for sample, own in zip(samples, features, strict=True):
        advantage = _advantage(sample)
        for feature in own:
            sums[feature] += advantage
            squares[feature] += advantage * advantage
    return {feature for feature, total in sums.items() if total > _BEYOND_CHANCE * math.sqrt(squares[feature])}


def rising_phrases(earlier: Iterable[list[Sample]], later: Iterable[list[Sample]]) -> tuple[str, str | None]:
    """Describes the phrases that became more frequent, and quotes the best completion that has the first."""
    then, now = (list(islice(chain.from_iterable(steps), _COMPLETIONS)) for steps in (earlier, later))
    if not then or not now:
        return "", None
    old, features = list(map(_features, then)), list(map(_features, now))
    before, after = Counter(chain(*old)), Counter(chain(*features))
    gains = {feature: count / len(now) - before[feature] / len(then) for feature, count in after.items()}
    favoured = _favoured([*then, *now], [*old, *features])
    # Of those that have gained about as much, a call says most, and then the longest phrase.
    ranked = sorted(
        (feature for feature, gain in gains.items() if gain >= (_LEAST_GAIN if feature in favoured else _LARGE_GAIN)),
        key=lambda feature: (-round(gains[feature], 1), feature[0], -len(feature[1]), feature[1]),
    )
    chosen: list[tuple[str, str]] = []
    for kind, text in ranked:
        is_new = not any(text in other or other in text or _overlap(text, other) for _, other in chosen)
        if is_new and len(chosen) < _SHOWN:
            chosen.append((kind, text))
    if not chosen:
        return "", None
    words = (
        f"{_named(*feature)} ({before[feature] / len(then):.0%} to {after[feature] / len(now):.0%} of completions)"
        for feature in chosen
    )
    example = max((sample for sample, own in zip(now, features, strict=True) if chosen[0] in own), key=_advantage)
    return ", ".join(words), _excerpt(example, chosen[0][1])


def _overlap(one: str, other: str) -> bool:
    return sum(map(len, set(_UNIT.findall(one)) & set(_UNIT.findall(other)))) > 3


def _named(kind: str, text: str) -> str:
    return f"calls of {text.removesuffix('(')}" if kind == "call" else json.dumps(text, ensure_ascii=False)


def _excerpt(sample: Sample, phrase: str) -> str:
    text = "\n".join([*(f"{name}({arguments})" for name, arguments in _calls(sample)), _text(sample)])
    start = max(text.find(phrase) - 120, 0)
    return ("…" if start else "") + text[start : start + 300] + ("…" if len(text) > start + 300 else "")
