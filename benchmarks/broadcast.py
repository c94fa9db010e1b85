"""Times a weight update from the real learner into a real engine, against a bare broadcast of the same bytes.

python -m benchmarks.broadcast
"""

import tempfile
from pathlib import Path

from benchmarks.apart import Apart, EngineSide, LearnerSide, connect, update
from benchmarks.figures import ratio, spread
from benchmarks.work import configure, seconds, write_model

ROUNDS = 7
# Freed memory goes back to the system at once, so that a peak shows what was held at one time.
_RETURNING = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TOP_PAD_": "0"}


def timing(model: str, name: str) -> None:
    config = configure(model, "cpu", rollout={"engine": name})
    with Apart(LearnerSide, config) as learner, Apart(EngineSide, config) as engine:

        def bare() -> None:
            for call in (learner.start("bare"), engine.start("bare")):
                call.result()

        invitation = learner("invite_bare", 1)
        for call in (learner.start("join_bare", invitation, 0), engine.start("join_bare", invitation, 1)):
            call.result()
        connect(learner, engine)
        rounds = [(seconds(lambda: update(learner, engine)), seconds(bare)) for _ in range(ROUNDS + 1)]
    ours, floor = zip(*rounds[1:], strict=True)
    print(f"{name}: an update takes {spread(ours)} s, and a bare broadcast {spread(floor)} s: {ratio(ours, floor)}")


def memory(model: str) -> None:
    config = configure(model, "cpu")
    with Apart(LearnerSide, config, **_RETURNING) as learner, Apart(EngineSide, config, **_RETURNING) as engine:
        connect(learner, engine)
        update(learner, engine)
        before = [[side("peak_memory") for _ in range(2)][1] for side in (learner, engine)]
        update(learner, engine)
        for name, side, held in zip(("learner", "transformers engine"), (learner, engine), before, strict=True):
            extra = (side("peak_memory") - held) / 2**20
            print(f"The {name} holds {extra:.0f} MiB more in an update: {extra / config.learner.bucket_mb:.1f} buckets")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch), "SmolLM2-135M")
        for name in ("transformers", "vllm"):
            timing(model, name)
        memory(model)


if __name__ == "__main__":
    main()
