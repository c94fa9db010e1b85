"""A script's variables, and the expansion of words with them. The process's environment is never read."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from groupwise.errors import InputError
from groupwise.services.convert.shell_syntax import Arithmetic, Parameter, Text, Word
from groupwise.services.convert.unknown import unknown, why_unknown

# At the start of a path these have a spelling that holds on any machine; see `portable`.
_HOME = unknown("$HOME is known only at the start of a path")
_PWD = unknown("$PWD is known only at the start of a path")
MAX_VALUE_LENGTH = 100_000


def portable(text: str) -> str:
    """The text with a leading $HOME or $PWD written as `~` or `.`."""
    for marker, short in ((_HOME, "~"), (_PWD, ".")):
        if text == marker or text.startswith(marker + "/"):
            return short + text.removeprefix(marker)
    return text


def _check_length(length: int, what: str) -> None:
    if length > MAX_VALUE_LENGTH:
        raise InputError(f"{what} of the script is over the limit of {MAX_VALUE_LENGTH:,} characters")


@dataclass
class Variables:
    """Every variable is a list, as in bash, where a plain one is an array of one element."""

    values: dict[str, list[str]] = field(default_factory=lambda: {"HOME": [_HOME], "PWD": [_PWD], "@": []})
    unseen: str | None = None  # the value of every other variable, once code that cannot be read may have set it

    def copy(self) -> "Variables":
        return Variables(dict(self.values), self.unseen)

    def get(self, name: str) -> list[str] | None:
        if name.isdigit() and name != "0":
            arguments = self.values["@"]
            if why_unknown(arguments):
                return ["".join(arguments)]
            return arguments[int(name[:9]) - 1 :][:1] or None
        return self.values.get("@" if name == "*" else name, [self.unseen] if self.unseen else None)

    def set(self, name: str, value: list[str]) -> None:
        _check_length(len(value) + sum(map(len, value)), f"the variable {name}")
        self.values[name] = value

    def forget_all(self, cause: str) -> None:
        self.unseen = unknown(cause)
        self.values = {name: self.values[name] for name in ("HOME", "PWD", "@") if name in self.values}

    def text(self, word: Word) -> str:
        """A word where bash does not split it, as in an assignment."""
        return "".join(" " if piece is None else piece.text for piece in self._pieces(word))

    def fields(self, words: list[Word]) -> list[str]:
        """The arguments that these words become."""
        fields: list[str] = []
        size = 0
        for word in words:
            bare = "".join(part.text if isinstance(part, Text) and not part.quoted else "_" for part in word)
            braces = unknown("braces are not expanded") if re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", bare) else ""
            is_open = False
            for piece in self._pieces(word):
                if piece is None:
                    is_open = False
                    continue
                _check_length(size := size + len(piece.text), "a command")
                for index, text in enumerate([piece.text] if piece.quoted else re.split(r"[ \t\n]+", piece.text)):
                    is_open = is_open and index == 0
                    if is_open:
                        fields[-1] += text
                    elif text or piece.quoted:
                        fields.append(text)
                        is_open = True
            if braces:
                fields[-1] += braces
        return fields

    def _pieces(self, word: Word) -> list[Text | None]:
        """Text with nothing left to substitute, and None between the elements of an array."""
        pieces: list[Text | None] = []
        size = 0
        for part in word:
            if isinstance(part, Arithmetic):
                new: list[Text | None] = [Text(self._calculate(self.text(part.expression)), True)]
            else:
                new = self._parameter(part) if isinstance(part, Parameter) else [part]
            size += sum(len(piece.text) + 1 for piece in new if piece)
            _check_length(size, "a word")
            pieces += new
        return pieces

    def _parameter(self, part: Parameter) -> list[Text | None]:
        value = self.get(part.name)
        spread = part.index if part.index in ("@", "*") else part.name if part.name in ("@", "*") else ""
        if value and not spread and (cause := why_unknown(value)) and (len(value) > 1 or part.operator):
            return [Text(unknown(cause), True)]  # nor is it known which element is meant, or whether there is one
        if value is not None and not spread:
            value = value[int(part.index or 0) :][:1] or None
        is_set = bool(value) and not (part.operator.startswith(":") and value == [""])
        action = part.operator[-1:]
        if action == "+" and why_unknown(value):
            return [Text("".join(value or []), True)]
        if action == "+":
            return self._pieces(part.operand) if is_set else [Text("", part.quoted and not spread)]
        if action == "=" and not is_set:
            self.set(part.name, value := [self.text(part.operand)])
        if action == "-" and not is_set:
            return self._pieces(part.operand) or [Text("", part.quoted and not spread)]
        if value is None or (action == "?" and not is_set):
            return [Text(unknown(f"${part.name} has no value in the script"), True)]
        if spread == "*":
            return [Text(" ".join(value), part.quoted)]
        return [piece for element in value for piece in (None, Text(element, part.quoted))][1:]

    def _calculate(self, expression: str) -> str:
        try:
            return str(self._integer(expression, {}))
        except _NotKnownError as error:
            return unknown(str(error))
        except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
            return unknown(f"$(({expression:.60})) is not plain arithmetic on whole numbers")

    def _integer(self, expression: str, seen: dict[str, int]) -> int:
        """A variable may hold an expression itself; `seen` has those that are worked out already."""
        if cause := why_unknown(expression):
            raise _NotKnownError(cause)
        # Bash's ++ and -- assign, and its ** binds less tightly than a sign.
        if not re.fullmatch(r"[\w\s()*/%+-]+", expression) or re.search(r"\+\+|--|-\s*\w+\s*\*\*", expression):
            raise ValueError(expression)
        return self._evaluate(ast.parse(" ".join(expression.split()), mode="eval").body, seen)

    def _evaluate(self, node: ast.expr, seen: dict[str, int]) -> int:
        match node:
            case ast.Constant(value=value) if type(value) is int:
                result = value
            case ast.Name(id=name):
                if name not in seen:
                    seen[name] = self._integer(self.text((Parameter(name, True),)), seen)
                result = seen[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                result = -self._evaluate(operand, seen)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                result = _OPERATORS[type(op)](self._evaluate(left, seen), self._evaluate(right, seen))
            case _:
                raise ValueError(node)
        if abs(result) >= 2**63:
            raise OverflowError
        return result


class _NotKnownError(Exception):
    """An operand of a calculation is unknown."""


def _divide(left: int, right: int) -> int:
    """Rounds towards zero, as bash does."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if not 0 <= exponent < 64:
        raise OverflowError
    return int(base**exponent)


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: _power,
}
