"""Finding a completion's final answer, and comparing it with a gold answer."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_ANSWER_LINE = re.compile(
    r"####[ \t]*(?=[-$\d])(.+)|^[ \t*]*(?:A|(?i:(?:final )?answer))[ *]*:[ *]*(\S.*)", re.MULTILINE
)
_NUMBER = re.compile(r"(-?)\$?(\d{1,3}(?:,\d{3})+|\d{1,100}|(?=\.\d))(\.\d{1,100})?\.?")
_LATEX_DELIMITERS = ("$", "\\(", "\\[", "\\boxed")


class UnusableGoldError(ValueError):
    """The row's answer is empty or cannot be read, so no completion can be judged by it."""


def final_part(text: str) -> str:
    """What follows the reasoning, or the last `<answer>` there. Reasoning that never ends has no answer."""
    text = text.rpartition("</think>")[2]
    if "<think>" in text:
        return ""
    tagged = _ANSWER_TAGS.findall(text)
    return str(tagged[-1] if tagged else text).strip()


def gold_text(answer: Any) -> str:
    """The answer as text; of a GSM8K solution, what follows `####`."""
    if isinstance(answer, float):
        answer = None if answer != answer else format(Decimal(repr(answer)).normalize(), "f")
    text = "" if answer is None else str(answer)
    text = (text if "\\boxed" in text else text.rpartition("####")[2]).strip()
    if not text:
        raise UnusableGoldError("the answer is empty")
    return text


def _plain_number(text: str) -> Fraction | None:
    match = _NUMBER.fullmatch(text)
    return Fraction(f"{match[1]}0{match[2].replace(',', '')}{match[3] or ''}") if match else None


@lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[Any, ...]:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    if (number := _plain_number(text)) is not None and "." not in text:
        text = str(number)
    bare_latex = not any(mark in text for mark in _LATEX_DELIMITERS) and not re.search(
        r"(?<![\\{\w])[^\W\d]{3,}|\n", text
    )
    # No timeouts of its own: they read as a wrong answer. The pool kills a process that hangs.
    settings: dict[str, Any] = {"parsing_timeout": None, "fallback_mode": "no_fallback"}
    extraction = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    if bare_latex and (parsed := parse(f"${text}$", extraction[:1], **settings)):
        return tuple(parsed)
    return tuple(parse(text, extraction, **settings))


def check_gold(answer: Any) -> str:
    gold = gold_text(answer)
    if _plain_number(gold) is None and not _parse(gold):
        raise UnusableGoldError(f"the answer {gold!r:.60} is neither a number nor LaTeX; for text, use exact_match")
    return gold


def is_correct(text: str, answer: Any) -> bool:
    gold = check_gold(answer)
    guess = final_part(text)
    if "\\boxed" not in guess and (lines := _ANSWER_LINE.findall(guess)):
        guess = "".join(lines[-1]).strip(" *\r")
    numbers = _plain_number(gold), _plain_number(guess)
    if None not in numbers:
        return numbers[0] == numbers[1]

    from math_verify import verify

    return bool(guess) and bool(verify(list(_parse(gold)), list(_parse(guess)), timeout_seconds=None))
