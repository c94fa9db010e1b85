"""Works out the commands that a shell script would start, without running anything.

Where a condition cannot be decided, every branch is followed, and what they disagree on becomes unknown.
"""

import glob
import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from groupwise.errors import InputError
from groupwise.services.convert import shell_syntax as syntax
from groupwise.services.convert.shell_expansion import Variables
from groupwise.services.convert.unknown import unknown, why_unknown

MAX_COMMANDS = 10_000
Status = bool | str  # whether a command succeeded, or why that is not known

# Sourcing these sets up tools, and is taken to set none of the script's variables.
_ENVIRONMENT_FILES = ("activate", "conda.sh", ".bashrc", "set_env.sh")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def commands_of(script: str, origin: str) -> list[list[str]]:
    """The arguments of each command that the script may start."""
    if "\0" in script:
        raise InputError(f"{origin} is not text in UTF-8")
    reader = _Reader(origin)
    reader.block(syntax.parse(script, origin))
    return reader.commands


class _Reader:
    def __init__(self, origin: str) -> None:
        self.commands: list[list[str]] = []
        self._origin = origin
        self._variables = Variables()
        self._functions: dict[str, syntax.Node] = {}
        self._locals: list[dict[str, list[str] | None]] = []  # for each call, the values that `local` hides
        self._returns: list[list[Variables]] = []  # for each call, the variables at each `return`
        self._ended = False
        self._budget = MAX_COMMANDS

    def block(self, block: syntax.Block) -> Status:
        status: Status = True
        for node in block:
            if self._ended:
                break
            status = self._node(node)
        return status

    def _node(self, node: syntax.Node) -> Status:
        self._budget -= 1
        if self._budget < 0:
            raise InputError(f"{self._origin} is over the limit of {MAX_COMMANDS:,} commands for a script")
        match node:
            case syntax.Command():
                return self._command(node)
            case syntax.If():
                return self._if(node)
            case syntax.Case():
                return self._case(node)
            case syntax.Loop():
                return self._loop(node)
            case syntax.Function():
                self._functions[node.name] = node.body
                return True
            case syntax.Group():
                before = self._variables.copy()
                status = self.block(node.body)
                if node.subshell:
                    self._variables, self._ended = before, False
                return not status if node.negated and isinstance(status, bool) else status

    def _if(self, node: syntax.If) -> Status:
        status = self.block(node.condition)
        if isinstance(status, bool):
            chosen = node.then if status else node.otherwise
            return status if chosen is None else self.block(chosen)
        where = f"under a condition on line {node.line}, and {status}"
        then, otherwise = self._any_of([node.then or [], node.otherwise or []], where)
        if node.otherwise is None and then is False:
            return False
        return True if node.then is None and otherwise is True else status

    def _case(self, node: syntax.Case) -> Status:
        subject = self._variables.text(node.subject)
        arms = [([self._pattern(word) for word in words], body) for words, body in node.arms]
        if cause := why_unknown([subject, *(patterns for patterns, _ in arms)]):
            bodies = [body for _, body in arms] + ([] if any("*" in patterns for patterns, _ in arms) else [[]])
            self._any_of(bodies, f"under a condition on line {node.line}, and {cause}")
            return cause
        matches = (body for patterns, body in arms if any(fnmatchcase(subject, pattern) for pattern in patterns))
        return self.block(next(matches, []))

    def _pattern(self, word: syntax.Word) -> str:
        texts = ((self._variables.text((part,)), getattr(part, "quoted", True)) for part in word)
        return "".join(glob.escape(text) if quoted else text for text, quoted in texts)

    def _loop(self, node: syntax.Loop) -> Status:
        where = f"in the loop on line {node.line}"
        for name in node.variables:
            self._variables.set(name, [unknown(f"${name} is set {where}")])
        started = len(self.commands)
        # The body is read until a further turn would make no more variables unknown.
        while True:
            del self.commands[started:]
            before = self._unknown_names()
            self._any_of([node.body, []], where)
            if self._unknown_names() <= before:
                return f"the loop on line {node.line} is not run"

    def _unknown_names(self) -> set[str]:
        return {name for name, value in self._variables.values.items() if why_unknown(value)}

    def _any_of(self, branches: Sequence[syntax.Block], where: str) -> list[Status]:
        before, outcomes, statuses = self._variables, [], []
        for branch in branches:
            self._variables, self._ended = before.copy(), False
            statuses.append(self.block(branch))
            if not self._ended:
                outcomes.append(self._variables)
        self._variables, self._ended = _merged(outcomes or [before], where), not outcomes
        return statuses

    def _command(self, node: syntax.Command) -> Status:
        variables = self._variables
        if node.words[:1] == [(syntax.Text("[[", True),)]:
            return self._double_bracket(node.words[1:])
        fields = variables.fields(node.words)
        if not fields or fields[0] in syntax.DECLARATIONS:
            return self._assign(node, fields)
        name, *arguments = fields
        if name in self._functions:
            return self._call(name, arguments, node.assignments)
        if name in ("[", "test"):
            return _test(arguments[:-1] if name == "[" else arguments)
        if name in ("true", ":", "false"):
            return name != "false"
        if not self._builtin(name, arguments, node.line):
            self.commands.append(fields)
        return why_unknown(name) or f"`{name:.40}` is not run"

    def _double_bracket(self, words: list[syntax.Word]) -> Status:
        texts = [self._variables.text(word) for word in words]
        if len(texts) == 3 and texts[1] in ("=", "==", "!=") and not why_unknown(texts):
            return fnmatchcase(texts[0], self._pattern(words[2])) == (texts[1] != "!=")
        if any(set(text) & set("*?[") for text in texts):
            return why_unknown(texts) or "its pattern is not evaluated"
        return _test(texts)

    def _assign(self, node: syntax.Command, fields: list[str]) -> Status:
        variables = self._variables
        options = [field for field in fields[1:] if field.startswith("-")]
        for field in fields[1:]:
            if cause := why_unknown(field):
                variables.forget_all(f"line {node.line} may set any variable, and {cause}")
            elif "=" in field:
                variables.set(field.partition("=")[0], [field.partition("=")[2]])
        if self._locals and fields and fields[0] in ("local", "declare", "typeset") and "-g" not in options:
            for name in [*fields[1:], *(assignment.name for assignment in node.assignments)]:
                self._locals[-1].setdefault(name, variables.values.get(name))
        for each in node.assignments:
            old = (variables.get(each.name) or []) if each.appends else []
            if set("".join(options)) - set("-axrg"):
                value = [unknown(f"${each.name} is declared with {' '.join(options)}")]
            elif isinstance(each.value, list):
                value = old + variables.fields(each.value)
            else:
                value = ["".join(old[:1]) + variables.text(each.value), *old[1:]]
            variables.set(each.name, value)
        return why_unknown([variables.get(assignment.name) for assignment in node.assignments]) or True

    def _call(self, name: str, arguments: list[str], assignments: list[syntax.Assignment]) -> Status:
        self._locals.append({each: self._variables.values.get(each) for each in ("@", *(a.name for a in assignments))})
        self._returns.append([])
        self._assign(syntax.Command(0, assignments, []), [])
        self._variables.set("@", arguments)
        self._node(self._functions[name])
        outcomes = self._returns.pop() + ([] if self._ended else [self._variables])
        self._variables = _merged(outcomes or [self._variables], f"under a condition in {name}")
        self._ended = not outcomes
        for hidden, value in self._locals.pop().items():
            self._variables.values.pop(hidden, None)
            if value is not None:
                self._variables.set(hidden, value)
        return f"the status of {name} is not worked out"

    def _builtin(self, name: str, arguments: list[str], line: int) -> bool:
        """Follows a builtin that changes variables or ends the script; False for any other command."""
        variables = self._variables
        if name in ("exit", "return"):
            if name == "return" and self._returns:
                self._returns[-1].append(variables.copy())
            self._ended = True
        elif name in ("source", ".") and arguments:
            if (file := PurePosixPath(arguments[0]).name) not in _ENVIRONMENT_FILES:
                file = "a file" if why_unknown(file) else file
                variables.forget_all(f"line {line} sources {file}, which is not read and may set any variable")
        elif name == "eval" and not why_unknown(arguments):
            self.block(syntax.parse(" ".join(arguments), f"{self._origin} line {line}: eval,"))
        elif name == "eval":
            variables.forget_all(f"the eval on line {line} may set any variable, and {why_unknown(arguments)}")
        elif name == "unset":
            self._unset(arguments, line)
        elif name == "shift":
            shifted = variables.values["@"][1:] if not arguments else [unknown(f"line {line} shifts the arguments")]
            variables.set("@", shifted if variables.values["@"] else [])
        elif name == "set" and arguments and ("--" in arguments or not arguments[0].startswith(("-", "+"))):
            variables.set("@", arguments[arguments.index("--") + 1 :] if "--" in arguments else arguments)
        elif name in ("read", "mapfile", "readarray", "getopts", "let") or [name, *arguments[:1]] == ["printf", "-v"]:
            if name != "let" or re.search(r"\+\+|--|(?<![=!<>])=(?!=)", " ".join(arguments)):
                for each in re.findall(syntax.NAME, " ".join(arguments)):
                    variables.set(each, [unknown(f"${each} is set by a command on line {line}")])
        else:
            return name in ("echo", "printf")
        return True

    def _unset(self, names: list[str], line: int) -> None:
        for name in names:
            array, bracket, _ = name.partition("[")
            if bracket:
                self._variables.set(array, [unknown(f"an element of {array} is unset on line {line}")])
            elif name != "@":
                self._variables.values.pop(name, None)


