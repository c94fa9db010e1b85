"""The phrases and tool calls that are in more of a run's completions than they used to be."""

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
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
    """An agent's messages are saved as it sent them."""
    listed = holder.get(key)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _calls(sample: Sample) -> list[tuple[str, str]]:
    entries = (call for each in _mappings(sample, "messages") for call in _mappings(each, "tool_calls"))
    calls = (each for entry in entries if isinstance(each := entry.get("function", entry), dict))
    return [(str(call.get("name")), json.dumps(call.get("arguments"), ensure_ascii=False)[:80]) for call in calls]


def _text(sample: Sample) -> str:
    """What the model wrote, without the middle of a long text."""
    said = [str(each.get("content") or "") for each in _mappings(sample, "messages") if each.get("role") == "assistant"]
    text = "\n".join(said) or str(sample.get("completion") or "")
    return text if len(text) <= 2 * _CHARACTERS else f"{text[:_CHARACTERS]} {text[-_CHARACTERS:]}"


def _features(sample: Sample) -> set[tuple[str, str]]:
    text = _text(sample)
    units = list(_UNIT.finditer(text))
    spans = ((first, last) for at, first in enumerate(units) for last in units[at : at + _LONGEST])
    calls = (each for name, arguments in _calls(sample) for each in (f"{name}(", f"{name}({arguments})"))
    return {("phrase", text[first.start() : last.end()]) for first, last in spans} | {("call", call) for call in calls}


def _advantage(sample: Sample) -> float:
    return value if isinstance(value := sample.get("advantage"), float) else 0.0


def _favoured(samples: list[Sample], features: list[set[tuple[str, str]]]) -> set[tuple[str, str]]:
    """Those whose completions did better than their groups. What merely comes with some prompts cancels out."""
    sums, squares = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], float](float)
    for sample, own in zip(samples, features, strict=True):
        advantage = _advantage(sample)
        for each in own:
            sums[each] += advantage
            squares[each] += advantage * advantage
    return {each for each, total in sums.items() if total > _BEYOND_CHANCE * math.sqrt(squares[each])}


def gaining(earlier: Iterable[list[Sample]], later: Iterable[list[Sample]]) -> tuple[str, str | None]:
    """From the samples of some steps, those phrases in words, and the best-paid completion that has the first."""
    then, now = (list(itertools.islice(itertools.chain.from_iterable(each), _COMPLETIONS)) for each in (earlier, later))
    if not then or not now:
        return "", None
    old, features = list(map(_features, then)), list(map(_features, now))
    before, after = Counter(itertools.chain(*old)), Counter(itertools.chain(*features))
    gains = {each: count / len(now) - before[each] / len(then) for each, count in after.items()}
    favoured = _favoured([*then, *now], [*old, *features])
    # Of those that have gained about as much, a call says most, and then the longest phrase.
    ranked = sorted(
        (each for each, gain in gains.items() if gain >= (_LEAST_GAIN if each in favoured else _LARGE_GAIN)),
        key=lambda each: (-round(gains[each], 1), each[0], -len(each[1]), each[1]),
    )
    chosen: list[tuple[str, str]] = []
    for kind, text in ranked:
        is_new = not any(text in other or other in text or _overlap(text, other) for _, other in chosen)
        if is_new and len(chosen) < _SHOWN:
            chosen.append((kind, text))
    if not chosen:
        return "", None
    words = (
        f"{_named(*each)} ({before[each] / len(then):.0%} to {after[each] / len(now):.0%} of completions)"
        for each in chosen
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
