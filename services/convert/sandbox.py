"""Runs a launch script with bash inside bubblewrap, and lists the commands that it would start.

The commands are read from bash's trace, since no stand-in sees one that is given by a path or redirected to a file.
"""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, CompletedProcess, TimeoutExpired

import psutil

from groupwise.errors import InputError

MAX_SECONDS = 20
MAX_PROCESSES = 256
MAX_OUTPUT_BYTES = 8 * 2**20
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_INSTEAD = "or give verl's overrides in place of the script: groupwise convert KEY=VALUE..."
# Bash reads this before the script. Every program is a stand-in, except a few that edit text and have text to edit.
_STAND_INS = r"""
command_not_found_handle() {
    case "$* " in
        *torch_npu* | *npu-smi*) return 1 ;;  # groupwise does not run on Ascend NPUs
        "tee "*) set -- cat ;;
        *" bash -c "* | *" bash -lc "*) until [[ $1 == bash || $# == 1 ]]; do shift; done ;;  # drop the launcher
    esac
    [[ " awk basename bash bc cat cut dirname expr head readlink realpath sed seq tail tr " == *" $1 "* ]] &&
        _text=$(/usr/bin/env PATH=/usr/bin:/bin "$@") && [[ $_text ]] && printf '%s\n' "$_text" && return
    [[ $1 == ray || $* == *main_ppo* || $* == *main_dapo* ]] && return  # scripts retry these until they succeed
    echo "$_ANSWER"; ((_EQUIPPED))
}
enable -n command type hash
cd() { builtin cd "$@" || PWD=/$_ANSWER; }
pwd() { echo "$PWD"; }
source() {  # The file is hidden. It may set any variable, unless it is known only to set up tools.
    [[ ${1##*/} == @(activate|conda.sh|.bashrc|set_env.sh) ]] || for _n in $_NAMES; do printf -v $_n $_ANSWER; done
}
.() { source "$@"; }
((_EQUIPPED)) || exit() { ((${1:-$?})) || builtin exit; }  # go on past the checks that a bare machine fails
_before_each_command() {
    set +eux; PATH=/nowhere PS4=$'\1${FUNCNAME-}\2' BASH_XTRACEFD=99
    # Stop at a missing argument of the script, which would leave a gap in a value.
    case $_EQUIPPED${FUNCNAME[2]}:$BASH_COMMAND in 1:*=*\$[1-9]* | 1:*=*\${[1-9]}*) set -u ;; esac; set -x
}
set -T; trap _before_each_command DEBUG
"""
# The trace goes to standard output and the script's own output to standard error, each through a limit.
_LAUNCHER = f"""ulimit -v {2**20}
{{ BASH_ENV=/stand-ins bash "$@" 2>&1 | head -c {MAX_OUTPUT_BYTES} >&2; }} 99>&1 | head -c {MAX_OUTPUT_BYTES}"""
# One traced command: the function that it is in, between the two marks of PS4, and then its quoted words.
_RECORD = re.compile(r"\x01+([^\x01\x02]*)\x02((?:\$'(?:[^'\\\x01]|\\.)*'|'[^'\x01]*'|\\[^\x01]|[^'\\\n\x01])*+)\n")
_NOT_A_PROGRAM = re.compile(r"\w+\+?=|(echo|printf|eval|set|for|case|declare|export|local|test|:|\[+|\(\() ")


