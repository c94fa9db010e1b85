"""The memory plan against the live bytes of real DeepSpeed steps, on an emulated GPU that computes no values.

python -m benchmarks.plan [--layers N] [--only TEXT]

It exits with 1 if an estimate is below the real peak.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from groupwise.services.planning.model_profile import ModelProfile
from tests.support.hollow_step import HollowLearners
from tests.support.published import write_architecture
from tests.support.tiny import make_config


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
    "ZeRO-1 on 8, a teacher with hints, top-p": learner(1, 8)
    | {"teacher": {"hint_column": "hint"}, "sampling": {"top_p": 0.9}},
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
    *(
        ("Qwen3-8B", 32768, f"ZeRO-{stage} on 8, split in two", learner(stage, 8, sequence_parallel=2))
        for stage in (1, 3)
    ),
    ("Gemma-2-2B", 4096, "LoRA", SETTINGS["LoRA"]),
]


def split_in_two(learners: HollowLearners, scratch: str, layers: int | None) -> None:
    """With LoRA, so that next to all of a step's memory is activations."""
    model = write_architecture(Path(scratch, "split"), "Qwen3-8B", **{"num_hidden_layers": layers} if layers else {})
    sections = LORA | {"device": "cuda", "model": {"dtype": "bfloat16"}, "sampling": {"max_new_tokens": 32768 - 512}}
    for recompute in (False, True):
        taken = []
        for ranks in (1, 2):
            config = make_config(model, **sections | learner(1, 8, recompute, sequence_parallel=ranks))
            peaks = learners.peaks(config, ModelProfile(config).fullest_batches(config)[:1])
            taken.append((peaks["step"] - peaks["state"]) / 2**30)
        whole, half = taken
        print(f"Activations, recomputed: {recompute}; {whole:.1f} GiB, split in two {half:.1f}: {half / whole:.2f}")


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
        if arguments.only in "split in two":
            split_in_two(learners, scratch, arguments.layers)
    sys.exit(min(ratios) < 1)


if __name__ == "__main__":
    main()
