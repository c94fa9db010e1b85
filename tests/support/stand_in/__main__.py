"""Runs a command on stand-in cards: `python -m tests.support.stand_in [--cards N] COMMAND...`."""

import argparse
import os
import subprocess
import sys
import tempfile

from tests.support.stand_in import environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cards", type=int, choices=range(1, 9), default=1)
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(arguments.command, env=os.environ | environment(folder, arguments.cards)).returncode)
