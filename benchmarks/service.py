"""Times `groupwise serve` over HTTP on 200 made-up runs, one of which has 100,000 steps and is still growing.

python -m benchmarks.service
"""

import itertools
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from benchmarks.harness import GROUPWISE, serving
from groupwise.rundir import files
from tests.support.histories import healthy_rows, write_run

STEPS = 100_000
REQUESTS = 200


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root, generator = Path(scratch), random.Random(0)
        for index in range(199):
            write_run(root / f"run-{index}", healthy_rows(500, seed=index))
        rows = healthy_rows(STEPS + REQUESTS)
        long = write_run(root / "long", rows[:STEPS], steps=2 * STEPS)
        later = iter(rows[STEPS:])
        print(f"The long run's metrics are {long.metrics_file.stat().st_size / 1e6:.0f} MB.")

        started = time.perf_counter()
        subprocess.run([GROUPWISE, "doctor", long.path], check=True, capture_output=True)
        print(f"groupwise doctor on it: {time.perf_counter() - started:.2f} s")

        def after_a_step() -> str:
            files.append_row(long.metrics_file, next(later))
            return "/v1/runs/long"

        short = itertools.cycle(range(199))
        measures: dict[str, Callable[[], str]] = {
            "status, long run": lambda: "/v1/runs/long",
            "the same, a new step before each": after_a_step,
            "status, another run each time": lambda: f"/v1/runs/run-{next(short)}",
            "100 steps of metrics, anywhere": lambda: f"/v1/runs/long/metrics?after={generator.randrange(STEPS)}",
            "the page's curves, long run": lambda: "/v1/runs/long/curves",
            "the list of 200 runs": lambda: "/v1/runs",
        }
        with serving(root) as url, httpx.Client(base_url=url, timeout=60) as client:
            print(f"{'milliseconds':34} {'first':>7} {'median':>7} {'95%':>7}")
            for name, path in measures.items():
                times = []
                for each in (path() for _ in range(REQUESTS)):
                    started = time.perf_counter()
                    client.get(each).raise_for_status()
                    times.append(1000 * (time.perf_counter() - started))
                print(f"{name:34} {times[0]:7.1f} {statistics.median(times):7.1f} {sorted(times)[189]:7.1f}")


if __name__ == "__main__":
    main()
