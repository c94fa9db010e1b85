"""Real processes and real signals."""

import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from benchmarks import chaos
from benchmarks.chaos import Fault
from benchmarks.harness import GROUPWISE, Trainer, audit, write_task
from groupwise.rundir.directory import Command, RunDirectory

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def weights(folder):
    return load_file(folder / "model.safetensors")


def untimed(rows):
    """Without what measures the machine."""
    measured = ("tokens_per_second", "memory/learner_peak_gib")
    return [{key: value for key, value in row.items() if "time" not in key and key not in measured} for row in rows]


def test_run_that_is_killed_and_resumed_ends_with_the_weights_of_an_unbroken_one(tmp_path, models):
    def task(name):
        return write_task(
            tmp_path / name,
            models(),
            train={"steps": 18, "max_staleness": 0},
            objective={"kl_coef": 0.05, "kl_target": 0.01, "dynamic_sampling": 2},
            optimizer={"schedule": "cosine", "warmup_ratio": 0.2},
            sampling={"group_size": 2, "max_new_tokens": 6},
            checkpoint={"every": 4, "keep": 9},
            eval={"every": 3, "temperature": 0.7},
        )

    with Trainer(task("unbroken")) as unbroken:
        assert unbroken.wait() == 0, unbroken.output

    config = task("broken")
    config.with_name("pace").write_text("0.3")
    with Trainer(config) as killed:
        killed.reach(6)
        killed.process.kill()
        assert killed.survivors(15) == []
    with killed.run.metrics_file.open("a") as file:
        file.write('{"step": 99, "los')
    with Trainer(config) as terminated:
        terminated.reach(10)
        terminated.signal_group(signal.SIGTERM)
        assert terminated.wait() == 0, terminated.output
        assert (terminated.run.status().state, terminated.survivors()) == ("stopped", [])
        assert terminated.run.checkpoint().step == len(terminated.run.metrics()) < 18
    assert "Resuming from step 4." in terminated.output
    config.with_name("pace").unlink()
    with Trainer(config) as resumed:
        assert resumed.wait() == 0, resumed.output

    torch.testing.assert_close(weights(resumed.run.model_dir), weights(unbroken.run.model_dir), atol=1e-6, rtol=0)
    assert untimed(resumed.run.metrics()) == untimed(unbroken.run.metrics())
    assert untimed(resumed.run.evals()) == untimed(unbroken.run.evals())
    assert sum(row["groups_filtered"] for row in resumed.run.metrics()) > 0

    subprocess.run([GROUPWISE, "export", resumed.run.path, tmp_path / "step-8", "--step", "8"], check=True)
    saved = load_file(unbroken.run.checkpoint(8).path / "weights-00000.safetensors")
    torch.testing.assert_close(weights(tmp_path / "step-8"), saved, atol=1e-6, rtol=0)


def test_short_chaos(tmp_path):
    faults = [
        Fault("rollout"),
        Fault("learner", freeze=True),
        Fault("reward"),
        Fault("rollout", freeze=True),
        Fault("learner"),
    ]
    assert chaos.run(tmp_path, "transformers", faults).keys() == set(faults)


