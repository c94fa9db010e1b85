"""Whether Triton could build its C module on this machine, which it does before it launches any kernel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


def _include_folder() -> str:
    """The one that Triton gives the compiler. Debian's own scheme names a folder that has no headers."""
    scheme = sysconfig.get_default_scheme()
    return sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"]


def _build_error(compiler: str, source: str, include: str) -> str | None:
    folders = [include, *filter(None, map(os.environ.get, ("TRITON_CUDACRT_PATH", "TRITON_CUDART_PATH")))]
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "trial.c")).write_text(source)
        command = [compiler, str(path), "-shared", "-fPIC", "-o", f"{path}.so", *(f"-I{folder}" for folder in folders)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return str(error)
    lines = done.stderr.replace(f"{scratch}/", "").strip().splitlines() or [f"exit status {done.returncode}"]
    return next((line for line in lines if "error" in line), lines[0])[:200] if done.returncode else None


def compiler_problem() -> str | None:
    """Text to follow the machine's name. The compiler is really run, so headers that it finds itself count too."""
    include, chosen = _include_folder(), os.environ.get("CC")
    compiler = shutil.which("gcc") or shutil.which("clang") if chosen is None else shutil.which(chosen)
    headers = f"Python's headers (on Debian or Ubuntu, apt install python3.{sys.version_info.minor}-dev)"
    tools = "gcc and the C library's headers (on Debian or Ubuntu, apt install gcc libc6-dev)"
    has_header = Path(include, "Python.h").is_file()
    if compiler is None:
        lacks = "neither gcc nor clang is on PATH" if chosen is None else f"CC is {chosen!r}, which is no program"
        fix = f"install {tools}, or set CC" if chosen is None else "set CC to a compiler's path, or unset it"
        if has_header:
            return f"has no C compiler: {lacks}; {fix}"
        return f"has no C compiler ({lacks}) and no Python.h in {include}; {fix}, and install {headers}"
    if not (error := _build_error(compiler, "#include <Python.h>\n", include)):
        return None
    if own_error := _build_error(compiler, "#include <stdlib.h>\n", include):
        return f"has a C compiler, {compiler}, that cannot build a library ({own_error}); install {tools}"
    lacks = f"a Python.h in {include} that does not compile ({error})" if has_header else f"no Python.h in {include}"
    return f"has {lacks}; install {headers}"
