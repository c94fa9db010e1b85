"""Checks and times groupwise on this machine's GPUs, with random models. It needs no download.

python -m benchmarks.gpu [PART ...]

  0.6B       the learner on prime-rl's published work: Qwen3-0.6B, sequences of 16,384 tokens, recomputed
  4B         the same with Qwen3-4B and LoRA of rank 16
  1.5B       the learner's MFU on groups with shared prompts, at Qwen2.5-1.5B
  run        a whole short `groupwise train`, with vLLM if it is installed
  gradients  each path's gradient against float32
  weights    new weights reach an engine
  layouts    shared prompts against padded rows, and LoRA, on two ranks if there are two GPUs

The first three also time TRL's learner, if it is installed. A part that fails does not stop the others, and makes the
exit status 1. `--device cpu --shape tiny` tries the script.
"""

import argparse
import contextlib
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path

import psutil
import torch

from benchmarks.apart import alone
from benchmarks.gpu_bench import Bench, Card, look_at_card
from benchmarks.gpu_checks import gradients, weights
from benchmarks.gpu_run import whole_run
from benchmarks.gpu_speed import CASES, layouts, speed
from benchmarks.work import SHAPES

Part = Callable[[Bench], bool]
PARTS: dict[str, Part] = {
    **{name: partial(speed, name) for name in CASES},
    "run": whole_run,
    "gradients": gradients,
    "weights": weights,
    "layouts": layouts,
}
_LOG_TAIL = 3000  # characters


def attempt(name: str, part: Part, bench: Bench, limit: float) -> bool:
    """Whether it passed. The processes that it started end with it, or after `limit` seconds, so the GPU is free."""
    resource_tracker.ensure_running()  # a child process, which has to outlive the part
    earlier = set(psutil.Process().children(recursive=True))

    def end_processes() -> None:
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def give_up() -> None:
        print(f"{name} has reached its --limit of {limit:g} s")
        end_processes()

    print(f"\n== {name}")
    started, began, timer = time.monotonic(), time.time(), threading.Timer(limit, give_up)
    timer.start()
    try:
        passed = part(bench)
    except Exception:
        passed = False
        for log in (*bench.scratch.glob("*/log"), *bench.scratch.glob("*/run/logs/*.log")):
            if log.stat().st_mtime >= began:
                print(f"-- The end of {log.relative_to(bench.scratch)}\n{log.read_text(errors='replace')[-_LOG_TAIL:]}")
        traceback.print_exc(file=sys.stdout)
    finally:
        timer.cancel()
        end_processes()
    print(f"{name} {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s")
    return passed


def describe(card: Card) -> str:
    machine = f"{card.count} × {card.name}, torch {torch.__version__}"
    if not card.computes:
        return f"{machine}. It got a matrix product wrong, so it is no real GPU: times and values below mean nothing."
    targets = "" if card.has_targets else " The targets are for an H100 SXM, and are not shown."
    return f"{machine}. A matrix product reaches {card.matrix_rate:.3g} FLOP/s.{targets}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all, in the order above")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shape", choices=SHAPES, help="in place of each part's own")
    parser.add_argument("--budget", type=int, help="learner.micro_batch_tokens of the timed learners")
    parser.add_argument("--peak", type=float, help="the GPU's FLOP/s in bfloat16, if groupwise does not know the card")
    parser.add_argument("--limit", type=float, default=540, help="seconds after which a part is given up")
    parser.add_argument("--output", type=Path, help="a folder for profiles, and for the run's metrics")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"{unknown[0]} is no part; choose from {', '.join(PARTS)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if output := arguments.output and arguments.output.resolve():
        output.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    size = 256 if arguments.shape == "tiny" else 8192
    card = look_at_card("cpu", 256) if arguments.device == "cpu" else alone(look_at_card, "cuda", size)
    print(describe(card))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.device, card, Path(scratch), arguments.shape, arguments.budget, arguments.peak, output)
        names = dict.fromkeys(arguments.parts or PARTS)
        failed = [name for name in names if not attempt(name, PARTS[name], bench, arguments.limit)]
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nEvery part passed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
