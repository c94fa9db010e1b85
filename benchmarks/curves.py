"""Draws the held-out reward of finished runs, side by side.

python -m benchmarks.curves PICTURE RUN [RUN ...]
"""

import sys
from pathlib import Path

from benchmarks.figures import draw
from groupwise.rundir.directory import RunDirectory


def main(picture: str, *runs: str) -> None:
    panels = {}
    for run in (RunDirectory(Path(each)) for each in runs):
        held_out, training = ([(row["step"], row["reward"]) for row in rows] for rows in (run.evals(), run.metrics()))
        panels[f"step of {run.path.name}"] = {"held out": [held_out], "training": [training]}
    draw(Path(picture), "reward", panels)


if __name__ == "__main__":
    main(*sys.argv[1:])
