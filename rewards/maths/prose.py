"""Tells the mathematics in a statement from its words, and finds the value or values that it gives."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from groupwise.rewards.maths.equality import is_rounding
from groupwise.rewards.maths.notation import normalised, read_number, with_digits
from groupwise.rewards.maths.statements import Statement

# The spellings of each unit that can be told from another. Any other word after a number is a unit of no known kind.
_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre | inch inches
    | ft foot feet | yd yard | mi mile | mg milligram | g gram | kg kilogram | oz ounce | lb pound | ml mL
    milliliter millilitre | L liter litre | gal gallon | ms millisecond | s sec second | min minute | h hr hour | day
    | week | month | yr year | dollar USD | cent | deg degree | rad radian | nm | Hz | kHz | MHz | eV | keV | MeV
    | N newton | J joule | kJ | W watt | kW | kWh
    | V volt | A ampere | K kelvin | Pa | kPa | mph | kph | mol | am AM | pm PM
"""
_UNITS = {name: kind.split()[0] for kind in _SPELLINGS.split("|") for name in kind.split()}
_SHORT_WORDS = (
    r"am|an|as|at|be|by|do|go|he|if|in|is|it|me|my|no|of|on|or|pm|so|sq|to|up|us|we|mrs?|ms|dr|rs|st|nd|rd|th"
)
_TOKEN = re.compile(
    r"(?P<text>\\(?:text|textrm|textnormal|mathrm|mbox) ?\{(?P<said>(?:[^{}]|\{[^{}]*\})*)\})"
    r"|\\[a-zA-Z]+|\\.|(?<=[\d.])[eE][-+]?\d+|\d+"
    r"|(?P<letters>[^\W\d_]+(?:['’][a-z]+)?)"  # noqa: RUF001
    r"|(?P<stop>\.(?= |$)|[\n?—。]|:(?= )(?! \d+\b(?! ?[a-zA-Z]))|(?<=[a-z]):|; (?=[a-z]{2})|<<[^<>]*>>)|.",
    re.DOTALL,
)
_REST_OF_A_UNIT = re.compile(r"(?: ?\^\{-?\d\}| ?(?:/|\\cdot) ?(?:[a-zA-Z]{1,6}\b|(?=\\(?:text|mathrm))))+")
_OPERATOR = r"(?:[-+*/=^<>]|\\(?:times|cdot|div|pm|approx)\b)"
_JOINED = re.compile(
    r"(?:[a-z]+ ){0,2}?(?:, )?(?:\. )?(?:or|maybe|perhaps|possibly|alternatively)"
    r"(?: (?:,|maybe|perhaps|possibly|even|else|about|approximately|roughly|it|is|could|might|be))*"
)
_APPROXIMATELY = r"(?:about|approximately|approx|around|roughly|exactly|indeed|either|equal|to|just|between|USD|rs|\.)"
_NOT_THE_VALUE_AFTER = re.compile(
    r"(?:not|n't|\bnever|(?:anything but|at least|at most|up to|than|except"
    r"|twice|half of|factorial of|root of|multiple of))"
    r"(?: be| equal| to)*$"
)
_BOUND = re.compile(
    r"(?:[a-z]+ )?(?:, )?(?:or (?:more|less|fewer|higher|lower|greater|above|below)"
    r"|at (?:least|most))\b"
    r"|(?:third|tenth|hundredth|thousandth)s\b"
)

_ASIDE = re.compile(
    r"(?<=[\d%*$]) \((?! ?(?:or|maybe|perhaps|possibly)\b)"
    r"(?=[^()]*(?:[×*≈=+]|[a-z]{3}))(?![^()]*\b[b-z]\b)[^()]*\)"
)
_SECOND_THOUGHT = re.compile(
    r"\b(?:(?:it|answer) (?:could|might|may)(?: also| well)? be|unless it(?:'s| is)"
    r"|otherwise|else|alternatively)(?: ,)?$"
)
_TIME = ("s", "min", "h", "day", "week", "month", "yr")


@dataclass(frozen=True)
class Value:
    """A stretch of mathematics, with the words and punctuation that lead to it and that follow it."""

    formula: str
    before: str = ""
    after: str = ""

    @property
    def unit(self) -> str | None:
        word = self.after.partition(" ")[0]
        return next((_UNITS[name] for name in (word, word.removesuffix("s")) if name in _UNITS), None)

    @property
    def is_definite(self) -> bool:
        return bool(re.search(r"[\d\\]", self.formula))


