"""How long a checkpoint of SmolLM2-135M pauses a real run whose storage takes 50 MB/s.

The storage is this machine's disk, with every write of a tensor file slowed to that rate.

    python -m benchmarks.checkpoint
"""

import os
import tempfile
from pathlib import Path

from benchmarks.harness import Trainer, write_task
from tests.support.after_import import path_with

_THROTTLE = """
import os, time
from tests.support.after_import import after_import

def throttle(tensor_files):
    def save_file(tensors, path, plain=tensor_files.save_file):
        plain(tensors, path)
        time.sleep(os.path.getsize(path) / 50e6)

    tensor_files.save_file = save_file

after_import({"groupwise.learner.checkpoint.tensor_files": throttle})
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = write_task(
            folder,
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            data={"eval": None},
            optimizer={"lr": 1e-6},
            train={"steps": 1000, "prompts_per_step": 1},
            checkpoint={"every": 20},
        )
        (folder / "sitecustomize.py").write_text(_THROTTLE)
        with Trainer(config, env=os.environ | {"PYTHONPATH": path_with(folder)}) as trainer:
            run = trainer.run
            [saved] = trainer.until(lambda: [e for e in run.events() if e["kind"] == "checkpoint"], "a checkpoint", 900)
            size = sum(path.stat().st_size for path in run.checkpoint(20).path.iterdir())
            meanwhile = sum(row["step"] > 20 and row["time/unix"] < saved["time"] for row in run.metrics())
    print(
        f"{size / 1e6:,.0f} MB took {saved['seconds']:.1f} s to write. Training paused for {saved['pause']:.2f} s, "
        f"or {saved['pause'] / saved['seconds']:.1%} of that, and made {meanwhile} steps meanwhile."
    )


if __name__ == "__main__":
    main()
