"""Tells which free-form values are secrets, by their names and their looks.

Each function gives back its value with `hide(text, is_certain)` in place of every secret. A value that may as well be
an ordinary setting is not certain. Applied to its own result, each function changes nothing more.
"""

import re
from collections.abc import Callable
from typing import Any

from groupwise.config.marks import Key
from groupwise.masking import URL, in_urls

Hide = Callable[[str, bool], str]
PLACEHOLDER = re.compile(r"(<hidden-(?:secret|[0-9a-f]{6})>)")

_SECRET_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|authorization|credential|cookie|bearer)s?$|(?<![a-z])(pwd?|pin|dsn|auth)$"
    r"|(api|access|auth|secret|private|license|subscription|hf|hub|refresh)[_-]?(key|token)s?$",
    re.IGNORECASE,
)
# Also the names of ordinary settings, such as `sort_key` and `stop_token`.
_DOUBTFUL_NAME = re.compile(
    r"passw|secret|authoriz|credential|cookie|header|session|signature|bearer|(?<!answer_)keys?$|token$"
    r"|(?<![a-z])(pass|sig|salt)$",
    re.IGNORECASE,
)
_PUBLIC_NAME = re.compile(r"(?<![a-z])(model|name|revision|rubric|pattern|dtype|column)$|_env$", re.IGNORECASE)
_QUANTITY_NAME = re.compile(r"(?<![a-z])(seed|max|min|num|size|bytes|limit|timeout|steps|tokens)(?![a-z])")
_ASSIGNMENT = re.compile(  # as in `--key VALUE`, `KEY=VALUE` and `"key": "VALUE"`
    r"(?<![\w-])(?=[\w-]{0,40}?(?:key|token|secret|pass|pwd|auth|credential|cookie))"
    r"(?P<name>(?P<flag>-)?[\w-]++)(?P<sign>['\"]?(?:=|: ?|(?(flag) (?!-)|(?!)))['\"]?(?:(?:bearer|basic|token) )?+)"
    r"(?P<value>[^\s'\",}\]]+)",
    re.IGNORECASE,
)
_BEARER = re.compile(r"(?<=\bBearer )[^\s'\",}\]]+")
_LOGIN = re.compile(
    r"(?<![\w:.-])(?:(?P<flag>(?:-u|--user)[ =]['\"]?)|(?=[\w.-]+:[^\s@/]+@))[\w.-]+:(?P<value>[^\s'\"@]+)"
)
_WORD = re.compile(r"[\w+/-]{7,}")
_PATH = re.compile(r"(~|\.\.?)/\S*|/[^\s/]+[/.]\S*")
_IDENTIFIER = re.compile(r"[a-z_]+\d{0,2}|.{0,7}|.*[\s<\[\\].*", re.DOTALL)
_ISSUED = re.compile(r"sk-.{8}|hf_[a-zA-Z]{30}|(gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|ASIA|AIza|eyJ).{12}")
_MIXED = re.compile(r"^(?=.{8}).*?([a-zA-Z]\w{3,}\d|\d\w{3,}[a-zA-Z])")
_LONG = 20  # characters


def _is_issued_key(word: str) -> bool:
    """Whether it starts as a provider's keys do, or is random. A hash has one case, and may be a version."""
    runs = re.findall(rf"[a-zA-Z0-9]{{{_LONG},}}", word)
    is_random = any(all(len(re.findall(kind, run)) > 1 for kind in ("[a-z]", "[A-Z]", r"\d+")) for run in runs)
    return is_random or bool(_ISSUED.match(word))


def _by_look(word: str, hide: Hide) -> str:
    if word.startswith("--") or re.fullmatch(r"b?float\d+", word):
        return word
    is_long = len(word) >= _LONG and re.search(rf"\d|[a-zA-Z]{{{_LONG}}}", word) and not word.isdecimal()
    return hide(word, _is_issued_key(word)) if is_long or _ISSUED.match(word) or _MIXED.search(word) else word


