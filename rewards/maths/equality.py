"""Whether two formulas have the same value. Numbers are compared here, and everything else by math-verify."""

import cmath
import logging
import re
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from groupwise.rewards.maths.notation import Number, read_number, without_e_notation

_DIGITS = 60  # to which an irrational value is worked out
_RELATION = re.compile(r"(?<![<>!\\])=")

# It warns that its timeouts are off, which they are on purpose.
logging.getLogger("math_verify").setLevel(logging.ERROR)


@lru_cache(maxsize=4096)
def parse(formula: str) -> Any:
    """The whole formula as SymPy's, or None."""
    import math_verify

    if re.search(r"\d[eE][-+]?\d{5}", formula):
        return None
    extraction = math_verify.LatexExtractionConfig(boxed_match_priority=-1)
    # Its list of units would take the t off 2t, and " or 8" off an answer.
    extraction = replace(extraction, normalization_config=replace(extraction.normalization_config, units=False))
    # No timeouts of its own: they read as a wrong answer. The pool kills a process that hangs.
    settings: dict[str, Any] = {"parsing_timeout": None, "fallback_mode": "no_fallback"}
    text = f"$${without_e_notation(formula)}$$"
    return next(iter(math_verify.parse(text, [extraction], extraction_mode="first_match", **settings)), None)


def _is_unfinished(expression: Any) -> bool:
    """A sum or product of plain numbers. math-verify would work it out, and a model learns to repeat the question."""
    expression = getattr(expression, "rhs", expression)
    if not (getattr(expression, "is_Add", False) or getattr(expression, "is_Mul", False)):
        return False
    terms = [term for term in expression.args if expression.is_Add or term != -1]
    if any(map(_is_unfinished, terms)):
        return True
    return len(terms) > 1 and all(term.doit().is_Rational if expression.is_Add else term.is_Number for term in terms)


def as_number(formula: str) -> Number | None:
    """The value of a number, or of a formula that comes to a real one."""
    if number := read_number(formula):
        return number
    expression = parse(formula)
    if not getattr(expression, "is_number", False) or "%" in formula or getattr(expression, "is_Matrix", False):
        return None
    from sympy import Float, Rational

    exact = expression.xreplace({each: Rational(str(each)) for each in expression.atoms(Float)}).doit()
    if exact.is_Rational:
        return Number(Fraction(exact.p, exact.q))
    value = exact.evalf(_DIGITS + 10)
    if not (value.is_Float and value.is_finite):
        return None
    rounded = Decimal(str(value.evalf(_DIGITS)))
    return Number(Fraction(rounded), last_place=Fraction(10) ** (rounded.adjusted() + 1 - _DIGITS))


def _same_number(gold: Number, given: Number) -> bool:
    """A percent sign on one side only may be a unit, or stand for hundredths."""
    hundredth = Fraction(1, 100) if given.percent else Fraction(100)
    for scale in (Fraction(1),) if gold.percent == given.percent else (Fraction(1), hundredth):
        scaled = Number(given.value * scale, last_place=given.last_place and given.last_place * scale)
        if gold.stands_for(scaled.value) or (gold.value.denominator > 1 and scaled.stands_for(gold.value)):
            return True
        noisy = gold.last_place is not None and abs(gold.value) / gold.last_place > 10**14  # as 0.1 + 0.2 prints
        if noisy and abs(scaled.value - gold.value) < abs(gold.value) / 10**14:
            return True
    return False


def _sizes(expression: Any) -> list[complex]:
    """The values in a formula, at one point for its variables; empty where that means nothing."""
    if getattr(expression, "is_Matrix", False) or type(expression).__name__ in ("Tuple", "FiniteSet", "Interval"):
        members = expression.args[:2] if getattr(expression, "is_Interval", False) else expression
        return sorted((size for member in members for size in _sizes(member)), key=lambda z: (z.real, z.imag))
    try:
        point = {each: 0.5 + sum(map(ord, str(each).lower())) % 97 / 61 for each in expression.free_symbols}
        return [complex(expression.doit().evalf(30, subs=point))]
    except (TypeError, ValueError, AttributeError, ArithmeticError):
        return []


def _verified(gold: Any, given: Any) -> bool:
    """math-verify's tolerance is absolute, so that all tiny values are alike to it. Their sizes must agree too."""
    from math_verify import verify

    if not verify(gold, given, timeout_seconds=None):
        return False
    expected, found = (_sizes(getattr(each, "rhs", each) if _is_assignment(each) else each) for each in (gold, given))
    return len(expected) != len(found) or all(
        a == b or not cmath.isfinite(a) or cmath.isclose(a, b, rel_tol=1e-5)
        for a, b in zip(expected, found, strict=True)
    )


def _is_assignment(expression: Any) -> bool:
    return bool(getattr(expression, "is_Equality", False) and expression.lhs.is_Symbol)


def _results(formula: str) -> list[str]:
    """What a chain such as `x = 1/3 ≈ 0.33` arrives at: its last exact value, and any rounding of that."""
    exact, approximately, rounded = (each.strip() for each in _RELATION.split(formula)[-1].partition("\\approx"))
    if not approximately:
        return [exact]
    value, shown = as_number(exact) if exact else None, read_number(rounded)
    if value is None or shown is None:
        return [rounded if value is None else exact]
    places = len(rounded.partition(".")[2])
    return [exact, rounded] if round(value.value, places) == shown.value else [exact]


def same_value(gold: str, given: str) -> bool:
    """Both are normalised, and without words."""
    if gold == given or all(re.fullmatch(r"\d\d?:\d\d", each) for each in (gold, given)):  # 4:30 is not 2:15
        return gold.lstrip("0") == given.lstrip("0")
    named = re.fullmatch(r"\\?[a-zA-Z]+(?:_\{?\w+\}?)? ?=([^=]+)", gold)
    target = named[1].strip() if named else _results(gold)[0] if "=" not in gold else gold
    if (expected := as_number(target)) is None:
        if re.search(r"\d\\approx|\d \\approx", given) or ("=" in given and "=" not in gold):
            given = _results(given)[0]
        return (found := parse(given)) is not None and _verified(parse(gold), found)
    for result in filter(None, _results(given)):
        if not read_number(result) and _is_unfinished(parse(result)) and not _is_unfinished(parse(target)):
            continue
        if (number := as_number(result)) and _same_number(expected, number):
            return True
    return False