def _is_word(letters: str, left: str, right: str) -> bool:
    """Whether the letters are a word, and not a product of variables. `left` is the formula since the last word."""
    if not letters.isascii():
        return len(letters) > 1 or letters > "\u2e7f"  # one Greek letter is a variable; one CJK character, a word
    attached, lower = bool(left) and not left.endswith(" "), letters.lower()
    if (letters in _UNITS or letters.removesuffix("s") in _UNITS) and re.search(r"[\d}] ?$", left):
        if len(letters) > 1:
            return True
        return (
            not attached
            and bool(re.search(r"\d $|10\^\{-?\d+\} $", left))
            and not re.match(r" ?(?:[-+*=(_\\]|[a-zA-Z]\b)", _REST_OF_A_UNIT.sub("", right[:30], count=1))
        )
    if lower in ("a", "i"):
        return (
            not attached
            and bool(re.match(r" (?!and\b|or\b|is\b)[a-z]{2}", right))
            and not re.search(rf"{_OPERATOR} $", left)
        )
    if re.fullmatch(_SHORT_WORDS, lower):
        in_formula = re.search(rf"{_OPERATOR} ?$", left) or re.match(r" ?[+=^]| - ", right)
        return lower in ("st", "nd", "rd", "th", "am", "pm") if attached and left[-1].isdigit() else not in_formula
    if re.fullmatch("[A-Z]{3,}s?|[A-Z]{2}s", letters) and re.search(r"\d $", left):  # 7 DVDs
        return True
    has_vowel = re.search("[aeiou]" if set(lower) & set("xz") else "[aeiouy]", lower)
    shortest = 4 if attached and left[-1].isalnum() else 3
    return len(letters) >= shortest and bool(has_vowel) and lower not in string.ascii_lowercase


def _pieces(text: str) -> Iterator[tuple[bool, str]]:
    """Mathematics and words by turns; true marks a word, or the end of a sentence as `.`."""
    formula, depth, position = "", 0, 0
    while token := _TOKEN.match(text, position):
        position, said = token.end(), (token["said"] or "").strip()
        depth = max(depth + {"{": 1, "}": -1}.get(token[0], 0), 0)
        if token["text"] and not depth and re.search(r"\d", re.sub(r"\^\{-?\d\}", "", said)):
            text, position = f"{said} {text[position:]}", 0
        elif token["text"] and said in ("e", "i", "d"):
            formula += said
        elif not depth and (token["text"] or (token["letters"] and _is_word(token[0], formula, text[position:][:40]))):
            yield False, formula
            yield True, " ".join(re.findall(r"[^\W\d_]+(?:'[a-z]+)?", said or token[0]))
            rest = _REST_OF_A_UNIT.match(text, position)
            formula, position = "", rest.end() if rest else position
        elif token["stop"] and token[0].startswith("<<"):
            continue  # GSM8K's note of a calculation
        elif token["stop"] and not depth:
            yield False, formula
            yield True, "."
            formula = ""
        else:
            formula += token[0]
    yield False, formula


def _trimmed(formula: str) -> str:
    """Without the punctuation of the sentence round it."""
    while True:
        trimmed = re.sub(r"^[ ,;:'~]+|[ ,;:'~/]+$| -$|^\*(?=\S)|(?<=\S)\*$", "", formula)
        surplus = sum(map(trimmed.count, "([{")) - sum(map(trimmed.count, ")]}"))
        if surplus > 0:
            trimmed = re.sub(r"^[(\[]|[(\[]$", "", trimmed, count=1)
        elif surplus < 0:
            trimmed = re.sub(r"^[)\]]|[)\]}]$", "", trimmed, count=1)
        if trimmed == formula:
            return formula
        formula = trimmed


def _values(text: str) -> list[Value]:
    found: list[Value] = []
    words: list[str] = []
    for is_word, piece in _pieces(text):
        formula = "" if is_word else _trimmed(piece)
        if not re.search(r"[\w\\=]", formula):
            words += [piece] if is_word else re.findall(",", piece)[:1]
            continue
        gap = " ".join([*filter(None, words), *([","] if piece.lstrip().startswith(",") else [])])
        words = [","] if piece.rstrip(" (").endswith(",") else []
        is_open = found and re.search(rf"{_OPERATOR}$", found[-1].formula)
        continues = is_open or re.match(rf"{_OPERATOR} |[=+]", formula)
        if found and continues and re.fullmatch(r"\w+(?: \w+)?", gap):  # "3 apples + 4 apples" is one sum
            found[-1] = replace(found[-1], formula=f"{found[-1].formula} {formula}")
            continue
        if found:
            found[-1] = replace(found[-1], after=gap)
        found.append(Value(formula, gap))
    if found:
        found[-1] = replace(found[-1], after=" ".join(filter(None, words)))
    return found


def _is_next_step(first: Value, second: Value) -> bool:
    """Whether a calculation follows a value, as in "of the 50 socks, 50 - 35 = 15"."""
    return "=" not in first.formula and bool(re.search(rf"\d ?{_OPERATOR}.*=|^x \d", second.formula))


