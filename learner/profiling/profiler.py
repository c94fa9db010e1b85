"""Recording what one rank does with torch's profiler, as a trace that Perfetto opens."""

import contextlib
import gzip
import logging
import re
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

logger = logging.getLogger(__name__)

_KERNEL = re.compile(rb'"cat":\s*"kernel"')
_CHUNK_BYTES = 2**22


class Profiler:
    """Records from its creation until `save`, which must be called on the same thread.

    It raises nothing, since a profile is not worth a run. `save` returns what went wrong.
    """

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._failure: str | None = None
        try:
            # Without CUPTI, asking for CUDA would slow every operator and add nothing to the trace.
            wanted = {ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu}
            self._profile = torch.profiler.profile(activities=wanted & torch.profiler.supported_activities())
            self._profile.start()
        except Exception as error:
            self._failure = _logged("the profiler did not start", error)

    def save(self, path: Path) -> str | None:
        """Stops, and writes the trace with gzip. torch holds Python's global lock for most of that time."""
        if self._failure:
            return self._failure
        try:
            self._profile.stop()
            with tempfile.TemporaryDirectory() as folder:
                self._profile.export_chrome_trace(str(plain := Path(folder, "trace.json")))
                has_kernels = _compress(plain, path)
        except Exception as error:
            with contextlib.suppress(OSError):
                path.unlink()
            return _logged("the trace was not written", error)
        if self._on_gpu and not has_kernels:
            return "the trace has no GPU activity; CUPTI is missing, not permitted, or in use by another profiler"
        return None


def _compress(plain: Path, target: Path) -> bool:
    """Returns whether the trace has a GPU kernel. torch only logs a failure to write, so its end is checked here."""
    has_kernels, ending = False, b""
    with plain.open("rb") as source, gzip.open(target, "wb", compresslevel=3) as compressed:
        while chunk := source.read(_CHUNK_BYTES):
            compressed.write(chunk)
            has_kernels = has_kernels or bool(_KERNEL.search(chunk))
            ending = (ending + chunk)[-8192:]
    if not (b'"traceName"' in ending and ending.rstrip().endswith(b"}")):
        raise OSError(f"it is cut short; {tempfile.gettempdir()} may be full")
    return has_kernels


def _logged(what: str, error: Exception) -> str:
    logger.error(what, exc_info=error)
    return f"{what} ({type(error).__name__}: {error!s:.200})"
