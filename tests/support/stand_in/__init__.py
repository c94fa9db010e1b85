"""Stand-in H100s: CUDA's driver and runtime, NVML, cuBLAS and NCCL, with kernels that do not run. They are not GPUs.

On them run torch's own CUDA code, its caching allocator, CUDA graphs, Inductor, Triton and vLLM's CUDA build. They show
control flow, shapes, compilations, memory, and where the host waits. Every value that is read from a card is 0, so
`values` supplies those that control flow needs. They say nothing of results, speed or NCCL's transports.

They are for whole processes: give them `environment()`, or run `python -m tests.support.stand_in COMMAND`.
"""

import ctypes
from pathlib import Path

from tests.support.after_import import startup_path
from tests.support.stand_in import libraries

H100_BYTES = 85_028_372_480
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE")
CARDS = "STAND_IN_CARDS"
ALONE = "STAND_IN_ALONE"  # if set, this process is one rank of many, and NCCL does not wait for the others


def environment(folder, cards=1, gib=None):
    """Variables under which a process, and every one that it starts, is on the cards whose state `folder` holds."""
    built = libraries.build()
    Path(folder).mkdir(exist_ok=True)
    return {
        CARDS: str(cards),
        "STAND_IN_BYTES": str(gib * 2**30 if gib else H100_BYTES),
        "STAND_IN_FOLDER": str(folder),
        "LD_LIBRARY_PATH": str(built),
        "LD_PRELOAD": " ".join(str(built / name) for name in libraries.PRELOADED),
        "TRITON_LIBCUDA_PATH": str(built),
        "PYTHONPATH": startup_path(),
        "FLASHINFER_NO_DOWNLOAD": "1",
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # or each vLLM worker starts two builds for kernels that it never uses
        # The caches go by the card's name, and a real H100 must not find what was compiled and tuned here.
        **{name: str(built / "compiled" / name) for name in CACHES},
    }


def host_waits():
    """How often this process has waited for a card."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "host_waits").value