def _belong_together(first: Value, second: Value, *, marked: bool) -> bool:
    """Whether they are alternatives, the members of a list, the ends of a range or the parts of one quantity."""
    gap, units = first.after.lower(), {first.unit, second.unit}
    if _is_next_step(first, second):
        return False
    if _JOINED.fullmatch(gap):
        return len(units) == 1 or None in units  # "5 hours or 300 minutes" says one thing twice
    if re.fullmatch(r"(?:, )?and|to|through", gap):
        return True
    if listed := re.fullmatch(r"(\w+)(?: ,)?(?: and| to)?", gap):
        is_compound = None not in units
        is_list = " " in gap and (marked or second.after.lower().startswith(listed[1]))
        return is_compound or is_list
    return False


def _runs(values: list[Value], *, marked: bool) -> list[list[Value]]:
    runs = [values[:1]] if values else []
    for first, second in pairwise(values):
        if _belong_together(first, second, marked=marked):
            runs[-1].append(second)
        else:
            runs.append([second])
    return runs


def _candidates(statement: Statement) -> list[list[Value]]:
    text, marked = statement.text, statement.kind != "unmarked"
    if not re.search(r"\d", text) and (marked or len(text.split()) <= 6):
        text = with_digits(text)
    if statement.kind != "box":
        text = _ASIDE.sub("", text)
    text = re.sub(r"(?<=\bor )[a-z-]+", lambda word: with_digits(word[0]), text)
    return _runs(_values(normalised(text)), marked=marked)


def count_values(statement: Statement) -> int:
    return sum(any(value.is_definite for value in run) for run in _candidates(statement))


def stated_values(statement: Statement) -> list[Value] | None:
    """What a statement gives as the answer: several values if it lists or hedges, and none if it denies or bounds.

    None if it says nothing of the kind, so that an earlier statement may count.
    """
    runs = _candidates(statement)
    leads = bool(runs and re.fullmatch(rf"(?:{_APPROXIMATELY} ?)*", runs[0][0].before, re.IGNORECASE))
    if statement.kind == "phrase" and not (leads and (runs[0][0].is_definite or runs[0][0].after in ("", "."))):
        return None
    definite = [run for run in runs if any(value.is_definite for value in run)]
    if leads and statement.kind != "unmarked" and (runs[0] in definite or not definite or statement.kind != "line"):
        chosen = runs[0]
    else:
        affirmed = [run for run in definite or runs if not re.search(r"(?:\bnot|n't)$", run[0].before)]
        if statement.kind == "line":
            affirmed = [run for run in affirmed if not _is_duration(run[0])] or affirmed
        if not affirmed:
            return [] if runs or statement.kind == "box" else None
        chosen = affirmed[-1]
    if _is_qualified(chosen[0]) or _BOUND.match(chosen[-1].after):
        return []
    later = [run[0] for run in definite[definite.index(chosen) + 1 :]] if chosen in definite else []
    chosen = chosen + [value for value in later if _SECOND_THOUGHT.search(value.before.lower())]
    if _SECOND_THOUGHT.search(chosen[0].before.lower()) and definite[:1] != [chosen] and statement.kind == "unmarked":
        chosen = [*definite[0], *chosen] if len(definite) == 2 else chosen
    if len(chosen) == 2 and re.search(r"\b(?:about|approximately|roughly)$", chosen[1].before):
        chosen = chosen[:1] if is_rounding(chosen[0].formula, chosen[1].formula) else chosen
    parts = [part for value in chosen for part in _split(value)]
    return parts[-1:] if statement.kind == "unmarked" and parts and _is_next_step(parts[0], parts[-1]) else parts


def _is_duration(value: Value) -> bool:
    """As the 3 is in "he has 42 apples after 3 days"."""
    return value.unit in _TIME and bool(re.search(r"\b(?:after|in|within|over|during|for)$", value.before))


def _is_qualified(value: Value) -> bool:
    """In a whole sentence, "she needs at least 9 points" answers a question about a minimum."""
    sentence = value.before.lower().rpartition(".")[2].strip()
    is_minimum = re.search(r"\b(?:needs?|must|has to|have to|should|can)\b.*at (?:least|most)$", sentence)
    return "=" not in value.formula and not is_minimum and bool(_NOT_THE_VALUE_AFTER.search(sentence))


def _split(value: Value) -> list[Value]:
    """The members of a list without brackets."""
    formula = value.formula
    if read_number(formula.rpartition("=")[2]) and not re.search(r"[,;] |[,;].*=", formula):
        return [value]
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[(\[{]|[)\]}]|[,;](?!\d{3}(?!\d))|(?<=\d) (?=[\d.]+(?: |$))", formula):
        depth += 1 if mark[0] in "([{" else -1 if mark[0] in ")]}" else 0
        if not depth and mark[0] in ",; ":
            parts.append(formula[start : mark.start()])
            start = mark.end()
    return [replace(value, formula=part.strip()) for part in (*parts, formula[start:]) if part.strip()]
