"""No healthy work is thrown away: outages, lost groups, damaged files and a mirror. With doubles for the model."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.harness import audit
from groupwise import Config, InputError, RunError
from groupwise.rundir.checksums import checkpoint_damage
from groupwise.rundir.directory import RunDirectory
from groupwise.rundir.remote import RemoteRun, StorageError
from groupwise.services.cluster.shared_paths import with_absolute_paths
from tests.support.nodes import until


def halve(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_grader_that_stays_away_fails_the_run_after_a_checkpoint_and_costs_no_prompt(scenario):
    class Grader(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(429 if server.is_down and len(scenario.run.metrics()) >= 3 else 200)
            self.end_headers()
            self.wfile.write(b'{"rewards": [0, 1, 0, 1]}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server:
        server.is_down = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        grader = {"name": "http", "args": {"url": f"http://127.0.0.1:{server.server_port}"}}
        sections = {"rewards": [grader], "recovery": {"outage_minutes": 0.03}, "timeouts": {"rollout": 1}}
        with pytest.raises(RunError, match=r"answered 429.*recovery\.outage_minutes"):
            scenario.train(**sections)
        assert (scenario.kept(), scenario.run.status().state) == ([len(scenario.run.metrics())], "failed")
        assert "Waiting for the grader at 127.0.0.1" in scenario.messages("outage")[0]
        server.is_down = False
        scenario.train(**sections)
        server.shutdown()
    audit(scenario.run, 12, max_staleness=1)
    assert not any(row["completions/frac_unusable"] for row in scenario.run.metrics())


def test_error_between_steps_saves_first(scenario):
    class Failing:
        def on_step(self, metrics):
            assert metrics["step"] < 5

    with pytest.raises(RunError):
        scenario.train(options={"callbacks": [Failing]})
    assert scenario.kept() == [5]


def test_replacement_waits_for_the_hub_and_lost_groups_are_sampled_again_without_a_restart(scenario):
    faults = {"crash-9": 1, "hub": 2, "vanish-7": 1}
    scenario.train(faults, recovery={"max_restarts": 1}, train={"max_staleness": 0})
    audit(scenario.run, 12, max_staleness=0)
    assert [len(scenario.messages(kind)) for kind in ("outage", "worker_lost", "groups_lost")] == [1, 1, 1]
    assert [row["steps_taken"] for row in scenario.run.metrics()] == list(range(1, 13))


def test_half_a_surrogate_pair_and_a_folder_among_the_commands_stop_nothing(scenario):
    def meddle():
        until(scenario.run.metrics, "a step")
        (scenario.run.control_dir / "folder.json").mkdir()
        os.mkfifo(scenario.run.control_dir / "pipe.json")
        until(lambda: len(scenario.messages("command")) == 2, "both to be refused")
        (scenario.folder / "faults" / "hold-20").unlink()

    threading.Thread(target=meddle).start()
    scenario.train({"hold-20": 1}, reward="half_a_pair", logging={"tensorboard": True})
    assert "ValueError: \\ud83d" in scenario.messages("reward_error")[0]
    assert len(list(scenario.run.control_dir.glob("*.refused"))) == 2


def test_schedule_ends_with_the_data_when_dynamic_sampling_shortens_the_run(scenario):
    result = scenario.train(reward="odd_rows", objective={"dynamic_sampling": 50}, train={"steps": None, "epochs": 2})
    assert result.step == scenario.run.status().steps == 6
    assert 10.5 <= scenario.run.metrics()[-1]["schedule_position"] <= 11, "of 12 steps, counted from 0"


def test_training_goes_on_while_a_checkpoint_is_written(scenario):
    def release():
        until(lambda: len(scenario.run.metrics()) == 8, "the next checkpoint to be due")
        while_writing.extend([scenario.kept()])
        (scenario.folder / "faults" / "slow-disk").unlink()

    while_writing = []
    threading.Thread(target=release).start()
    scenario.train({"slow-disk": 1}, checkpoint={"every": 4, "keep": 9})
    assert (while_writing, scenario.kept()) == ([[]], [4, 8, 12])
    assert scenario.run.checkpoint(4).state()["queue"]["step"] == 4


def test_damaged_checkpoint_is_never_resumed_and_torn_files_name_a_way_out(scenario):
    sections = {"checkpoint": {"every": 2, "keep": 3}}
    scenario.train(train={"steps": 6}, **sections)
    run = scenario.run
    whole = shutil.copytree(run.checkpoint(6).path, scenario.folder / "whole")
    for name in ("steps", "state.json", "manifest.json"):
        for damage in (halve, lambda path: path.write_bytes(b""), lambda path: path.unlink()):
            damage(whole / name)
            assert name in checkpoint_damage(whole)
            shutil.copy(run.checkpoint(6).path / name, whole)
    assert checkpoint_damage(whole) is None

    halve(run.checkpoint(6).path / "steps")
    run.status_file.write_bytes(b"")
    with pytest.raises(InputError, match="choose another with --from-step"):
        scenario.train(options={"from_step": 6}, **sections)
    for record in (run.identity_file, run.config_file):
        content = record.read_bytes()
        record.write_bytes(b"")
        with pytest.raises(InputError, match=rf"{record.name} is missing or damaged.*--allow-changes"):
            scenario.train(**sections)
        record.write_bytes(content)
    [kept] = run.path.glob("previous/*/checkpoints/step-000006")
    kept.rename(run.checkpoint_dir(6))
    scenario.train(**sections)
    audit(run, 12, max_staleness=1)
    assert any("last whole checkpoint, of step 4" in each and "6/steps" in each for each in scenario.messages("notice"))

    for checkpoint in run.checkpoints():
        halve(checkpoint.path / "steps")
    with pytest.raises(InputError, match=r"no whole checkpoint is left.*--fresh"):
        scenario.train(train={"steps": 18}, **sections)
    assert scenario.kept() == [8, 10, 12]


def test_mirror_brings_a_run_back_to_an_empty_disk_and_forgets_an_abandoned_history(scenario, monkeypatch, capsys):
    remote, upload, failures = scenario.folder / "remote", RemoteRun.upload, iter([True])

    def flaky(self, *args):
        if next(failures, False):
            raise StorageError("down")
        upload(self, *args)

    def train(steps, **options):
        return scenario.train(train={"steps": steps}, checkpoint={"every": 2, "remote": str(remote)}, options=options)

    monkeypatch.setattr(RemoteRun, "upload", flaky)
    train(6)
    assert (RemoteRun(str(remote)).steps(), RunDirectory(remote).status().state) == (scenario.kept(), "finished")
    shutil.rmtree(scenario.run.path)
    assert (train(6).model_dir / "steps").read_text() == "6"
    assert "This run has finished" in capsys.readouterr().out

    shutil.rmtree(scenario.run.path)
    halve(remote / "checkpoints" / "step-000006" / "steps")
    train(12)
    audit(scenario.run, 12, max_staleness=1)
    assert "Resuming from step 4" in capsys.readouterr().out

    first = json.loads((remote / "identity.json").read_text())
    train(2, fresh=True)
    assert RemoteRun(str(remote)).steps() == [2]
    [earlier] = remote.glob("previous/*/identity.json")
    assert json.loads(earlier.read_text()) == first
    shutil.copy(earlier, remote)
    with pytest.raises(InputError, match="holds another run"):
        train(4)


def mirrored(scenario, steps, *, remote="remote", options=None, **sections):
    checkpoint = {"every": 2, "remote": remote and str(scenario.folder / remote)}
    return scenario.train(train={"steps": steps}, checkpoint=checkpoint, options=options, **sections)


def test_empty_disk_costs_neither_the_best_checkpoint_nor_the_final_model(scenario, capsys):
    class Crash:
        def on_step(self, metrics):
            assert metrics["step"] < 9

    remote = RemoteRun(str(scenario.folder / "remote"))
    sections = {"reward": "peaks_at_4", "eval": {"every": 2, "best_metric": "reward"}}
    with pytest.raises(RunError):
        mirrored(scenario, 14, options={"callbacks": [Crash]}, **sections)
    for _ in ("to the end", "once it has finished"):
        shutil.rmtree(scenario.run.path)
        mirrored(scenario, 14, **sections)
        assert ((scenario.run.best_dir / "steps").read_text(), remote.steps()) == ("4", [4, 12, 14])

    halve(scenario.run.model_dir / "steps")
    halve(scenario.run.checkpoint(14).path / "steps")
    capsys.readouterr()
    assert (mirrored(scenario, 14, **sections).model_dir / "steps").read_bytes() == remote.read("model/steps") == b"14"
    said = capsys.readouterr().out
    assert ("model/steps is not as it was" in said, "14/steps is not as it was" in said) == (True, True)


def test_remote_that_is_not_this_historys_copy_replaces_nothing(scenario):
    mirrored(scenario, 10, eval={"every": 2, "best_metric": "reward"}, reward="peaks_at_4")
    changed = {"optimizer": {"lr": 1e-4}}
    mirrored(scenario, 8, remote=None, options={"from_step": 4, "allow_changes": True}, **changed)
    rows, identity = scenario.run.metrics(), scenario.run.identity_file.read_bytes()
    with pytest.raises(InputError, match="add --from-step 8"):
        mirrored(scenario, 12, **changed)
    scenario.run.identity_file.write_bytes(b"")
    with pytest.raises(InputError, match=r"identity\.json is missing or damaged"):
        mirrored(scenario, 12, **changed)
    scenario.run.identity_file.write_bytes(identity)
    mirrored(scenario, 12, options={"from_step": 8}, **changed)
    assert scenario.run.metrics()[:8] == rows
    assert len(list(scenario.folder.glob("remote/previous/*/checkpoints/step-000010"))) == 1


def test_copy_that_is_taken_over_or_stays_down_fails_the_run_and_changes_nothing_there(scenario, monkeypatch):
    successor, upload = RemoteRun(str(scenario.folder / "remote")), RemoteRun.upload

    def displaced(self, *args):
        successor.claim()
        upload(self, *args)

    def down(*_):
        raise StorageError("down")

    for fault, message in ((displaced, "has taken over"), (down, "copies it again")):
        monkeypatch.setattr(RemoteRun, "upload", fault)
        with pytest.raises(RunError, match=message):
            mirrored(scenario, 4, recovery={"outage_minutes": 0.001})
        status = scenario.run.status()
        assert (status.state, message in status.error, successor.steps()) == ("failed", True, [])


def test_runs_with_one_folder_name_get_remotes_of_their_own(monkeypatch):
    monkeypatch.setenv("GROUPWISE_RUNS_DIR", "/runs")
    monkeypatch.setenv("GROUPWISE_REMOTE_DIR", "memory://all/")
    configs = [Config(output_dir=each, model={"name": "m"}, data={}, rewards=["accuracy"]) for each in ("a/x", "/b/x")]
    assert [with_absolute_paths(each).checkpoint.remote for each in configs] == ["memory://all/a/x", "memory://all/b/x"]


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket"])
def test_url_is_no_output_dir(url):
    with pytest.raises(ValueError, match=r"set checkpoint\.remote"):
        Config(output_dir=url, model={"name": "m"}, data={}, rewards=["accuracy"])
