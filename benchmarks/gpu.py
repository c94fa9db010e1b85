"""Checks and times the real DeepSpeed learner on one GPU, on a random model of Qwen2-1.5B's shape.

python -m benchmarks.gpu

It needs no download, Ray or vLLM, and exits with 1 if a check fails. `--device cpu --shape tiny` tries the script.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.apart import Apart, EngineSide, LearnerSide, connect, update
from benchmarks.figures import ratio, spread
from benchmarks.work import PADDED, SHAPES, Work, configure, matrix_rate, seconds, write_model
from tests.support.ranks import GRADIENT_PROBE

PEAK_FLOPS = 989e12  # of an H100 or H200 SXM, dense bfloat16
FRUGAL = {"zero_stage": 2, "gradient_checkpointing": True, "offload_optimizer": True, "offload_reference": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "fused": {},
    "ZeRO-3": {"learner": {"zero_stage": 3}},
    "recomputed and offloaded": {"learner": FRUGAL, "objective": {"kl_coef": 0.04}},  # KL has no gradient at step 1
}


def gradients(model: str, device: str, work: Work) -> bool:
    """bfloat16 is never exact, so each path may be twice as far from float32 as the plain one is."""

    def gradient(**sections: Any) -> torch.Tensor:
        with Apart(LearnerSide, configure(model, device, **GRADIENT_PROBE, **sections)) as learner:
            learner("step", work)
            notices.extend(learner("notices"))
            return torch.from_numpy(learner("first_moments"))

    notices: list[str] = []
    exact = gradient(model={"dtype": "float32"}, learner=PADDED | {"zero_stage": 0})
    errors = {
        name: float((gradient(**sections) - exact).norm() / exact.norm())
        for name, sections in ({"plain": {"learner": PADDED}} | VARIANTS).items()
    }
    print("The gradient's distance from float32:", ", ".join(f"{name} {error:.2%}" for name, error in errors.items()))
    for notice in notices:
        print(notice)
    return not notices and all(error <= 2 * errors["plain"] for error in errors.values())


def speed(model: str, device: str, work: Work, budget: int, peak: float) -> None:
    print(f"A step of {work}; a matrix product reaches {matrix_rate(device, 8192 if device == 'cuda' else 256):.3g}")
    times = {}
    for name, settings, rank in (("ours", {}, None), ("padded", PADDED, None), ("LoRA", {}, 16)):
        config = configure(model, device, learner=settings | {"micro_batch_tokens": budget}, lora={"rank": rank})
        with Apart(LearnerSide, config) as learner:
            times[name] = [learner("step", work)["seconds"] for _ in range(6)][1:]
            median = statistics.median(times[name])
            used = "" if rank else f", {work.flops / median / peak:.1%} of {peak:.3g} FLOP/s"
            print(
                f"  {name:7} {spread(times[name])} s, {work.tokens / median:,.0f} completion tokens/s{used}, "
                f"peak memory {learner('peak_memory') / 2**30:.1f} GiB"
            )
    print(f"  ours against padded: {ratio(times['padded'], times['ours'])}")


def weights(model: str, device: str, work: Work) -> bool:
    """Over NCCL to a second GPU. With only one, a NCCL group of one, and then the handover through the host."""
    shared = torch.cuda.device_count() < 2
    config = configure(model, device, optimizer={"lr": 1e-3})
    if shared:
        with Apart(LearnerSide, config) as learner:
            for _ in range(2):  # the second group replaces the first, beside DeepSpeed's own
                learner("connect", learner("invite", 0))
                learner("send")
                learner("step", work)
        print("A broadcast group of one was made, used and rebuilt.")
    config = config.with_values({"rollout.colocate": shared})
    second = {} if shared else {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]}
    with Apart(LearnerSide, config) as learner, Apart(EngineSide, config, **second) as engine:
        connect(learner, engine)
        before = engine("checksum")
        engine("sleep")
        learner("step", work)
        took = seconds(lambda: update(learner, engine))
        arrived = before != learner("checksum") == engine("checksum")
    way = "handover" if shared else "NCCL"
    print(f"New weights {'arrived' if arrived else 'DID NOT arrive'} by {way}: {took:.2f} s")
    return arrived


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen2-1.5B")
    parser.add_argument("--budget", type=int, default=9216, help="learner.micro_batch_tokens; this suits 80 GB")
    parser.add_argument("--peak", type=float, default=PEAK_FLOPS, help="the GPU's FLOP/s in bfloat16")
    arguments = parser.parse_args()
    device, shape = arguments.device, arguments.shape
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        model, small = write_model(Path(scratch), shape, device), Work(shape, 2, 200, 50)
        torch.cuda.empty_cache()
        try:
            passed = [gradients(model, device, small), weights(model, device, small)]
            speed(model, device, Work(shape, 8, 512, 512), arguments.budget, arguments.peak)
        except Exception:
            print(Path(model, "log").read_text()[-6000:], file=sys.stderr)
            raise
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
