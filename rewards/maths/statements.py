"""The places where a text marks its answer: boxes, answer lines and phrases."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

_LONGEST = 2000  # characters of a statement, and of the ending in which an unmarked answer is looked for
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z])\s*|<\|begin_of_box\|>")
_LINE = re.compile(
    r"####[ \t]*(?=[-−+$€£.\\(]*\d|\(?[A-J]\)?\s*$)(?!\d+[.)][ \t]+\S)"  # GSM8K's, and no numbered Markdown heading
    r"|^[ \t*#]*A[ *]*:"
    r"|(?i:\banswer[ *\"]*[:=]|^[ \t*#]*(?:final )?answer[ *]*$)|答案[是为]?[:：]?",  # noqa: RUF001
    re.MULTILINE,
)
_PHRASE = re.compile(
    r"(?<!if the )\b(?:answer(?: to [\w ]{1,30}?)?|(?:correct|right|best) (?:option|choice)) "
    r"(?:is|(?:should|must|would|will) be)\b:?"
    r"|\b(?:actually|wait|no|sorry|oops)[,.!]* (?:it is|it's|(?:it|that) should be)\b"
    r"|\b(?:correction:|I meant?\b|actually,?(?= \S*\d\S*\s*\Z)|I (?:choose|pick|select)\b)",
    re.IGNORECASE,
)
_BETWEEN_BOXES = re.compile(
    r"(?:(?:[a-z]+ ){1,2}(?=and |or )|[\s$,;*/]|\\[()\[\], ]|\\q?quad|\\text\s*\{|\}"
    r"|\b(?:or|and|maybe|perhaps)\b|\b\w(?:_\{?\w\}?)? ?=)*"
)
_ALTERNATIVE_AFTER = re.compile(
    r"(?:\\[)\]]|[\s$*,.(]|\\text\{)*(?:\w+,? ){0,2}?\(?(?i:or|maybe|perhaps|possibly)\b.*"
    r"|[\s$*,.](?=.*\b(?i:otherwise|else|unless|(?:could|might|may)(?: also)? be)\b).*"
)
_RETRACTION = re.compile(
    r"(?i:I made an? (?:mistake|error)|(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right))\b"
)
_CORRECTION = re.compile(r"(?i:\b(?:wait|actually|sorry|oops|correction|correct|final|I meant?)\b|\bno[,.])")
_BOLD = re.compile(r"(?<!or )\*\*[^*\n]*\d[^*\n]*\*\*")
_ALTERNATIVE_BEFORE = re.compile(r"\S*(?:\d|\b[A-J]\b)\S* or (?:maybe |perhaps )?(?:\$|\\\(|\*)*\Z")


@dataclass(frozen=True)
class Statement:
    """Text that may give the answer. A line may wrap it in a sentence; a phrase counts only if it comes next."""

    text: str
    kind: Literal["box", "line", "phrase", "unmarked"]


@dataclass(frozen=True)
class _Box:
    start: int
    end: int
    content: str | None  # None if it is never closed


def _box_at(text: str, opening: re.Match[str]) -> _Box:
    start, rest = opening.start(), text[opening.end() : opening.end() + _LONGEST]
    if opening[0].startswith("<"):
        content, closing, _ = rest.partition("<|end_of_box|>")
        return _Box(start, opening.end() + len(content + closing), content if closing else None)
    if not rest.startswith("{"):
        content = re.split(r"[\s$]", rest)[0]
        return _Box(start, opening.end() + len(content), content)
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return _Box(start, opening.end() + brace.end(), rest[1 : brace.start()])
    return _Box(start, len(text), None)


def _boxes(text: str) -> list[_Box]:
    """The outermost ones that are not empty."""
    found, position = [], 0
    while opening := _BOX.search(text, position):
        box = _box_at(text, opening)
        position = max(box.end, opening.end())
        if box.content is None or box.content.strip():
            found.append(box)
    return found


def _last_boxes(text: str, boxes: list[_Box]) -> Statement:
    """The last box, with those that stand in a list with it and any alternative that is offered beside it."""
    listed = boxes[-1:]
    for box in reversed(boxes[:-1]):
        between = text[box.end : listed[0].start]
        if len(between) > 40 or not _BETWEEN_BOXES.fullmatch(between):
            break
        listed.insert(0, box)
    if any(box.content is None for box in listed):
        return Statement("", "box")
    said = ", ".join(dict.fromkeys(" ".join(str(box.content).split()) for box in listed))
    before = _ALTERNATIVE_BEFORE.search(text[: listed[0].start][-60:])
    after = _ALTERNATIVE_AFTER.match(text[listed[-1].end :][:200])
    return Statement(f"{before[0] if before else ''}{said} {after[0] if after else ''}"[:_LONGEST], "box")


def _following(text: str, start: int) -> str:
    """The first line that says something, with any that go on offering alternatives."""
    rest = re.sub(r"\A(?:[\s:]|\*\*|\$\$|\\\[)*", "", text[start : start + _LONGEST])
    line = re.match(r"(?:.*\\begin(?s:.*?)\\end)?.*(?:\n\s*(?i:or)\b\s*.*)*", rest)
    return " ".join(line[0].split()) if line else ""


def statements(text: str) -> Iterator[Statement]:
    """The latest first, since it corrects any earlier one. Nothing before the last box or retraction counts."""
    boxes = _boxes(text)
    start = boxes[-1].end if boxes else 0
    start_of_rest = max((found.end() for found in _RETRACTION.finditer(text, start)), default=0)
    marks = [(found.end(), True) for found in _LINE.finditer(text, max(start, start_of_rest))]
    marks += [
        (found.end(), False)
        for found in _PHRASE.finditer(text, max(start, start_of_rest))
        if not boxes or start_of_rest or _CORRECTION.search(text, start, found.end())  # or it only talks of the box
    ]
    for position, is_line in reversed(sorted(marks)[-20:]):
        yield Statement(_following(text, position), "line" if is_line and not boxes else "phrase")
    if boxes and not start_of_rest:
        yield _last_boxes(text, boxes)
        return
    rest = text[start_of_rest:]
    last_line = rest.rstrip().rpartition("\n")[2][-_LONGEST:]
    if len(bold := list(_BOLD.finditer(last_line))) == 1:
        yield Statement(last_line[bold[0].start() :], "phrase")
    yield Statement(rest if len(rest) <= _LONGEST else rest[-_LONGEST:].partition(" ")[2], "unmarked")
