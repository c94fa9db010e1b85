"""Tells the files that a run wrote from anyone else's, the same way in its directory and in `checkpoint.remote`."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from groupwise.errors import RunError
from groupwise.rundir.checksums import MANIFEST, parse_manifest
from groupwise.rundir.files import read_start

MODELS = ("model", "best", "adapter")
SET_ASIDE = "previous"
UNFINISHED = "unfinished.json"  # in a remote folder, the manifest of files that are being written or removed

STEP = re.compile(r"step-(\d{6}|[1-9]\d{6,})")
SAMPLES = re.compile(r"(?:step|eval)-(\d{6,})\.jsonl")
LOG = re.compile(r"(driver|(learner|rollout|reward|reward-model\d+)-\d+)\.log")
TENSORBOARD = re.compile(r"events\.out\.tfevents\..+")
DRAFT = re.compile(rf"\.+(step-\d+|samples|{'|'.join(MODELS)})(\.\w{{8,}}\.draft)+")
# What transformers or PEFT would load from a model's folder.
MODEL_FILE = re.compile(
    r"(adapter_|pytorch_)?model[\w-]*\.(safetensors|bin)(\.index\.json)?|(\w+_)?config\.json|merges\.txt"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|tekken|spiece|tiktoken)\.(json|txt|model)|chat_template\.json"
    r"|(\w+/)?\w+\.jinja|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
)
# Files that only a checkpoint or a profile has. They mark a folder that has no manifest.
_STEP_FILE = re.compile(
    r"learner\.json|queue\.jsonl|(weights|exp_avg|exp_avg_sq|reference)-\d{5}\.safetensors|learner-\d+\.json\.gz"
)


class InTheWayError(RunError):
    """A file that the run did not write has a name that the run needs."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} was not written by this run, which needs its place; move it away and run the same command again"
        )


def own_in_folder(folder: str, names: Collection[str], read: Callable[[str], bytes | None]) -> set[str]:
    """Those of the files in a checkpoint's, a profile's or a model's folder that the run wrote."""
    own: set[str] = set()
    for listing in (MANIFEST, UNFINISHED):
        if listing in names and (manifest := parse_manifest(read(listing) or b"")):
            own |= {listing, *manifest}
    if STEP.fullmatch(folder) and (own := own | set(filter(_STEP_FILE.fullmatch, names))):
        own |= {MANIFEST, "state.json"}
    return own.intersection(names)


def are_samples(content: bytes) -> bool:
    """By their first bytes. A crash of the machine can leave a file empty, or full of zeros."""
    return bool(re.match(rb'\{"step":\d+[,}]|\0|\Z', content))


def files_in(folder: Path) -> set[str]:
    """At any depth. A link counts as a file, and is not followed."""
    found: set[str] = set()
    for parent, folders, names in os.walk(folder):
        links = (name for name in folders if Path(parent, name).is_symlink())
        found.update(Path(parent, name).relative_to(folder).as_posix() for name in (*names, *links))
    return found


def is_samples_file(path: Path) -> bool:
    return bool(SAMPLES.fullmatch(path.name)) and (start := read_start(path, 32)) is not None and are_samples(start)
