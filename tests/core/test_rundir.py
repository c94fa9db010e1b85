import json
import shutil
import subprocess
import sys
import threading
import time

import pytest

from groupwise import InputError, RunError
from groupwise.rundir import liveness
from groupwise.rundir.directory import Checkpoint, RunDirectory, Status
from groupwise.rundir.files import encode, write_whole
from groupwise.rundir.groups import group_from_json, group_to_json, sample_rows
from groupwise.rundir.writer import RunWriter
from tests.support.nodes import until
from tests.support.tiny import make_batch, make_config


@pytest.fixture
def writer(tmp_path):
    run = RunWriter(tmp_path / "run")
    run.begin(make_config(), {})
    yield run
    run.close()


def test_second_trainer_is_refused_until_the_first_is_done(writer):
    with pytest.raises(InputError, match="in use by a running trainer"):
        RunWriter(writer.path)
    writer.close()
    RunWriter(writer.path).close()


def foreign_lease(path, heartbeat):
    (path / "lease").mkdir(parents=True, exist_ok=True)
    (path / "lease/7").write_text(
        json.dumps({"machine": "other-pod 1 2", "pid": 1, "started": 0, "heartbeat": heartbeat})
    )


def test_trainer_that_lost_its_lease_commits_nothing(writer):
    foreign_lease(writer.path, time.time())
    with pytest.raises(RunError, match="taken over"):
        writer.append(writer.metrics_file, {"step": 1})
    with pytest.raises(RunError, match="taken over"):
        writer.commit_checkpoint(writer.new_draft(writer.checkpoint_dir(1)), 1, {}, [], {})
    assert (writer.metrics(), writer.checkpoints()) == ([], [])


KILLED_WHILE_SAVING = """
import os, signal, sys
from pathlib import Path
from groupwise.rundir import files
from groupwise.rundir.writer import RunWriter

left = int(sys.argv[2])
def die_in_turn(event, args):
    global left
    if event in ("open", "os.rename") and ".draft" in str(args[0]) and (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

run = RunWriter(Path(sys.argv[1]))
sys.addaudithook(die_in_turn)
draft = run.new_draft(run.checkpoint_dir(4))
(draft / "weights").write_text("new")
run.commit_checkpoint(draft, 4, {}, [{}], {})
os._exit(0)
"""


@pytest.mark.slow
def test_kill_at_any_point_of_a_save_leaves_the_last_checkpoint_and_no_lock(writer):
    writer.commit_checkpoint(writer.new_draft(writer.checkpoint_dir(2)), 2, {"step": 2}, [], {})
    writer.close()
    for moment in range(1, 30):
        if (
            subprocess.run(
                [sys.executable, "-c", KILLED_WHILE_SAVING, writer.path, str(moment)], capture_output=True
            ).returncode
            == 0
        ):
            break
        assert writer.checkpoint().state()["step"] == 2
    assert moment > 6
    after = RunWriter(writer.path)
    after.begin(make_config(), {})
    assert sorted(path.name for path in after.checkpoints_dir.iterdir()) == ["step-000002", "step-000004"]
    after.close()


def test_rewind_drops_later_rows_and_a_torn_line(writer):
    for step in (1, 2, 3):
        writer.append(writer.metrics_file, {"step": step, "loss": float("inf")})
        writer.write_samples(writer.samples_file(step), [{"step": step}])
    writer.metrics_file.write_bytes(writer.metrics_file.read_bytes() + b'{"step": 4, "lo')
    writer.rewind(2)
    writer.append(writer.metrics_file, {"step": 3})
    assert writer.metrics() == [{"step": 1, "loss": None}, {"step": 2, "loss": None}, {"step": 3}]
    assert [bool(writer.samples(step)) for step in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize("offset", [-35, -7200, 7200])
def test_clock_that_is_off_neither_frees_a_live_run_nor_keeps_a_dead_one(tmp_path, monkeypatch, offset):
    def beat():
        while not dead.wait(0.05):
            foreign_lease(tmp_path, now := time.time() + offset)
            write_whole(tmp_path / "status.json", encode(Status(state="running", heartbeat=now)))

    monkeypatch.setattr(liveness, "EXPIRES_AFTER", 0.6)
    monkeypatch.setattr(liveness, "RENEW_EVERY", 0.25)
    dead, run = threading.Event(), RunDirectory(tmp_path)
    threading.Thread(target=beat).start()
    until(run.status_file.exists, "a heartbeat")
    assert run.status().state == "running"
    with pytest.raises(InputError, match="on other-pod"):
        RunWriter(tmp_path)
    dead.set()
    until(lambda: run.status().state == "failed", "the silence to show", 5)
    RunWriter(tmp_path).close()


def test_copy_of_a_live_run_is_free(writer, tmp_path):
    RunWriter(shutil.copytree(writer.path, tmp_path / "copy")).close()
    writer.append(writer.metrics_file, {"step": 1})


def test_log_keeps_its_start_and_its_end_under_a_limit_while_it_is_written(tmp_path):
    code = "import sys, time, pathlib, groupwise.runtime.actor as a; a.send_output_to(pathlib.Path(sys.argv[1]))"
    code += "; print('first')"
    code += "; [print('x' * 10**5) for _ in range(600)]; time.sleep(0.6); print('last')"
    subprocess.run([sys.executable, "-u", "-c", code, tmp_path / "log"], check=True)
    log = (tmp_path / "log").read_text()
    assert (log[:5], log[-5:], "were dropped" in log, len(log) <= 2**23 + 5) == ("first", "last\n", True, True)


def test_later_format_and_a_folder_of_other_files_are_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="holds files that a run would overwrite"):
        RunWriter(tmp_path)
    (tmp_path / "status.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="upgrade groupwise"):
        RunWriter(tmp_path)


def test_checkpoint_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "state.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="has format 3; upgrade groupwise"):
        Checkpoint(tmp_path, 1).state()


def test_saved_group_comes_back_exactly():
    for group in make_batch(make_config()):
        restored = group_from_json(json.loads(encode(group_to_json(group))))
        assert restored.scores == group.scores
        assert list(map(encode, sample_rows(restored, 1, 1))) == list(map(encode, sample_rows(group, 1, 1)))
        assert [each.loss_mask.tolist() for each in restored.rollout.completions] == [
            each.loss_mask.tolist() for each in group.rollout.completions
        ]
