"""Compiles the stand-ins for NVIDIA's libraries, against the headers of the installed wheels."""

import fcntl
import hashlib
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
# By the name that programs load it under, a library's sources. cuBLAS's two real libraries load all the same.
SOURCES = {
    "libcuda.so.1": ("cards.c", "memory.c", "queues.c", "driver.c", "nvml.c"),
    "libcudart.so.13": ("runtime.c",),
    "libnccl.so.2": ("nccl.c",),
    "libstand_in_blas.so": ("cublas.c",),
}
PRELOADED = list(SOURCES)[1:]


def _exports(prefix, *libraries):
    listed = subprocess.run(["nm", "--dynamic", "--defined-only", *libraries], capture_output=True, check=True)
    return re.findall(rf" [TW] ({prefix}\w+)", listed.stdout.decode())


def _functions(site):
    """For each library, the names that the real one has."""
    cuda = site / "nvidia/cu13"
    declared = (cuda / "include/cuda.h").read_text()
    callers = (
        "ray/_private/thirdparty/pynvml/pynvml.py",
        "pynvml.py",
        "torch/lib/libc10_cuda.so",
    )  # NVML has no header
    wrapped = "".join((site / each).read_text("latin-1") for each in callers if (site / each).exists())
    return {
        "libcuda.so.1": re.findall(r"\bcu[A-Z]\w+", declared) + re.findall(r"\bnvml[A-Z]\w+", wrapped),
        "libcudart.so.13": _exports("_*cuda", cuda / "lib/libcudart.so.13"),
        "libnccl.so.2": _exports("nccl", site / "nvidia/nccl/lib/libnccl.so.2"),
        "libstand_in_blas.so": _exports("cublas", cuda / "lib/libcublas.so.13", cuda / "lib/libcublasLt.so.13"),
    }


def _compile(folder, site):
    headers = ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")
    for name, functions in _functions(site).items():
        # A function that the sources leave out succeeds, and does nothing.
        rest, versions = folder / "rest.c", folder / "versions.map"
        rest.write_text("".join(f"__attribute__((weak)) int {each}(void) {{ return 0; }}\n" for each in {*functions}))
        versions.write_text(f"{name} {{ global: *; }};" if "cudart" in name else "{ global: *; };")
        command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", *(f"-isystem{site / each}" for each in headers)]
        command += [f"-Wl,-soname,{name},-rpath,$ORIGIN,-Bsymbolic,--version-script={versions}", "-o", folder / name]
        command += [*(HERE / each for each in SOURCES[name]), rest]
        subprocess.run([*command, *([folder / "libcuda.so.1"] if name in PRELOADED else [])], check=True)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).symlink_to("libcuda.so.1")


def build():
    """Returns their folder. They are compiled again when a source changes."""
    site = Path(find_spec("torch").origin).parents[1]
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in [*sorted(HERE.glob("*.[ch]")), Path(__file__)]))
    folder = HERE.parents[2] / "build" / f"stand-in-{digest.hexdigest()[:12]}"
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _compile(scratch := Path(tempfile.mkdtemp(dir=folder.parent)), site)
            scratch.rename(folder)
    return folder
