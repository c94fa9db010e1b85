"""The device that tests marked `device` run on: pytest's `--device`, which child processes inherit."""

import os
import shutil

VARIABLE = "GROUPWISE_TEST_DEVICE"


def chosen():
    """`cpu`, `cuda`, `emulated` or `stand-in`."""
    return os.environ.get(VARIABLE, "cpu")


def kind():
    """As the config's `device` has it."""
    return "cpu" if chosen() == "cpu" else "cuda"


def device(index=0):
    import torch

    return torch.device("cuda", index) if kind() == "cuda" else torch.device("cpu")


def too_few_gpus_for(members):
    """NCCL needs a GPU for each member of a group."""
    import torch

    return chosen() == "cuda" and torch.cuda.device_count() < members


def lacks_vllm():
    """A machine with a GPU has vLLM's build for that, or none."""
    from groupwise.services.planning.defaults import engine_for

    return bool(shutil.which("nvidia-smi")) and engine_for(kind()) != "vllm"


def vllm_marks(slow=True):
    """The emulation cannot run vLLM. An engine takes 20 seconds to start, so few belong to the quick suite."""
    import pytest

    skip = pytest.mark.skipif(lacks_vllm(), reason=f"this GPU machine has no vLLM for {kind()}")
    return [pytest.mark.only_on("cpu", "cuda"), skip, *([pytest.mark.slow] if slow else [])]
