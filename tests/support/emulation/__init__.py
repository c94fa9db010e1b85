"""An emulation of NVIDIA GPUs, so that groupwise's and DeepSpeed's CUDA branches run on a CPU. It is not a GPU.

Tensors say `cuda:0` and lie in host memory, where CPU kernels compute on them. It raises as CUDA would when devices
are mixed, when NCCL is given a host tensor or two ranks on one GPU, and when a card is full. It counts live bytes,
host synchronisations and collective traffic. It says nothing of real kernels, Triton, streams, NCCL's transports,
the caching allocator or vLLM's CUDA build.

It cannot be undone, so it is for whole processes: give them `environment()`.
"""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

from tests.support.emulation import plants

GPUS, GIB_EACH = "EMULATED_GPUS", "EMULATED_GPU_GIB"
PLANT = "EMULATION_PLANT"


def environment(gpus=1, gib=80, plant=""):
    """Variables under which a Python process, and every one that it starts, has emulated GPUs.

    `plant` names a fault in `plants`.
    """
    here = Path(__file__).parent
    path = [str(here / "startup"), str(here.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        GPUS: str(gpus),
        GIB_EACH: str(gib),
        PLANT: plant,
        "PYTHONPATH": os.pathsep.join(path),
        "TORCHDYNAMO_DISABLE": "1",
    }


def visible_gpus():
    """Ray hands an actor its GPUs through `CUDA_VISIBLE_DEVICES`."""
    everything = [str(index) for index in range(int(os.environ[GPUS]))]
    return [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(everything)).split(",") if each]


def card_bytes():
    return int(float(os.environ[GIB_EACH]) * 2**30)


def _patch_torch(_module):
    from tests.support.emulation import driver, kernels, nccl

    if "CUDA_VISIBLE_DEVICES" in os.environ:
        print("Emulating the GPUs", ",".join(visible_gpus()) or "none", file=sys.stderr)
    driver.install()
    kernels.install()
    nccl.install()


def _patch_nvml(module):
    module.nvmlInit = module.nvmlShutdown = lambda: None
    module.nvmlDeviceGetCount = lambda: int(os.environ[GPUS])
    module.nvmlSystemGetCudaDriverVersion = lambda: 13000
    module.nvmlDeviceGetHandleByIndex = lambda index: index
    module.nvmlDeviceGetName = lambda _: "Emulated GPU"
    module.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=card_bytes(), used=0)
    module.nvmlDeviceGetCudaComputeCapability = lambda _: (9, 0)


class _AfterImport(MetaPathFinder):
    """Patches a module once it is imported, so that processes which need no torch do not pay for it."""

    def __init__(self, patches):
        self._patches = patches

    def find_spec(self, name, path, target=None):
        if name not in self._patches or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patches.pop(name)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    if any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        return
    assert "torch" not in sys.modules, "the emulation has to be installed before torch is imported"
    patches = {"torch": _patch_torch, "ray._private.thirdparty.pynvml": _patch_nvml}
    if plant := os.environ.get(PLANT):
        patches[plants.MODULES[plant]] = getattr(plants, plant)
    sys.meta_path.insert(0, _AfterImport(patches))
