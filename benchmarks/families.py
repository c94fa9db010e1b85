"""Every family of the manual's table with real vLLM, as a tiny random model, and a hybrid's speed in the learner.

python -m benchmarks.families [--only parity|speed] [NAME ...]
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.apart import Apart, LearnerSide
from benchmarks.figures import ratio, spread
from benchmarks.work import Work, configure
from groupwise import InputError
from groupwise.models.vision import FAMILIES as VISION
from groupwise.records import Request
from groupwise.runtime.actor import send_output_to
from groupwise.services.cluster.actor_env import LOOPBACK_ENV
from tests.support import vision
from tests.support.families import FAMILIES, write_family
from tests.support.family_checks import check_parity, connected, parity_config
from tests.support.ranks import join_group
from tests.support.tiny import make_tokenizer

CASES = ("float32", "bfloat16", "LoRA", "images")
# SmolLM2-135M's widths, with three layers of linear attention to each of full attention, as Qwen3.5 has.
HYBRID = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 28, "vocab_size": 49152}
HYBRID |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "tie_word_embeddings": True}
HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}


def _enter(folder: Path) -> None:
    send_output_to(folder / "log")
    join_group(folder / f"store-{os.getpid()}", 0, 1)


def parity(folder: Path, name: str, case: str) -> str:
    """The gap after large updates and, in brackets, with one stale tensor. LoRA is in bfloat16."""
    family, folder = FAMILIES[name], folder / f"{name}-{case}"
    if case == "images" and not family.pictures:
        return ""
    model = write_family(folder, name)
    hybrid = "3_5" in family.model_type or "next" in family.model_type
    dtype = "float32" if case == "float32" or (case == "images" and not hybrid) else "bfloat16"
    sections = {"lora": {"rank": 4}} if case == "LoRA" else {}
    if case == "images":
        sections = {"data": vision.write_pictures(folder), "rewards": ["soft_overlong"]}
    config = parity_config(model, "vllm", dtype, **sections)
    try:
        # The CPU build cannot let a picture's tokens see each other, so here the learner does not either.
        causal = {"gemma3": replace(VISION["gemma3"], two_way=False)}
        with mock.patch.dict(VISION, causal), connected(config) as (pair, run):

            async def with_pictures() -> list:
                requests = [Request(prompt, (1, 2, 3, 4), 0.7) for prompt in vision.prompts(config)]
                return await asyncio.gather(*pair.sampler.generate(requests))

            return "{:.1g} ({:.2f})".format(*check_parity(pair, run, with_pictures if case == "images" else None))
    except InputError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error!s:.200}"


def matrix(folder: Path, names: list[str], cases: list[str]) -> bool:
    os.environ.update(LOOPBACK_ENV, OMP_NUM_THREADS="1")
    print("Family | " + " | ".join(cases))
    passed = True
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"), _enter, (folder,)) as pool:
        rows = {name: [pool.submit(parity, folder, name, case) for case in cases] for name in names}
        for name, cells in rows.items():
            print(row := " | ".join([name, *(each.result() for each in cells)]), flush=True)
            passed &= "FAILED" not in row
    return passed


def speed(folder: Path, rounds: int = 3) -> None:
    torch.manual_seed(0)
    architecture = AutoConfig.for_model("qwen3_5_text", **HYBRID)
    AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    work = Work("SmolLM2-135M", 2, 512, 64)
    settings = ({"packing": packing, "micro_batch_tokens": 1200} for packing in ("auto", "plain"))
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(Apart(LearnerSide, configure(str(folder), "cpu", learner=s))) for s in settings]
        steps = [[side("step", work)["seconds"] for side in sides] for _ in range(rounds + 1)][1:]
    shared, padded = zip(*steps, strict=True)
    print(f"Seconds for a hybrid's step of {work}: {spread(shared)}, padded {spread(padded)}: {ratio(padded, shared)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--only", choices=["parity", "speed"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "parity":
            speed(Path(scratch, "hybrid"))
        if arguments.only != "speed" and not matrix(Path(scratch), arguments.names or list(FAMILIES), arguments.cases):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
