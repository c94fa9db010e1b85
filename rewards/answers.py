"""Finding a completion's final answer, and comparing it with a gold answer."""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# GSM8K's `#### 72`, which a numbered Markdown heading is not, or what follows `Answer:`.
_ANSWER_LINE = re.compile(
    r"####[ \t]*(?=[-$\d])(?!\d+[.)][ \t]+\S)(.+)|^[ \t*#]*(?:A|(?i:(?:final )?answer))[ *]*:[\s*]*([^\s*].*)", re.M
)
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−])?\$?(?P<whole>\d{1,3}(?:,\d{3})+(?!\d)|\d{1,400}|(?<![\w.])(?=\.\d))"
    r"(?:(?P<decimals>\.\d{1,400})|/(?P<denominator>[1-9]\d{0,400}))?(?P<percent> ?%)?"
)
# A number that stands alone, and does not begin a calculation or a formula.
_STATED = rf"{_NUMBER.pattern}(?![\d,.]?\d|\s*[-+×x/=]\s*[\d$(]|\s*\*\s*\d|\s*(?:\^|\\[a-z]))"
_LEADING_NUMBER = re.compile(_STATED)
_ANSWER_PHRASE = re.compile(rf"(?i:answer is)[\s:*]*{_STATED}")
_FORMULA = re.compile(r"\^|\\(?!(?:times|cdot|div)\b)")
_OPERATION = re.compile(r"\d\s*(?:[+×*÷]|\\times|\\cdot|\\div)\s*$")
_LATEX_DELIMITERS = ("$", "\\(", "\\[", "\\boxed")


# It warns that its timeouts are off, which they are on purpose.
logging.getLogger("math_verify").setLevel(logging.ERROR)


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


def _value(number: re.Match[str]) -> Fraction:
    digits = f"0{number['whole'].replace(',', '')}{number['decimals'] or ''}"
    return Fraction(digits) / int(number["denominator"] or 1) * (-1 if number["minus"] else 1)


def _plain_number(text: str) -> Fraction | None:
    number = _NUMBER.fullmatch(text.removesuffix("."))
    return _value(number) if number and not number["percent"] else None


def _equals(stated: re.Match[str], gold: Fraction) -> bool:
    readings = [_value(stated), *([_value(stated) / 100] if stated["percent"] else [])]
    tolerance = 0 if gold.denominator == 1 else abs(gold) / 10**5  # 0.333333 is a third
    return any(abs(reading - gold) <= tolerance for reading in readings)


def _is_unfinished(expression: Any) -> bool:
    """A sum or product of plain numbers. math-verify would work it out, and a model learns to repeat the question."""
    expression = getattr(expression, "rhs", expression)
    if not (getattr(expression, "is_Add", False) or getattr(expression, "is_Mul", False)):
        return False
    terms = [term for term in expression.args if expression.is_Add or term != -1]
    return len(terms) > 1 and all(term.doit().is_Rational if expression.is_Add else term.is_Number for term in terms)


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


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed([*pattern.finditer(text)]), None)


def _last_stated(text: str) -> re.Match[str] | None:
    """Nothing is worked out: "32 + 72" states neither 104 nor 72."""
    number = _last(_NUMBER, text)
    return None if number and _OPERATION.search(text[: number.start()][-40:].rpartition("\n")[2]) else number


def is_correct(text: str, answer: Any) -> bool:
    gold = check_gold(answer)
    guess = final_part(text).replace("\\$", "")
    stated = None
    if "\\boxed" not in guess:
        if lines := _ANSWER_LINE.findall(guess):
            guess = "".join(lines[-1]).strip(" *\r")
            stated = _LEADING_NUMBER.match(guess) if "=" not in guess else None
        stated = stated or _last(_ANSWER_PHRASE, guess)
    if (number := _plain_number(gold)) is not None and (stated or not _FORMULA.search(guess)):
        stated = stated or _last_stated(guess)
        return stated is not None and _equals(stated, number)

    from math_verify import verify

    expected = list(_parse(gold))
    given = [each for each in _parse(guess) if not _is_unfinished(each) or any(map(_is_unfinished, expected))]
    return bool(verify(expected, given, timeout_seconds=None))
