"""A stored run of 24 updates. A change that moves it changes what every user's run learns.

If that is meant, `python -m tests.learner.test_loss_curve` stores the new curve.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.support.ranks import join_group, train
from tests.support.tiny import make_batch, make_config, make_model

STORED = Path(__file__).parents[1] / "fixtures" / "loss-curve.json"
COLUMNS = ("loss", "kl", "entropy", "grad_norm", "learning_rate", "clip_ratio/region_mean")


def curve(model):
    """Three batches, four times over, so that the model has time to learn them."""
    config = make_config(
        model,
        objective={"kl_coef": 0.05, "updates_per_batch": 2},
        optimizer={"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1, "schedule": "cosine", "warmup_updates": 3},
    )
    rows = train(config, [make_batch(config, seed=step % 3) for step in range(12)]).metrics
    return {name: [float(f"{row[name]:.6g}") for row in rows] for name in COLUMNS}


def test_curve_is_the_stored_one(models, one_rank):
    stored, now = json.loads(STORED.read_text()), curve(models())
    for name in COLUMNS:
        assert now[name] == pytest.approx(stored[name], rel=1e-3, abs=1e-7), name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        join_group(Path(folder, "store"), 0, 1)
        lines = (f'  "{name}": {values}' for name, values in curve(make_model(Path(folder, "model"))).items())
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
