"""An emulation of NVIDIA GPUs, for tests that need the values of CUDA branches on a CPU. It is not a GPU.

Tensors say `cuda:0` and lie in host memory, where CPU kernels compute on them. It raises as CUDA would when devices
are mixed, and when NCCL is given a host tensor or two ranks on one GPU. It counts live bytes, which the trainer
reports. A test that needs no values belongs on `tests.support.stand_in`, where torch's own CUDA code runs.

It cannot be undone, so it is for whole processes: give them `environment()`.
"""

import os
import sys
from types import SimpleNamespace

from tests.support.after_import import after_import, startup_path
from tests.support.emulation import plants

GPUS, PLANT = "EMULATED_GPUS", "EMULATION_PLANT"
CARD_BYTES = 80 * 2**30


def environment(gpus=1, plant=""):
    """Variables under which a Python process, and every one that it starts, has emulated GPUs.

    `plant` names a fault in `plants`.
    """
    return {
        GPUS: str(gpus),
        PLANT: plant,
        "PYTHONPATH": startup_path(),
        "TORCHDYNAMO_DISABLE": "1",
    }


def visible_gpus():
    """Ray hands an actor its GPUs through `CUDA_VISIBLE_DEVICES`."""
    everything = [str(index) for index in range(int(os.environ[GPUS]))]
    return [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(everything)).split(",") if each]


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
    module.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=CARD_BYTES, used=0)
    module.nvmlDeviceGetCudaComputeCapability = lambda _: (9, 0)


def install():
    patches = {"torch": _patch_torch, "ray._private.thirdparty.pynvml": _patch_nvml}
    if plant := os.environ.get(PLANT):
        patches[plants.MODULES[plant]] = getattr(plants, plant)
    after_import(patches)