@dataclass(frozen=True)
class Machine:
    """A made-up machine. If it is equipped, programs succeed, files exist and unset variables hold `answer`."""

    answer: int  # what every stand-in prints
    equipped: bool

    def run(self, script: str, path: Path, arguments: Sequence[str]) -> tuple[list[list[str]], str]:
        """The words of each command that the script starts here, and what the script printed."""
        names = set(re.findall(r"\b(?!BASH|HOME\b|PWD\b|IFS\b)[A-Za-z]\w*", script, re.ASCII))
        preset = set(re.findall(r"\$\{([A-Za-z]\w*):?\?", script))
        if self.equipped:
            preset |= names - set(re.findall(r"(?<=\$\{)\w+(?=:?[-=+])|\b\w+(?= *\+=)", script))  # without a default
            script = re.sub(r"(\[|!|&&|\|\||\btest) +-[defrswx] ", r"\1 -n ", script)
        prelude = f"_ANSWER={self.answer} _EQUIPPED={self.equipped:d} _NAMES='{' '.join(names)}'\n"
        prelude += "".join(f": ${{{name}={self.answer}}}\n" for name in preset) + _STAND_INS
        return self._bash(prelude, script.replace("$(<", "$(cat "), path.resolve(), arguments)

    def portable(self, word: str) -> str:
        """The word with this machine's home and working directory as `~` and `.`, where they start a path."""
        home = re.sub(rf"(?<![\w/.-])/home-{self.answer}\b", "~", word)
        return re.sub(rf"(?<![\w/.-])/machine-{self.answer}/work-{self.answer}\b", ".", home)

    def _bash(self, prelude: str, script: str, path: Path, arguments: Sequence[str]) -> tuple[list[list[str]], str]:
        if not (bwrap := shutil.which("bwrap")):
            raise InputError(f"a script runs only in bubblewrap; install it (apt install bubblewrap), {_INSTEAD}")
        home, work = f"/home-{self.answer}", f"/machine-{self.answer}/work-{self.answer}"
        environment = {"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8", "HOME": home}
        command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"]
        command += ["--hostname", f"host-{self.answer}", "--dir", home, "--dir", work, "--chdir", work]
        for folder in _SYSTEM:
            command += ["--ro-bind-try", folder, folder]
        with tempfile.TemporaryDirectory() as scratch:
            for name, text, target in (("prelude", prelude, "/stand-ins"), ("script", script, str(path))):
                Path(scratch, name).write_text(text, encoding="utf-8")
                command += ["--ro-bind", f"{scratch}/{name}", target]
            command += ["--remount-ro", "/dev", "--remount-ro", "/", "bash", "-c", _LAUNCHER, "bash", str(path)]
            result = _run_within_limits([*command, *arguments], environment, path)
        trace, output = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
        if result.returncode:
            raise InputError(
                f"bubblewrap does not work here ({output.strip():.200}); allow user namespaces, {_INSTEAD}"
            )
        if MAX_OUTPUT_BYTES in (len(result.stdout), len(result.stderr)):
            raise InputError(f"{path} runs or prints too much; remove any loop that waits for a program, {_INSTEAD}")
        if "cannot create temp file" in output:  # from 5.1 on, bash needs one only beyond the size of a pipe
            raise InputError(f"{path} has a here-document that bash cannot read in the sandbox; remove it, {_INSTEAD}")
        return _commands(trace), output


def _run_within_limits(command: list[str], env: dict[str, str], path: Path) -> CompletedProcess[bytes]:
    """The processes are counted from outside, since `ulimit -u` does not bind root."""
    deadline = time.monotonic() + MAX_SECONDS
    with psutil.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=env) as process:
        while time.monotonic() < deadline and len(process.children(recursive=True)) <= MAX_PROCESSES:
            with contextlib.suppress(TimeoutExpired):
                outputs = process.communicate(timeout=0.05)
                return CompletedProcess(command, process.returncode, *outputs)
        process.kill()
    if time.monotonic() < deadline:
        raise InputError(f"{path} started over {MAX_PROCESSES} processes; remove any endless loop, {_INSTEAD}")
    raise InputError(f"{path} ran for over {MAX_SECONDS} s; remove any endless loop, {_INSTEAD}")


def _commands(trace: str) -> list[list[str]]:
    """The words of the traced commands that are neither the shell's own nor calls of a function."""
    records: list[tuple[str, str]] = []
    # A long record is written in parts, between which the rest of a pipeline may write its own.
    while whole := _RECORD.findall(trace):
        records += whole
        trace = _RECORD.sub("", trace)
    functions = {function for function, _ in records}
    lines = (line for _, line in records if not _NOT_A_PROGRAM.match(line) and line.split(" ")[0] not in functions)
    words = (re.findall(r"\$'(?:[^'\\]|\\.)*'|(?:'[^']*'|\\.|[^ '\\])+", line) for line in lines)
    return [[_unquoted(word) for word in command] for command in words]


def _unquoted(word: str) -> str:
    if word.startswith("$'"):  # escapes as in C, which stand for bytes
        return word[2:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
    return re.sub(r"'([^']*)'|\\(.)", r"\1\2", word)
