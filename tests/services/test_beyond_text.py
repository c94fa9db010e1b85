"""Pictures and a critic through the real actors, in one run."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image

from benchmarks.harness import Trainer, write_task
from tests.support.vision import make_vision_task

pytestmark = pytest.mark.slow


def test_ppo_trains_on_pictures_one_completion_at_a_time_and_sets_a_damaged_one_aside(tmp_path):
    make_vision_task(tmp_path)
    (tmp_path / "torn.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    shutil.copy(tmp_path / "data.jsonl", tmp_path / "eval.jsonl")
    with (tmp_path / "data.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "What?", "image": "torn.png"}))
    config = write_task(
        tmp_path,
        str(tmp_path),
        data={"train": "data.jsonl", "eval": "eval.jsonl", "image_column": "image"},
        objective={"type": "ppo"},
        sampling={"group_size": 1},
        train={"steps": 6},
        checkpoint={"every": 2},
        output_dir=str(tmp_path.with_name(f"{tmp_path.name}-run")),
    )
    with Trainer(config) as trainer:
        assert trainer.wait() == 0, trainer.output
    assert "data.jsonl line 5: an image is damaged" in trainer.output
    first, *_, last = trainer.run.metrics()
    assert first["sampling/sampling_logp_difference/max"] < 1e-4
    assert first["value/mean"] == 0 != last["value/mean"]
    assert last["loss"] == pytest.approx(last["policy_loss"] + last["value_loss"])
    assert "identical_completions" not in trainer.output
    row = next(row for step in (1, 2) for row in trainer.run.samples(step) if row["prompt_id"] == 1)
    assert [Image.open(io.BytesIO(base64.b64decode(each))).size for each in row["images"]] == [(56, 112), (60, 60)]
