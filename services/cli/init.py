"""`groupwise init`: a small task that trains as it is, to be changed into one's own."""

import itertools
import json
import os
import random
import shlex
from pathlib import Path

from groupwise.errors import InputError

_CONFIG = """\
# Teaches a small model two-digit sums, on a CPU or on GPUs.
output_dir: {output_dir}  # under the working directory; other paths are relative to this file
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/train.jsonl
  eval: data/test.jsonl
rewards:
  - name: accuracy
  - name: rewards.py:number_only
    weight: 0.1
sampling:
  group_size: 8
  max_new_tokens: 16
optimizer:
  lr: 3e-5
  schedule: linear
  min_lr_ratio: 0.3
train:
  steps: 16
  prompts_per_step: 8
eval:
  temperature: 1.0
"""

_REWARDS = '''\
def number_only(completions, **kwargs):
    """One score per completion, or None where it does not apply. Each data column is in kwargs, as a list."""
    # A completion is a list of messages when the model has a chat template, and otherwise a string.
    texts = [item if isinstance(item, str) else item[-1]["content"] for item in completions]
    return [float(text.strip().isdigit()) for text in texts]
'''


def sums() -> list[dict[str, str]]:
    """Each pair of numbers occurs in one order only, so no held-out sum is a training sum turned round."""
    generator = random.Random(0)
    pairs = (generator.sample(pair, 2) for pair in itertools.combinations(range(10, 100), 2))
    return [{"prompt": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)} for a, b in pairs]


def split(rows: list[dict[str, str]], held_out: int) -> dict[str, str]:
    """The text of a `test` and a `train` file."""
    lines = [json.dumps(row) + "\n" for row in rows]
    random.Random(0).shuffle(lines)
    return {"test": "".join(lines[:held_out]), "train": "".join(lines[held_out:])}


def write_starter(folder: Path) -> str:
    """Returns what to do next."""
    output_dir = json.dumps(f"runs/{folder.resolve().name}", ensure_ascii=False)
    texts = {"config.yaml": _CONFIG.format(output_dir=output_dir), "rewards.py": _REWARDS}
    texts |= {f"data/{part}.jsonl": text for part, text in split(sums(), held_out=200).items()}
    if taken := [name for name in texts if os.path.lexists(folder / name)]:
        raise InputError(f"{folder.absolute()} already has {', '.join(taken)}; name a new folder")
    try:
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
    config = shlex.quote(str(folder / "config.yaml"))
    return f"Wrote {', '.join(texts)}. Next:\n  groupwise check {config}\n  groupwise train {config}"
