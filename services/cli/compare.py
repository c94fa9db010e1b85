"""`groupwise compare`: runs' latest scores and differing settings, side by side."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from groupwise.errors import InputError
from groupwise.rundir.directory import RunDirectory
from groupwise.rundir.series import Series
from groupwise.services.doctor.diagnosis import diagnose
from groupwise.services.doctor.sources import read_run
from groupwise.services.reporting.comparison import differences

_SCORE = re.compile(r"(greedy/)?(sources/.+/)?(reward|rewards/.+/mean)")
_WIDEST = 48  # characters of a value


def _latest(series: Series, name: str) -> str:
    rows = np.flatnonzero(~np.isnan(series[name]))
    return f"{series[name][rows[-1]]:.4g} at step {series.step(int(rows[-1]))}" if len(rows) else "-"


def _scores(title: str, runs: Sequence[Series]) -> list[list[str]]:
    names = dict.fromkeys(name for series in runs for name in series.columns if _SCORE.fullmatch(name))
    return [[f"{title} {name}", *(_latest(series, name) for series in runs)] for name in names]


def _cut(values: Sequence[str | None]) -> list[str]:
    """Shortens long values to the part where they begin to differ."""
    texts = ["-" if value is None else value.replace("\n", "\\n") for value in values]
    if max(map(len, texts)) <= _WIDEST:
        return texts
    alike = next(
        (at for at, column in enumerate(zip(*texts, strict=False)) if len(set(column)) > 1), min(map(len, texts))
    )
    start = max(alike - 12, 0)
    return ["…" * (start > 0) + text[start : start + _WIDEST] + "…" * (len(text) > start + _WIDEST) for text in texts]


def compare(paths: Sequence[Path]) -> str:
    if len(paths) < 2:
        raise InputError("give at least two run directories to compare")
    runs = [RunDirectory(path) for path in paths]
    statuses = [run.status() for run in runs]
    try:
        histories, configs = zip(*map(read_run, runs), strict=True)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    verdicts = (
        "error" if status.state == "failed" else diagnose(history).verdict.health
        for status, history in zip(statuses, histories, strict=True)
    )
    scores = [
        ["", *map(str, paths)],
        ["state", *(f"{status.state}, step {status.step}/{status.steps or '?'}" for status in statuses)],
        ["health", *verdicts],
        *_scores("train", [history.metrics for history in histories]),
        *_scores("eval", [history.evals for history in histories]),
    ]
    settings = [[setting.key, *_cut(setting.values)] for setting in differences(configs)]
    widths = [max(map(len, column)) for column in zip(*scores, *settings, strict=True)]

    def table(rows: list[list[str]]) -> str:
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    return f"{table(scores)}\n\n{table(settings) or 'The configs are the same.'}"
