"""An agent that is a program: it gets the row on its input, and prints its reward last."""

import asyncio
import json
import os
import re
import subprocess
import tempfile
from typing import IO, Any
from urllib.parse import urlsplit

from groupwise.config.child_environment import child_environment
from groupwise.config.schema import Config
from groupwise.rollout.agents.address import agent_environment
from groupwise.rollout.episodes.episode import EndpointAccess
from groupwise.rollout.episodes.results import EpisodeResult
from groupwise.rundir.files import encode
from groupwise.runtime.outages import Outage
from groupwise.runtime.processes import ProcessTree

MAX_OUTPUT_BYTES = 2**26
_KEPT_BYTES = 2**16
# The last lines of Python's traceback, for errors that our own endpoint never causes.
_OUTAGE_IN_TRACEBACK = re.compile(
    r"^[\w.]*\b(?:TryLater|Connect(?:Error|Timeout)|(?:API)?ConnectionError|ConnectionRefusedError|RateLimitError)\b"
    r"|^[\w.]*URLError: .*(?:Connection refused|[Nn]ame (?:or service|resolution))"
    r"|^[\w.]+: (?:Error code: |HTTP Error |\w+ error ')?(?:429|50[23]|52[1239]) ?(?:[A-Z:'<-]| for url)",
    re.MULTILINE,
)


class _PipeTail:
    """The last of what a program writes to a pipe."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        assert pipe is not None
        self._pipe, self._kept, self.size = pipe, b"", 0
        os.set_blocking(pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(pipe, self._read)

    def _read(self) -> bool:
        try:
            chunk = os.read(self._pipe.fileno(), _KEPT_BYTES)
        except BlockingIOError:
            return False
        self._kept, self.size = (self._kept + chunk)[-_KEPT_BYTES:], self.size + len(chunk)
        if not chunk or self.size > MAX_OUTPUT_BYTES:
            asyncio.get_running_loop().remove_reader(self._pipe)
        return bool(chunk) and self.size <= MAX_OUTPUT_BYTES

    def close(self) -> str:
        while self._read():
            pass
        asyncio.get_running_loop().remove_reader(self._pipe)
        self._pipe.close()
        return self._kept.decode(errors="replace").strip()


def _environment(config: Config, access: EndpointAccess, seed: int) -> dict[str, str]:
    own = {"GROUPWISE_SEED": str(seed), "OPENAI_API_BASE": access.base_url}
    for api, url in (("OPENAI", access.base_url), ("ANTHROPIC", access.base_url.removesuffix("/v1"))):
        own |= {f"{api}_BASE_URL": url, f"{api}_API_KEY": access.api_key, f"{api}_MODEL": access.model}
    return agent_environment(child_environment(config), urlsplit(access.base_url).hostname or "") | own


def _outage(status: int, last_line: str, complaint: str) -> Outage | None:
    if status == os.EX_TEMPFAIL:
        seconds = float(last_line) if re.fullmatch(r"\d+(\.\d+)?", last_line) else 0.0
        return Outage(f"exited with status {status}", "busy", seconds)
    if found := _OUTAGE_IN_TRACEBACK.search("\n".join(complaint.splitlines()[-2:])):
        name = found[0].partition(":")[0].rpartition(".")[2]
        return Outage(f"raised {name}", "busy" if name in ("TryLater", "RateLimitError") else "down")
    return None


async def run_command(config: Config, row: dict[str, Any], access: EndpointAccess, seed: int) -> EpisodeResult:
    """However it ends, nothing that it started is left."""
    with tempfile.TemporaryFile() as given:
        given.write(encode(row))
        given.seek(0)
        pipes = {"stdin": given, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        tree = ProcessTree(config.episode.command, (), env=_environment(config, access, seed), **pipes)
    output, errors = _PipeTail(tree.process.stdout), _PipeTail(tree.process.stderr)
    try:
        while (status := tree.process.poll()) is None and output.size + errors.size <= MAX_OUTPUT_BYTES:
            await asyncio.sleep(0.03)
    finally:
        tree.kill()
        last_line, complaint = output.close().rpartition("\n")[2], errors.close()[-4000:]
    if status is None:
        return EpisodeResult(error=f"printed more than the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
    if status:
        error = f"exited with status {status}" + (f":\n{complaint}" if complaint else "")
        return EpisodeResult(error=error, outage=_outage(status, last_line, complaint))
    try:
        return EpisodeResult.of(json.loads(last_line))
    except (ValueError, RecursionError):
        return EpisodeResult(
            error=f"printed {last_line!r:.80} last; that should be a number, a JSON object of scores, or null"
        )
