"""Answers to multiple-choice questions, which are letters."""

import re

from groupwise.rewards.maths.notation import normalised
from groupwise.rewards.maths.statements import Statement

_LEAD = r"(?i:(?:either|option|choice|letter|answer)s? ?)*"
_LABEL = re.compile(
    rf"{_LEAD}(?:[(\[] ?(?P<enclosed>[A-Za-z]) ?[)\]]"
    r"|(?P<bare>[A-Z](?=$|[.,:;)!/&]| (?:[-—(&/]|(?:or|and|is|because|since|as)\b))"
    r"|[B-HJ](?= [\w\\])|[a-j](?=\.?$|\)))\)?"
    r"|(?P<run>[A-J]{2,5})(?=\.?$))"
)
_ANOTHER = re.compile(
    rf"(?P<joint>\bor\b|\bmaybe\b|\bperhaps\b|\bpossibly\b|\band\b|[,/&;])[ ,(]*{_LEAD}"
    r"(?P<bare>[A-J])\b(?! (?!or\b|and\b)[a-z])"
    r"|(?<!not )(?<!not \()(?<![\w'])\(?(?P<labelled>[A-J])\)(?! is\b)"
)
_NAMED = re.compile(
    r"\b(?i:option|choice) \(?([A-J])\)?(?= is (?:the )?(?:correct|right|best))"
    r"|\b(?i:is|be)(?i: option| choice)? \(?([A-J])\)?\.?\s*\Z"
)


def _plain(text: str) -> str:
    return re.sub(" +", " ", re.sub(r"\\(?:text|mathrm|textrm|mbox)\b|[{}*]", " ", normalised(text))).strip(" .")


def gold_letters(gold: str) -> frozenset[str] | None:
    """The letters of an answer that is a choice: `C`, `(C)`, `\\textbf{(C)} 40` or `A, C`."""
    text = _plain(gold)
    if re.fullmatch(r"[A-J](?:(?:, ?| and )[A-J])+", text) or re.fullmatch(r"(?=..)A?B?C?D?E?F?G?H?I?J?", text):
        return frozenset(re.findall("[A-J]", text))
    found = re.fullmatch(r"([A-Za-j])|\(?([A-Ja-j])\)|\(?([A-J])[).:] .*", text)
    return frozenset(str(found[found.lastindex or 0]).upper()) if found else None


def chosen_letters(statement: Statement) -> frozenset[str] | None:
    """All the letters that a statement offers, or None if it begins with none."""
    text = _plain(statement.text)
    if statement.kind == "unmarked":
        lines = [line.strip() for line in text.splitlines()]
        labelled = [line for line in lines if _LABEL.match(line)]
        if named := _NAMED.findall(text):
            return frozenset("".join(map("".join, named)))
        if lines and len(lines[-1]) <= 4 and lines[-1] in labelled:  # alone on the last line
            labelled = lines[-1:] if len(labelled) == 1 or len(labelled[-2]) > 4 else labelled
        found = [chosen_letters(Statement(line, "line")) for line in labelled]
        return frozenset(letter for letters in found for letter in letters or ()) or None
    if not (first := _LABEL.match(text)):
        return None
    letters, rest = set(first[first.lastindex or 0].upper()), text[first.end() :]
    if re.match(r" is (?:wrong|incorrect|false|not\b)", rest):
        return None
    if re.match(r"\W*(?i:both|neither|either|only|all|none)\b", rest):  # an option that speaks of the others
        return frozenset(letters)
    rest = re.split(r"\b(?:because|since|whereas|while|but not|not)\b|(?<=..)\. (?!(?i:or|maybe|perhaps)\b)", rest)[0]
    is_described = bool(re.match(r"[.:]? ?(?!or\b|and\b)\w\w", rest))
    for other in _ANOTHER.finditer(re.sub(r"\bOr\b", "or", rest)):
        if not (is_described and other["joint"] in ("and", ",", "/", "&", ";")):  # "vitamins A and D"
            letters.add(other["bare"] or other["labelled"])
    return frozenset(letters)
