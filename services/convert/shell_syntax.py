"""Parses the part of bash that launch scripts use into a tree."""

import re
from dataclasses import dataclass
from typing import NoReturn

from groupwise.errors import InputError
from groupwise.services.convert.unknown import unknown


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$name`, `${name[index]}`, or `${name:-fallback}` and its relatives."""

    name: str
    quoted: bool
    index: str = ""
    operator: str = ""
    operand: "Word" = ()


@dataclass(frozen=True)
class Arithmetic:
    expression: "Word"


Word = tuple[Text | Parameter | Arithmetic, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    value: Word | list[Word]  # a list for an array
    appends: bool


@dataclass(frozen=True)
class Command:
    line: int
    assignments: list[Assignment]
    words: list[Word]


@dataclass(frozen=True)
class If:
    """Also `a && b`, which has no `otherwise`, and `a || b`, which has no `then`."""

    line: int
    condition: "Block"
    then: "Block | None"
    otherwise: "Block | None"


@dataclass(frozen=True)
class Case:
    line: int
    subject: Word
    arms: list[tuple[list[Word], "Block"]]


@dataclass(frozen=True)
class Loop:
    line: int
    variables: list[str]
    body: "Block"


@dataclass(frozen=True)
class Group:
    body: "Block"
    subshell: bool = False
    negated: bool = False


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node"


Node = Command | If | Case | Loop | Group | Function
Block = list[Node]

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")
_END = r"(?![^\s;&|()<>])"
_CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;|;&|\Z"


def parse(script: str, origin: str) -> Block:
    return _Parser(script, origin).script()


class _Parser:
    def __init__(self, text: str, origin: str) -> None:
        self._text, self._origin = text, origin
        self._at = 0
        self._counted = (0, 1)  # a position, and its line
        self._here_documents: list[str] = []

    def script(self) -> Block:
        block = self._block()
        if self._at < len(self._text):
            self._fail("a command")
        return block

    def _line(self) -> int:
        position, line = self._counted
        self._counted = (self._at, line + self._text.count("\n", position, self._at))
        return self._counted[1]

    def _fail(self, expected: str) -> NoReturn:
        rest = self._text[self._at : self._at + 20]
        found = repr(rest) if rest else "the end of the file"
        raise InputError(f"{self._origin} line {self._line()}: expected {expected}, and found {found}")

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._text, self._at):
            self._at = found.end()
        return found

    def _token(self, pattern: str) -> re.Match[str] | None:
        """Like `_take`, after any blanks and a comment."""
        self._take(r"(?:[ \t]|\\\n)*(?:#.*)?")
        return self._take(pattern)

    def _keyword(self, word: str) -> bool:
        return bool(self._token(re.escape(word) + ("" if word in "()" else _END)))

    def _expect(self, word: str) -> None:
        if not self._keyword(word):
            self._fail(f"`{word}`")

    def _newlines(self) -> None:
        while self._token(r"\n"):
            while self._here_documents:
                self._take(rf"(?ms).*?(?:^\t*{re.escape(self._here_documents.pop(0))}$|\Z)")

    def _block(self, closer: str = "") -> Block:
        block: Block = []
        self._newlines()
        while not self._token(f"(?={_CLOSER})"):
            node = self._and_or()
            block.append(Group([node], subshell=True) if self._token("&") else node)
            self._token(";(?![;&])")
            self._newlines()
        if closer:
            self._expect(closer)
        return block

    def _and_or(self) -> Node:
        line, node = self._line(), self._pipeline()
        while operator := self._token(r"&&|\|\|"):
            self._newlines()
            right = [self._pipeline()]
            node = If(line, [node], right, None) if operator[0] == "&&" else If(line, [node], None, right)
        return node

    def _pipeline(self) -> Node:
        if self._keyword("!"):
            return Group([self._pipeline()], negated=True)
        stages = [self._command()]
        while self._token(r"\|&?(?!\|)"):
            self._newlines()
            stages.append(self._command())
        return stages[0] if len(stages) == 1 else Group([Group([stage], subshell=True) for stage in stages])

    def _command(self) -> Node:
        node = self._compound()
        if node is None:
            return self._simple()
        while self._redirection():
            pass
        return node

    def _compound(self) -> Node | None:
        line = self._line()
        if self._keyword("if"):
            return self._if()
        if self._keyword("case"):
            return self._case()
        if self._keyword("while") or self._keyword("until"):
            return Loop(line, [], self._block("do") + self._block("done"))
        if header := self._token(rf"(?:for|select)[ \t]+({NAME})|for[ \t]*\(\((.*?)\)\)"):
            self._words()
            self._block("do")
            return Loop(line, re.findall(NAME, header[1] or header[2]), self._block("done"))
        if found := self._token(r"\(\((.*?)\)\)"):
            return Command(line, [], [(Text("let", True),), (Text(found[1], True),)])
        if self._keyword("[["):
            words: list[Word] = [(Text("[[", True),)]
            while not self._keyword("]]"):
                operator = self._token(r"&&|[|()<>\n]")
                words.append((Text(operator[0], True),) if operator else self._word() or self._fail("`]]`"))
            return Command(line, [], words)
        if self._keyword("{"):
            return Group(self._block("}"))
        if self._keyword("("):
            return Group(self._block(")"), subshell=True)
        if found := self._token(r"function[ \t]+([\w-]+)(?:[ \t]*\(\))?|([\w-]+)[ \t]*\(\)"):
            self._newlines()
            return Function(found[1] or found[2], self._command())
        return None

    def _if(self) -> If:
        line, condition, then = self._line(), self._block("then"), self._block()
        if self._keyword("elif"):
            return If(line, condition, then, [self._if()])
        self._keyword("else")
        return If(line, condition, then, self._block("fi"))

    def _case(self) -> Case:
        line, subject, arms = self._line(), self._word(), []
        self._newlines()
        self._expect("in")
        self._newlines()
        while not self._keyword("esac"):
            self._keyword("(")
            patterns = [self._word()]
            while self._token(r"\|"):
                patterns.append(self._word())
            self._expect(")")
            arms.append((patterns, self._block()))
            if not self._token(";;(?!&)|(?=esac)"):
                self._fail("`;;`")
            self._newlines()
        return Case(line, subject, arms)

    def _simple(self) -> Command:
        command, start = Command(self._line(), [], []), self._at
        while True:
            declares = not command.words or command.words[0] in [(Text(name, False),) for name in DECLARATIONS]
            if declares and (found := self._token(rf"({NAME})(\[[^\]\n]*\])?(\+?)=")):
                value = self._array() if self._take(r"\(") else self._parts(r"\s;&|()<>", quoted=False)
                if found[2]:
                    value = (Text(unknown(f"an element of {found[1]} is set on line {command.line}"), True),)
                command.assignments.append(Assignment(found[1], value, bool(found[3])))
            elif self._redirection():
                continue
            elif word := self._word():
                command.words.append(word)
            elif self._text[start : self._at].strip():
                return command
            else:
                self._fail("a command")

    def _array(self) -> list[Word]:
        words = []
        self._newlines()
        while not self._keyword(")"):
            words.append(self._word() or self._fail("`)`"))
            self._newlines()
        return words

    def _redirection(self) -> bool:
        if found := self._token(r"""<<-?[ \t]*['"\\]?([\w-]+)['"]?"""):
            self._here_documents.append(found[1])
        elif self._token(r"[<>]\("):
            self._block(")")
        elif self._token(r"&>>?|\d*(?:<<<|>>|[<>]&?)"):
            self._word()
        else:
            return False
        return True

    def _words(self) -> None:
        while self._word():
            pass
        self._token(";")

    def _word(self) -> Word:
        self._token("")
        return self._parts(r"\s;&|()<>", quoted=False)

    def _parts(self, stops: str, *, quoted: bool) -> Word:
        """Up to the first of the characters `stops` that is outside all quotes and substitutions."""
        parts: list[Text | Parameter | Arithmetic] = []
        while not self._take(rf"(?=[{stops}])|\Z"):
            if self._take(r"\\\n"):
                continue
            if found := self._take(r'\\([$`"\\])' if quoted else r"\\(.)"):
                parts.append(Text(found[1], True))
            elif not quoted and self._take("'"):
                parts.append(Text((self._take("([^']*)'") or self._fail("a closing '"))[1], True))
            elif self._take('"'):
                parts += self._parts('"', quoted=True) or [Text("", True)]
                if not self._take('"'):
                    self._fail('a closing "')
            elif part := self._substitution(quoted):
                parts.append(part)
            elif found := self._take(rf"""(?s).[^{stops}\\'"$`]*"""):
                parts.append(Text(found[0], quoted))
        return tuple(parts)

    def _substitution(self, quoted: bool) -> Text | Parameter | Arithmetic | None:
        line, start = self._line(), self._at
        if self._take(r"\$\(\("):
            return Arithmetic(self._parenthesised(")"))
        if found := self._take(rf"\$({NAME}|[0-9@*#?$!])"):
            return Parameter(found[1], quoted)
        if found := self._take(rf"\$\{{({NAME}|[0-9]+|[@*])(?:\[([@*]|[0-9]{{1,9}})\])?(?:(:?[-=+?])|(?=\}}))"):
            return Parameter(found[1], quoted, found[2] or "", found[3] or "", self._braced(quoted))
        if self._take(r"\$\{"):
            self._braced(quoted)
        elif self._take(r"\$\("):
            self._block(")")
        elif not self._take(r"`[^`]*`" if quoted else r"`[^`]*`|\$'(?:[^'\\]|\\.)*'"):
            return None
        source = self._text[start : self._at]
        if source in ("$(pwd)", "`pwd`"):
            return Parameter("PWD", quoted)
        shown = source if len(source) <= 40 else source[:36] + "..." + source[-1]
        return Text(unknown(f"{shown} on line {line} is not evaluated"), True)

    def _braced(self, quoted: bool) -> Word:
        word = self._parts("}", quoted=quoted)
        return word if self._take(r"\}") else self._fail("`}`")

    def _parenthesised(self, also: str = "") -> Word:
        word = self._parts("()", quoted=True)
        while self._take(r"\("):
            word += (Text("(", True), *self._parenthesised(), Text(")", True), *self._parts("()", quoted=True))
        return word if self._take(re.escape(")" + also)) else self._fail(f"`){also}`")