def _is_no_setting(value: str) -> bool:
    """Under a name that an ordinary setting may have. `gold-answer` and `finalAnswer` are settings."""
    return not _IDENTIFIER.fullmatch(value) and bool(re.search(r"\d|[a-zA-Z]{16}|.{24}", value) or _ISSUED.match(value))


def in_address(text: str, hide: Hide) -> str:
    """Only a URL's user and query."""

    def part(value: str, name: str | None) -> str:
        if name is None or _SECRET_NAME.search(name):
            return hide(value, True)
        is_doubtful = name == "code" or _DOUBTFUL_NAME.search(name)
        return hide(value, _is_issued_key(value) or bool(is_doubtful and _is_no_setting(value)))

    return in_urls(text, part)


def _in_text(text: str, hide: Hide) -> str:
    def assigned(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        is_secret = bool(_SECRET_NAME.search(name))
        if name.startswith("--no-") or not (
            is_secret or (_DOUBTFUL_NAME.search(name) and not _IDENTIFIER.fullmatch(value))
        ):
            return match[0]
        return name + match["sign"] + hide(value, is_secret or _is_no_setting(value))

    def login(match: re.Match[str]) -> str:
        """Without the flag it may be an image with its digest."""
        return match[0].removesuffix(match["value"]) + hide(
            match["value"], bool(match["flag"]) or _is_no_setting(match["value"])
        )

    def word(match: re.Match[str]) -> str:
        return match[0] if _PATH.fullmatch(match[0]) else _WORD.sub(lambda found: _by_look(found[0], hide), match[0])

    def words(part: str) -> str:
        part = _LOGIN.sub(login, _ASSIGNMENT.sub(assigned, part))
        pieces = PLACEHOLDER.split(_BEARER.sub(lambda key: hide(key[0], True), part))
        return "".join(piece if at % 2 else re.sub(r"[^\s=]+", word, piece) for at, piece in enumerate(pieces))

    def url(part: str) -> str:
        """Some services have the key as a part of the path."""
        segment = rf"(?<=[^/]/)(?=[\w-]*\d)[\w-]{{{_LONG},}}+(?=[/?]|$)"
        return re.sub(segment, lambda found: _by_look(found[0], hide), in_address(part, hide))

    return "".join((url if at % 2 else words)(part) for at, part in enumerate(URL.split(text)))


def in_arguments(value: Any, names: Key, hide: Hide, *, by_look: bool = True) -> Any:
    """`names` are those that the value is under. In a list, a flag such as `--key` names what follows it."""
    if isinstance(value, dict):
        return {name: in_arguments(item, (*names, str(name)), hide, by_look=by_look) for name, item in value.items()}
    if isinstance(value, list | tuple):
        flags = [(item,) if isinstance(item, str) and re.fullmatch(r"--?[\w-]+", item) else () for item in value]
        return [
            in_arguments(
                item, names if flag or "".join(before).startswith("--no-") else names + before, hide, by_look=by_look
            )
            for item, flag, before in zip(value, flags, [(), *flags], strict=False)
        ]
    if not isinstance(value, str | int) or value == "" or (isinstance(value, int) and abs(value) < 1000):
        return value
    text = str(value)
    if any(map(_SECRET_NAME.search, names)):
        return hide(text, True)
    if names[-1:] in (("-u",), ("--user",)) and (login := re.fullmatch(r"([\w.-]+:)([^/\s]\S*)", text)):
        return login[1] + hide(login[2], True)
    is_doubtful = any(map(_DOUBTFUL_NAME.search, names))
    if not is_doubtful and (not by_look or (names and _PUBLIC_NAME.search(names[-1]) and not _ISSUED.match(text))):
        return in_address(value, hide) if isinstance(value, str) else value
    if re.fullmatch(r"\d{7,}", text) and not is_doubtful:  # a PIN or an account, unless its name says otherwise
        return value if any(map(_QUANTITY_NAME.search, names)) else hide(text, False)
    if is_doubtful and not (re.search(r"\s|://", text) or _PATH.fullmatch(text)):
        return hide(text, _is_no_setting(text))
    changed = _in_text(text, hide)
    if is_doubtful and " " in text and not PLACEHOLDER.search(changed):
        return hide(text, False)
    return value if changed == text else changed