def test_samplers_come_and_go_and_none_samples_without_the_current_weights(tmp_path, models):
    config = write_task(
        tmp_path,
        models(),
        train={"steps": 300, "max_staleness": 0},
        optimizer={"lr": 1e-3},
        objective={"entropy_coef": 0.5},
    )
    config.with_name("pace").write_text("0.3")
    with Trainer(config) as trainer:

        def events(kind):
            return [event for event in trainer.run.events() if event["kind"] == kind]

        def go_on():
            trainer.reach(len(trainer.run.metrics()) + 3)

        trainer.reach(2)
        command = trainer.run.send(Command(action="scale", rollout_workers=2))
        trainer.until(
            lambda: len(events("worker_serving")) == 2 and len(trainer.workers("rollout")) == 2, "a second sampler"
        )
        go_on()

        # Freezing a sampler as the learner steps leaves the others waiting for it in the broadcast.
        victim = psutil.Process(trainer.workers("rollout")[0]["pid"])
        for _ in range(200):
            victim.suspend()
            time.sleep(1.2)
            if (
                trainer.look()["ledger"]["in_flight"] == 0
                and time.sleep(2.2) is None
                and trainer.look()["ledger"]["in_flight"] == 0
            ):
                break
            victim.resume()
            time.sleep(0.23)
        victim.kill()
        trainer.until(lambda: events("broadcast_failed") and events("worker_lost"), "the broadcast to fail")
        lost_at = len(trainer.run.metrics())
        trainer.until(lambda: len(events("worker_serving")) == 4, "the replacement")
        assert len(trainer.run.metrics()) > lost_at + 1, "training went on meanwhile"
        go_on()

        resampled = trainer.look()["ledger"]["resampled"]
        trainer.run.send(Command(action="scale", rollout_workers=1))
        trainer.until(lambda: events("worker_removed"), "a sampler to leave")
        go_on()
        trainer.run.send(Command(action="stop"))
        assert trainer.wait() == 0, trainer.output
    assert (events("command")[0]["id"], events("command")[0]["accepted"]) == (command, True)
    assert trainer.run.status().ledger["resampled"] == resampled, "the sampler drained first"
    assert max(row["sampling/sampling_logp_difference/max"] for row in trainer.run.metrics()) < 1e-4


def test_run_directory_of_format_1_opens_and_resumes_on_two_ranks(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run = RunDirectory(Path("run"))
    assert (run.status().format_version, run.status().state, run.checkpoint().step) == (
        1,
        "stopped",
        len(run.metrics()),
    )
    before, queued = (
        run.metrics(),
        [json.loads(line) for line in (run.checkpoint().path / "queue.jsonl").read_text().splitlines()],
    )
    assert queued

    with Trainer(tmp_path / "config.yaml", "learner.workers=2", "learner.zero_stage=2") as trainer:
        assert trainer.wait() == 0, trainer.output
    assert "learner.workers: 1 -> 2" in trainer.output
    assert run.metrics()[: len(before)] == before
    audit(run, 12, max_staleness=1)
    trained = [
        row["token_ids"]
        for step in range(len(before) + 1, 13)
        for row in run.samples(step)
        if row["group_id"] == queued[0]["group_id"]
    ]
    assert trained == [each["token_ids"] for each in queued[0]["completions"]], (
        "the saved queue was trained, not sampled again"
    )


def test_lora_run_on_one_device_is_stopped_resumed_and_exported_as_an_adapter(tmp_path, models):
    sections = {"lora": {"rank": 4}, "rollout": {"colocate": True}, "objective": {"kl_coef": 0.01}}
    config = write_task(tmp_path, models(), **sections)
    config.with_name("pace").write_text("0.3")
    with Trainer(config) as stopped:
        stopped.reach(3)
        stopped.signal_group(signal.SIGTERM)
        assert stopped.wait() == 0, stopped.output
    config.with_name("pace").unlink()
    with Trainer(config, "--allow-changes", "lora.rank=8") as refused:
        assert (refused.wait(), "rank=4" in refused.output) == (2, True)
    with Trainer(config) as resumed:
        assert (resumed.wait(), "Resuming from step" in resumed.output) == (0, True), resumed.output
    run = resumed.run
    audit(run, 12, max_staleness=0)
    assert all(row["sampling/sampling_logp_difference/max"] < 1e-4 for row in run.metrics())
    assert (run.metrics()[0]["kl"], run.metrics()[-1]["kl"] > 0.05) == (0, True)

    subprocess.run([GROUPWISE, "export", run.path, tmp_path / "adapter", "--adapter"], check=True)
    adapter, name = load_file(tmp_path / "adapter" / "adapter_model.safetensors"), "model.layers.1.mlp.up_proj"
    change = adapter[f"base_model.model.{name}.lora_B.weight"] @ adapter[f"base_model.model.{name}.lora_A.weight"]
    merged, base = (weights(Path(each))[f"{name}.weight"] for each in (run.model_dir, models()))
    torch.testing.assert_close(merged, base + 32 / 4 * change)