def _test(arguments: list[str]) -> Status:
    if cause := why_unknown(arguments):
        return cause
    match arguments:
        case [left, "=" | "==" | "!=" as sign, right]:
            return (left == right) == (sign != "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"(-?\d{1,18} ){2}", f"{left} {right} "):
            return bool(_COMPARISONS[sign](int(left), int(right)))
        case ["-z" | "-n" as sign, text]:
            return bool(text) == (sign == "-n")
        case [text]:
            return bool(text)
    return f"the test `{' '.join(arguments):.60}` is not evaluated"


def _merged(outcomes: list[Variables], where: str) -> Variables:
    """The variables that hold whichever of the outcomes it was."""
    merged = Variables({}, next((outcome.unseen for outcome in outcomes if outcome.unseen), None))
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome.values):
        values = [outcome.get(name) for outcome in outcomes]
        if all(value == values[0] for value in values):
            merged.values[name] = values[0] or []
            continue
        lists, marker = [value or [] for value in values], unknown(f"${name} is set {where}")
        same = 0
        while all(same < len(each) and each[same] == lists[0][same] for each in lists):
            same += 1
        # An element `key=value` keeps its key, since the key may be one that does not matter.
        keys = (re.match(r"[+\w.]+=(?=\S*\Z)|", text) for each in lists for text in each[same:])
        doubtful = list(dict.fromkeys((key[0] if key else "") + marker for key in keys))
        merged.set(name, lists[0][:same] + doubtful)
    return merged
