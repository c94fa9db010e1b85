"""Reads a hub repository from this machine's cache. What the cache knows of a commit is never asked of the hub."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from groupwise.models.transformers_compat import cached_file

T = TypeVar("T")


def _is_pinned(repository: str, revision: str) -> bool:
    """A branch may have moved, so the cache cannot answer for one."""
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision)) and not Path(repository).is_dir()


def cached_path(repository: str, file: str, revision: str) -> Path | None:
    """Where the cache has this file of a commit."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, file, revision=revision) if _is_pinned(repository, revision) else None
    return Path(found) if isinstance(found, str) else None


def is_known_absent(repository: str, file: str, revision: str) -> bool:
    """Whether the cache has recorded that a commit lacks this file: from a request for it, or in a list of all."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    if not _is_pinned(repository, revision):
        return False
    if (found := try_to_load_from_cache(repository, file, revision=revision)) is not None:
        return not isinstance(found, str)
    try:
        return all(entry.path != file for entry in get_cached_repo_tree(repository, revision=revision))
    except errors.CachedRepoTreeNotFoundError:
        return False


def fetch_file(repository: str, file: str, revision: str) -> Path:
    """A file of a folder or of the hub, downloaded if need be. Raises `OSError` if there is none."""
    if is_known_absent(repository, file, revision):
        raise FileNotFoundError(f"{repository} has no {file}")
    return cached_path(repository, file, revision) or Path(cached_file(repository, file, revision))


def load_from_cache(load: Callable[[str], T], repository: str, revision: str, files: Sequence[str]) -> T:
    """Calls `load` with a commit's folder in the cache if that can answer for all of `files`, or else with the name.

    Given a hub id, transformers lists the repository even for a commit that is cached. Given a folder, it silently
    does without an optional file that has not been downloaded yet, such as a chat template.
    """
    if not _is_pinned(repository, revision):
        return load(repository)
    paths = {file: cached_path(repository, file, revision) for file in files}
    unknown = [file for file, path in paths.items() if not path and not is_known_absent(repository, file, revision)]
    if not unknown and (present := next(filter(None, paths.values()), None)):
        with contextlib.suppress(OSError, ValueError):  # it may need further files, such as the model's own code
            return load(str(present.parent))
    loaded = load(repository)
    for file in unknown:  # those that `load` did not ask for
        with contextlib.suppress(OSError):
            fetch_file(repository, file, revision)
    return loaded
