"""Checks and times the real DeepSpeed learner on this machine's GPUs, and compares its memory with the plan.

python -m benchmarks.gpu

The model is random, of the largest shape that fits the card, and trains on two ranks if there are two GPUs. It needs no
download, Ray or vLLM, and exits with 1 if a check fails. `--device cpu --shape tiny` tries the script.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.apart import Apart, EngineSide, LearnerSide, connect, learner_ranks, on_gpu, update
from benchmarks.figures import ratio, spread
from benchmarks.work import PADDED, SHAPES, Work, configure, matrix_rate, seconds, write_architecture, write_model
from groupwise import Config
from groupwise.services.planning.learner_memory import learner_fits, learner_memory
from groupwise.services.planning.model_profile import ModelProfile
from tests.support.ranks import GRADIENT_PROBE
from tests.support.tiny import merged

PEAK_FLOPS = 989e12  # of an H100 or H200 SXM, dense bfloat16
FRUGAL = {"zero_stage": 2, "gradient_checkpointing": True, "offload_optimizer": True, "offload_reference": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "fused": {},
    "ZeRO-3": {"learner": {"zero_stage": 3}},
    "recomputed and offloaded": {"learner": FRUGAL, "objective": {"kl_coef": 0.04}},  # KL has no gradient at step 1
}


EXACT = {"model": {"dtype": "float32"}, "learner": PADDED | {"zero_stage": 0}}
BUDGETS = (9216, 4608, 2304, 1024)  # the first holds two whole groups of the timed work


def fits(config: Config) -> bool:
    return config.device == "cpu" or learner_fits(config, ModelProfile(config), 0.9 * torch.cuda.mem_get_info()[1])


def largest_shape(folder: Path, device: str) -> str:
    """Whose float32 reference, the largest of the cases, fits the card."""
    for shape in ("Qwen2-1.5B", "Qwen2-0.5B"):
        write_architecture(folder, shape)
        if fits(configure(str(folder), device, **merged(EXACT, Work(shape, 2, 200, 50).limits))):
            return shape
    return "SmolLM2-135M"


def gradients(model: str, device: str, work: Work, ranks: int) -> bool:
    """bfloat16 is never exact, so each path may be twice as far from float32 as the plain one is."""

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


def speed(model: str, device: str, work: Work, ranks: int, budget: int | None, peak: float) -> bool:
    """Whether every peak of memory is within the plan's estimate."""
    size = 8192 if device == "cuda" and work.shape != "tiny" else 256
    print(f"A step of {work} on {ranks} ranks; a matrix product reaches {matrix_rate(device, size):.3g} FLOP/s")
    times, within = {}, []
    for name, settings, rank in (("ours", {}, None), ("padded", PADDED, None), ("LoRA", {}, 16)):
        base = configure(model, device, learner=settings | {"workers": ranks}, lora={"rank": rank}, **work.limits)
        options = [base.with_values({"learner.micro_batch_tokens": each}) for each in ([budget] if budget else BUDGETS)]
        config = next(filter(fits, options), options[-1])
        with learner_ranks(config) as learner:
            learner("step", work)  # it compiles
            learner("peak_memory")
            times[name] = [learner("step", work)["seconds"] for _ in range(5)]
            real = learner("peak_memory")
        median, planned = statistics.median(times[name]), learner_memory(config, ModelProfile(config))
        used = "" if rank else f", {work.flops / median / peak / ranks:.1%} of {peak:.3g} FLOP/s a GPU"
        within.append(device == "cpu" or planned.holds(real))
        print(
            f"  {name:7} {spread(times[name])} s, {work.tokens / median:,.0f} completion tokens/s{used}; micro-batches "
            f"of {config.learner.micro_batch_tokens}; peak {real / 2**30:.2f} GiB, "
            f"{'within' if within[-1] else 'ABOVE'} the plan's {planned.tensors / 2**30:.2f}"
        )
    print(f"  ours against padded: {ratio(times['padded'], times['ours'])}")
    return all(within)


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
    with (
        Apart(LearnerSide, config, **on_gpu(0)) as learner,
        Apart(EngineSide, config, **on_gpu(0 if shared else 1)) as engine,
    ):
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
    parser.add_argument("--shape", choices=SHAPES, help="by default the largest that fits")
    parser.add_argument("--budget", type=int, help="learner.micro_batch_tokens; by default the largest that fits")
    parser.add_argument("--peak", type=float, default=PEAK_FLOPS, help="the GPU's FLOP/s in bfloat16")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 1
    with tempfile.TemporaryDirectory() as scratch:
        shape = arguments.shape or largest_shape(Path(scratch), device)
        print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}, {shape}")
        model, small = write_model(Path(scratch), shape, device), Work(shape, 2, 200, 50)
        torch.cuda.empty_cache()
        try:
            passed = [gradients(model, device, small, ranks), weights(model, device, small)]
            timed = small if shape == "tiny" else Work(shape, 8, 512, 512)
            passed.append(speed(model, device, timed, ranks, arguments.budget, arguments.peak))
        except Exception:
            print(Path(model, "log").read_text()[-6000:], file=sys.stderr)
            raise
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
