"""The memory plan against the live bytes of real DeepSpeed steps, on an emulated GPU that computes no values.

python -m benchmarks.plan [--layers N] [--only TEXT]

It exits with 1 if an estimate is below the real peak.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.hollow_step import HollowLearners


def learner(stage: int, ranks: int, recompute: bool = True, **more: Any) -> dict[str, Any]:
    return {"learner": {"zero_stage": stage, "workers": ranks, "gradient_checkpointing": recompute} | more}


LORA, REFERENCE, FLOAT32 = {"lora": {"rank": 16}}, {"objective": {"kl_coef": 0.04}}, {"model": {"dtype": "float32"}}
SETTINGS = {
    "LoRA, no recomputation": LORA | learner(1, 1, recompute=False),
    "LoRA": LORA | learner(1, 1),
    "ZeRO-1 on 8": learner(1, 8),
    "ZeRO-3 on 8": learner(3, 8),
}
FURTHER_SETTINGS = {
    "ZeRO-2 on 8, reference": learner(2, 8) | REFERENCE,
    "ZeRO-2 on 8, all offloaded": learner(2, 8, offload_optimizer=True, offload_reference=True) | REFERENCE,
    "ZeRO-3 on 8, reference": learner(3, 8) | REFERENCE,
    "ZeRO-3 on 8, all offloaded": learner(3, 8, offload_optimizer=True, offload_reference=True) | REFERENCE,
    "ZeRO-3 on 8, LoRA": learner(3, 8) | LORA,
    "ZeRO-3 on 8, no recomputation": learner(3, 8, recompute=False),
    "PPO": learner(1, 8) | {"objective": {"type": "ppo", "entropy_coef": 0.01}},
    "Online DPO": learner(1, 8) | {"objective": {"type": "online_dpo"}},
    "padded, whole logits": learner(1, 8, packing="plain", head="plain"),
    "float32, ZeRO-0": learner(0, 1) | FLOAT32,
    "float32, ZeRO-1 on 8": learner(1, 8) | FLOAT32,
    "float32, ZeRO-2 on 8": learner(2, 8) | FLOAT32,
}
CASES = [
    *(
        (model, tokens, name, settings)
        for model in ("Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-4B")
        for tokens in (4096, 32768)
        for name, settings in SETTINGS.items()
    ),
    *(("Qwen2.5-1.5B", 4096, name, settings) for name, settings in FURTHER_SETTINGS.items()),
    ("Qwen3-30B-A3B", 4096, "ZeRO-3 on 8, no recomputation", learner(3, 8, recompute=False)),
    ("Gemma-2-2B", 4096, "LoRA", SETTINGS["LoRA"]),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="cut the models to so many layers, which is quicker")
    parser.add_argument("--only", default="", help="the cases whose line has this text")
    arguments, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch, HollowLearners() as learners:
        for model, tokens, name, settings in CASES:
            if arguments.only in (label := f"{model}, {tokens} tokens, {name}"):
                planned, real = learners.compare(Path(scratch, model), model, tokens, arguments.layers, **settings)
                ratios.append(planned / real)
                print(f"{label:62} plan {planned / 2**30:6.1f} GiB  real {real / 2**30:6.1f}  {ratios[-1] - 1:+.1%}")
    sys.exit(min(ratios) < 1)


if __name__ == "__main__":
    main()
