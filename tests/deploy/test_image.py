"""Steps of the Dockerfile that can be run without building it."""

import re
import stat
import subprocess

from tests.support.chart import ROOT


def test_any_user_can_write_home_and_read_rays_file_in_it(tmp_path):
    """Root without capabilities, like any id but the owner's, is held to the permissions of others."""
    _, _, steps = (ROOT / "deploy" / "Dockerfile").read_text().partition("WORKDIR $HOME\n")
    home = tmp_path / "ubuntu"
    home.mkdir(mode=0o750)  # as the base image has it
    for command in re.findall(r"^RUN (.*)", steps, re.MULTILINE):
        subprocess.run(["/bin/sh", "-c", command], cwd=home, env={"HOME": str(home)}, umask=0o077, check=True)
    bootstrap = home / "ray_bootstrap_config.yaml"
    assert home.stat().st_mode & 0o777 == 0o777
    assert (bootstrap.read_text().strip(), bootstrap.stat().st_mode & stat.S_IROTH) == ("{}", stat.S_IROTH)
