"""Runs that each release stored open whole and resume. `tests/fixtures/README.md` says how they were written."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from fastapi.testclient import TestClient
from safetensors.torch import load_file

import groupwise
from benchmarks.harness import audit
from groupwise import InputError
from groupwise.rundir.checksums import checkpoint_damage
from groupwise.rundir.directory import RunDirectory
from groupwise.rundir.migrations import FORMAT_VERSION
from groupwise.services.api.app import create_app
from groupwise.services.api.runs import RunsFolder
from groupwise.services.cli.export import export_checkpoint
from groupwise.services.doctor.diagnosis import diagnose
from groupwise.services.doctor.sources import read_history
from tests.support.ranks import train
from tests.support.tiny import make_config

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = {"6cdb853": 1, "fc5a168": 1, "format-2": 2}
of_each_release = pytest.mark.parametrize("release", FORMATS)


@pytest.fixture
def run(release, tmp_path, monkeypatch):
    """It finished at step 3, and has the checkpoint of step 2, which was the best."""
    shutil.copytree(FIXTURES / "format-1", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("run"))
    shutil.copytree(FIXTURES / release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return RunDirectory(tmp_path / "run")


def resume(*overrides, **options):
    return groupwise.train(groupwise.load_config("config.yaml", overrides), **options)


def test_present_format_has_a_fixture():
    assert FORMAT_VERSION in FORMATS.values()


@of_each_release
def test_service_and_doctor_read_it(run, release):
    client = TestClient(create_app(RunsFolder(run.path.parent), None), base_url="http://localhost")
    described = client.get("/v1/runs/run").json()
    assert (described["state"], described["format_version"]) == ("finished", FORMATS[release])
    assert (described["step"], described["checkpoints"]) == (3, [2, 3])
    assert described["metrics"]["reward"] == run.metrics()[-1]["reward"]
    for route in ("config", "findings", "metrics", "evals", "samples?step=2", "events"):
        assert client.get(f"/v1/runs/run/{route}").raise_for_status().json()
    findings = diagnose(read_history(run.path)).findings
    assert [finding.code for finding in findings if finding.severity != "info"] == ["mostly_truncated", "eval_falling"]


@of_each_release
def test_it_is_known_as_finished_and_goes_on_with_its_queue_and_its_best_step(run, scenario, capsys):
    rows, queued = run.metrics(), run.checkpoint(2).queued_groups()
    assert (resume().step, "This run has finished" in capsys.readouterr().out) == (3, True)
    resume("train.steps=6", from_step=2)
    audit(run, 6, max_staleness=1)
    assert (run.metrics()[:2], [row["steps_taken"] for row in run.metrics()[2:]]) == (rows[:2], [3, 4, 5, 6])
    saved = [completion.token_ids.tolist() for group in queued for completion in group.rollout.completions]
    assert sorted(row["token_ids"] for row in run.samples(3)) == sorted(saved), "they were not sampled again"
    assert "was at step 2" in scenario.messages("best_model")[-1]
    assert sorted(path.parent.name for path in run.path.glob("previous/*/*/model.safetensors")) == ["best", "model"]
    written = json.loads((run.checkpoint(6).path / "state.json").read_text())
    assert (run.status().format_version, written["format_version"]) == (2, 2)


@pytest.mark.parametrize("release", ["6cdb853"])
@pytest.mark.parametrize("adapter", ["", " with adapter 0123456789abcdef"])
def test_export_reads_the_hub_commit_that_it_began_with_though_its_config_has_a_branch(run, adapter, monkeypatch):
    settings, commit, revisions = run.settings(), "a" * 40, []
    settings["model"] |= {"name": "owner/model", "revision": "main"}
    run.config_file.write_text(yaml.safe_dump(settings))
    run.identity_file.write_text(json.dumps(run.identity() | {"model": f"owner/model@{commit}{adapter}"}))

    def export(config, _checkpoint, target, **_):
        revisions.append(config.model.revision)
        target.mkdir()
        return []

    monkeypatch.setattr("groupwise.learner.checkpoint.export.export", export)
    export_checkpoint(run.path, Path("exported"), None)
    assert revisions == [commit]


@pytest.mark.parametrize("release", ["fc5a168", "format-2"])
def test_it_resumes_from_its_remote_alone(run, scenario):
    rows = run.metrics()
    shutil.rmtree(run.path)
    resume("train.steps=6")
    audit(run, 6, max_staleness=1)
    assert run.metrics()[:3] == rows


@of_each_release
@pytest.mark.usefixtures("one_rank")
def test_learner_takes_up_the_weights_and_the_optimizer_of_its_checkpoint(run):
    folder = run.checkpoint(2).path
    config = make_config("model", objective=yaml.safe_load(Path("config.yaml").read_text())["objective"])
    loaded = train(config, [], checkpoint=folder)
    for tensors, kind in ((loaded.weights, "weights"), (loaded.gradient, "exp_avg")):
        torch.testing.assert_close(tensors, load_file(folder / f"{kind}-00000.safetensors"), atol=0, rtol=0)


@of_each_release
def test_torn_file_is_found_and_only_the_first_release_may_lack_a_manifest(run, release):
    whole, torn = (checkpoint.path for checkpoint in run.checkpoints())
    (weights := torn / "weights-00000.safetensors").write_bytes(weights.read_bytes()[:-9])
    assert (checkpoint_damage(whole), str(weights) in checkpoint_damage(torn)) == (None, True)
    (whole / "manifest.json").unlink(missing_ok=True)
    assert checkpoint_damage(whole) == (None if release == "6cdb853" else f"{whole}/manifest.json is missing or torn")


@pytest.mark.parametrize("release", ["format-2"])
def test_remote_of_a_later_format_is_refused_before_anything_is_fetched_or_moved(run):
    shutil.rmtree(run.path)
    status = Path("remote/status.json")
    status.write_text(json.dumps(json.loads(status.read_text()) | {"format_version": 3}))
    for fresh in (False, True):
        with pytest.raises(InputError, match=r"checkpoint\.remote: .* has format 3; upgrade groupwise"):
            resume(fresh=fresh)
    assert ([path.name for path in run.path.iterdir()], Path("remote/previous").exists()) == (["lease"], False)
