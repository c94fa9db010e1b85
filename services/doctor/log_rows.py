"""Finds rows of numbers in a log's text: dictionaries, verl's lines, and a notebook's table."""

import re

Row = dict[str, float]

_NUMBER = r"-?\d+\.?\d*(?:[eE][-+]?\d+)?|-?(?i:nan|inf(?:inity)?)"
_VALUE = rf"(?:[\w.]+\(\[?)?'?({_NUMBER})(?![\w.])"  # perhaps in quotes, or in `np.float64(`

# Flat dictionaries among other text. Before each, a console may have a progress bar, or OpenRLHF its step.
_DICTIONARY = re.compile(r"\{([^{}]*)\}")
_BAR = re.compile(r"\| *(\d+)/\d+ \[")
_GLOBAL_STEP = re.compile(r"Global step (\d+): *$")
_ENTRY = re.compile(rf"'([\w/@. -]+)' ?:\s*{_VALUE}")

_VERL_STEP = re.compile(r"(?<![\w/])step:(\d+)(?=\s+- )")
_VERL_ENTRY = re.compile(rf"\s- ([\w/@.-]+):{_VALUE}")

_TITLES = {"Training Loss": "loss", "Validation Loss": "eval_loss", "Step": "step", "Epoch": "epoch", " / ": "/"}


def find_rows(text: str) -> list[Row]:
    """The rows of whichever format has rewards. verl prints its config as dictionaries, so its lines come first."""
    return _verl_lines(text) or _table(text) or _dictionaries(text)


def _dictionaries(text: str) -> list[Row]:
    rows: list[Row] = []
    previous, position = "", 0
    for match in _DICTIONARY.finditer(text):
        if match[1] != previous or "epoch" not in previous:  # several ranks may print the same row
            row = {name.removeprefix("train/"): float(value) for name, value in _ENTRY.findall(match[1])}
            before = text[max(position, match.start() - 400) : match.start()]
            if bars := _BAR.findall(before):
                row["bar"] = float(bars[-1])
            if step := _GLOBAL_STEP.search(before):
                row["global_step"] = float(step[1])
            rows.append(row)
        previous, position = match[1], match.end()
    return rows


def _verl_lines(text: str) -> list[Row]:
    """`step:3 - actor/pg_loss:0.01 - …`. A step's evaluation may have a line of its own."""
    _, *parts = _VERL_STEP.split(text)
    steps: dict[str, Row] = {}
    for step, entries in zip(parts[::2], parts[1::2], strict=True):
        written = dict(_VERL_ENTRY.findall(entries))
        if written.get("actor/lr") == "0.000":  # older releases round to three places
            del written["actor/lr"]
        steps.setdefault(step, {"step": float(step)}).update({name: float(value) for name, value in written.items()})
    return list(steps.values()) if any("critic/score/mean" in row for row in steps.values()) else []


def _cells(line: str) -> list[str]:
    line = line.replace("No log", "-").strip().strip("|")
    return [cell.strip() for cell in (re.split(r"[\t|]", line) if "\t" in line or "|" in line else line.split())]


def _table(text: str) -> list[Row]:
    """As it is copied from a notebook: with tabs, spaces or Markdown's bars between the cells."""
    rows: list[Row] = []
    names: list[str] = []
    for line in text.splitlines():
        if "Training Loss" in line:
            for title, name in _TITLES.items():
                line = line.replace(title, name)
            names = _cells(line)
        elif names and (cells := _cells(line)) and re.fullmatch(_NUMBER, cells[0]):
            fits = len(cells) == len(names) or "\t" in line  # only tabs show which cells are missing
            pairs = zip(names, cells if fits else (), strict=False)
            rows.append({name: float(cell) for name, cell in pairs if re.fullmatch(_NUMBER, cell)})
    return rows if any("reward" in row for row in rows) else []
