"""Reads the console log or the `trainer_state.json` of a TRL or open-r1 run as a history."""

import itertools
import math
import re
from typing import BinaryIO

from groupwise.errors import InputError
from groupwise.rundir.series import Series
from groupwise.services.doctor.history import History

MAX_LOG_BYTES = 32 * 2**20

# Both kinds of file hold flat dictionaries among other text. Consoles put a progress bar before each.
_ROW = re.compile(r"\{([^{}]*)\}")
_BAR = re.compile(r"\| *(\d+)/\d+ \[")
_ENTRY = re.compile(
    r"""'([\w/@. -]+)' ?:\s*(?:[\w.]+\(\[?)?'?(-?\d+\.?\d*(?:[eE][-+]?\d+)?|-?(?i:nan|inf(?:inity)?))(?![\w.])"""
)
_QUOTES = str.maketrans(dict.fromkeys('"\u2018\u2019\u201c\u201d', "'"))
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# Where a log has two names for one of ours, the first wins.
_NAMES = {
    "reward": ("objective/scores", "env/reward_mean", "ppo/mean_scores"),
    "reward_std": ("env/reward_std", "ppo/std_scores"),
    "kl": ("objective/kl",),
    "entropy": ("policy/entropy_avg", "ppo/policy/entropy", "objective/entropy"),
    "loss": ("loss/policy_avg", "ppo/loss/policy"),
    "learning_rate": ("lr", "ppo/learning_rate"),
    "policy/approxkl_avg": ("ppo/policy/approxkl",),
    "completions/mean_length": ("completion_length", "tokens/responses_len_mean"),
}
_OLD_REWARD = re.compile(r"rewards/[^/]+")


def read_log(file: BinaryIO, origin: str) -> History:
    content = file.read(MAX_LOG_BYTES + 1)
    if len(content) > MAX_LOG_BYTES:
        raise InputError(f"{origin} is over the limit of 32 MiB for a log; keep its metric lines, as with grep reward")
    rows = _rows(_COLOURS.sub("", content.decode(errors="replace")).translate(_QUOTES))
    training = [
        row
        for row in rows
        if len(row) > 1 and any(name in row for name in ("reward", *_NAMES["reward"], *_NAMES["kl"]))
    ]
    if not training:
        raise InputError(
            f"{origin} has no training metrics; expected a run directory, a trainer_state.json, or a log in UTF-8 "
            "with lines such as {'loss': 0.0, 'reward': 0.5, ...}"
        )
    _number_steps(training)
    evals, step = [], 0.0
    for row in rows:
        if "eval_reward" in row:
            evals.append({"step": row.get("step", step), "reward": row["eval_reward"]})
        elif "step" in row:
            step = row["step"]
    broken = itertools.accumulate(
        not all(math.isfinite(row.get(name, 0)) for name in ("loss", "grad_norm", *_NAMES["loss"])) for row in training
    )
    metrics = Series.of(row | {"updates_skipped": count} for row, count in zip(training, broken, strict=True))
    columns = {f"{name}/mean" if _OLD_REWARD.fullmatch(name) else name: each for name, each in metrics.columns.items()}
    for ours, theirs in _NAMES.items():
        if found := next((name for name in (ours, *theirs) if name in columns), None):
            columns[ours] = columns[found]
    return History(Series(columns), Series.of(evals), "trl_ppo" if "objective/kl" in columns else "trl_grpo")


def _rows(text: str) -> list[dict[str, float]]:
    rows: list[dict[str, float]] = []
    previous, position = "", 0
    for match in _ROW.finditer(text):
        if match[1] != previous or "epoch" not in previous:  # several ranks may print the same row
            row = {name.removeprefix("train/"): float(value) for name, value in _ENTRY.findall(match[1])}
            if bars := _BAR.findall(text, max(position, match.start() - 400), match.start()):
                row["bar"] = float(bars[-1])
            rows.append(row)
        previous, position = match[1], match.end()
    return rows


def _number_steps(rows: list[dict[str, float]]) -> None:
    """By the log's own steps, else by its progress bar, else by counting."""
    for name in ("step", "global_step", "bar"):
        steps = [row.get(name, math.nan) for row in rows]
        if all(map(math.isfinite, steps)) and all(a < b for a, b in itertools.pairwise(steps)):
            break
    else:
        steps = list(range(1, len(rows) + 1))
    for row, step in zip(rows, steps, strict=True):
        row["step"] = step
