"""Steps of the Dockerfile that can be run without building it."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

from tests.support.chart import ROOT

DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


def test_any_user_can_write_home_and_read_rays_file_in_it(tmp_path):
    """Root without capabilities, like any id but the owner's, is held to the permissions of others."""
    _, _, steps = DOCKERFILE.partition("WORKDIR $HOME\n")
    home = tmp_path / "ubuntu"
    home.mkdir(mode=0o750)  # as the base image has it
    for command in re.findall(r"^RUN (.*)", steps, re.MULTILINE):
        subprocess.run(["/bin/sh", "-c", command], cwd=home, env={"HOME": str(home)}, umask=0o077, check=True)
    bootstrap = home / "ray_bootstrap_config.yaml"
    assert home.stat().st_mode & 0o777 == 0o777
    assert (bootstrap.read_text().strip(), bootstrap.stat().st_mode & stat.S_IROTH) == ("{}", stat.S_IROTH)


def test_image_installs_what_triton_needs_and_its_build_fails_without_a_compiler():
    [packages] = re.findall(r"apt-get install ([^&]*)", DOCKERFILE)
    assert {"gcc", "libc6-dev", "python3-dev"} <= {*packages.split()}
    [step] = re.findall(r"^RUN (.*compiler_problem.*)", DOCKERFILE, re.MULTILINE)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.run(["/bin/sh", "-c", step], env=env).returncode == 0
    failed = subprocess.run(["/bin/sh", "-c", step], env=env | {"CC": "no-such-cc"}, capture_output=True, text=True)
    assert (failed.returncode, "has no C compiler" in failed.stderr) == (1, True)
