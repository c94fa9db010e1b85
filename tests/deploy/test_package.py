import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.chart import ROOT

pytestmark = pytest.mark.slow


def test_wheel_has_every_source_file_under_one_name_and_runs_outside_the_checkout(tmp_path):
    folders = {"core": "groupwise"} | {
        name: f"groupwise/{name}" for name in ("learner", "rewards", "rollout", "services")
    }
    source, expected = tmp_path / "source", set()
    for folder, package in folders.items():
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        expected |= {f"{package}/{each.relative_to(source / folder)}" for each in (source / folder).rglob("*.*")}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [ROOT / ".tools/bin/uv", "build", "--quiet", "--wheel", "--python", sys.executable], cwd=source, check=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")

    code = "from groupwise.services.cli import app; print(app.__file__); app.app(['init', 'task'])"
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True).startswith(
        env["PYTHONPATH"]
    )
    assert (tmp_path / "task" / "rewards.py").exists()
