"""How long a checkpoint of SmolLM2-135M pauses a real run whose storage takes 50 MB/s.

The storage is this machine's disk, with every write of a tensor file slowed to that rate.

    python -m benchmarks.checkpoint
"""

import os
import tempfile
from pathlib import Path

from benchmarks.harness import Trainer, write_task

_THROTTLE = """
import io, pathlib, time

class Throttled(io.FileIO):
    def write(self, chunk):
        time.sleep(len(chunk) / 50e6)
        return super().write(chunk)

def opening(path, mode="r", *args, plain=pathlib.Path.open, **options):
    is_slow = mode == "wb" and path.suffix == ".safetensors"
    return Throttled(path, "w") if is_slow else plain(path, mode, *args, **options)

pathlib.Path.open = opening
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
        with Trainer(config, env=os.environ | {"PYTHONPATH": scratch}) as trainer:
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
