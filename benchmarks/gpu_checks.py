"""The parts of `benchmarks.gpu` that check values: gradients against float32, and weights sent to an engine."""

import time
from typing import Any

import torch

from benchmarks.apart import Apart, EngineSide, LearnerSide, connect, learner_ranks, on_gpu, update
from benchmarks.gpu_bench import Bench
from benchmarks.work import PADDED, Work, configure, write_architecture
from tests.support.ranks import GRADIENT_PROBE
from tests.support.tiny import merged

FRUGAL = {"zero_stage": 2, "gradient_checkpointing": True, "offload_optimizer": True, "offload_reference": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "fused": {},
    "ZeRO-3": {"learner": {"zero_stage": 3}},
    "recomputed and offloaded": {"learner": FRUGAL, "objective": {"kl_coef": 0.04}},  # KL has no gradient at step 1
}
EXACT = {"model": {"dtype": "float32"}, "learner": PADDED | {"zero_stage": 0}}


def largest_shape(bench: Bench) -> str:
    """The one asked for, or the largest whose float32 reference, the largest of the cases, fits the card."""
    if bench.shape:
        return bench.shape
    for shape in ("Qwen2.5-1.5B", "Qwen2.5-0.5B"):
        write_architecture(folder := bench.scratch / f"{shape}-architecture", shape)
        if bench.fits(configure(str(folder), bench.device, **merged(EXACT, Work(shape, 2, 200, 50).limits))):
            return shape
    return "SmolLM2-135M"


def _small_work(bench: Bench) -> tuple[str, Work]:
    """With the model's folder."""
    print(f"A random model of the shape {(shape := largest_shape(bench))}")
    return bench.model(shape), Work(shape, 2, 200, 50)


def gradients(bench: Bench) -> bool:
    """bfloat16 is never exact, so each path may be twice as far from float32 as the plain one is."""
    model, work = _small_work(bench)
    device, ranks = bench.device, bench.ranks

    def gradient(**sections: Any) -> torch.Tensor:
        with learner_ranks(configure(model, device, **GRADIENT_PROBE, **sections)) as learner:
            learner("step", work)
            notices.extend(learner("notices"))
            return torch.from_numpy(learner("first_moments"))

    notices: list[str] = []
    exact = gradient(**EXACT)
    errors = {
        name: float((gradient(**merged(sections, {"learner": {"workers": ranks}})) - exact).norm() / exact.norm())
        for name, sections in ({"plain": {"learner": PADDED}} | VARIANTS).items()
    }
    print("The gradient's distance from float32:", ", ".join(f"{name} {error:.2%}" for name, error in errors.items()))
    for notice in notices:
        print(notice)
    return not notices and all(error <= 2 * errors["plain"] for error in errors.values())


def weights(bench: Bench) -> bool:
    """Over NCCL to a second GPU. With only one, a NCCL group of one, and then the handover by CUDA IPC."""
    (model, work), shared = _small_work(bench), bench.ranks < 2
    config = configure(model, bench.device, optimizer={"lr": 1e-3})
    if shared:
        with Apart(LearnerSide, config) as learner:
            for _ in range(2):  # the second group replaces the first, beside DeepSpeed's own
                learner("connect", learner("invite", 0))
                learner("send")
                learner("step", work)
        print("A broadcast group of one was made, used and rebuilt.")
    config = config.with_values({"rollout.colocate": shared})
    with (
        Apart(LearnerSide, config, **on_gpu(0)) as learner,
        Apart(EngineSide, config, **on_gpu(0 if shared else 1)) as engine,
    ):
        connect(learner, engine)
        before = engine("checksum")
        engine("sleep")
        learner("step", work)
        started = time.perf_counter()
        update(learner, engine)
        took = time.perf_counter() - started
        arrived = before != learner("checksum") == engine("checksum")
    way = "handover" if shared else "NCCL"
    print(f"New weights {'arrived' if arrived else 'DID NOT arrive'} by {way}: {took:.2f} s")
    return arrived
