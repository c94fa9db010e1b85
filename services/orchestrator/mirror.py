"""Keeps `checkpoint.remote` up to date with the run directory, on a thread of its own."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from groupwise.errors import RunError
from groupwise.rundir import ownership
from groupwise.rundir.checksums import MANIFEST, checkpoint_damage, checksum
from groupwise.rundir.directory import RunDirectory
from groupwise.rundir.remote import RemoteRun, StorageError

_EVERY = 60.0  # seconds between copies of the small files, when no checkpoint prompts one
_LONGEST_PAUSE = 30.0


def _version(path: Path) -> tuple[int, int]:
    about = path.stat()
    return about.st_size, about.st_mtime_ns


class Mirror:
    """Copies the files that the run wrote to `checkpoint.remote`, and prunes the checkpoints there."""

    def __init__(self, remote: RemoteRun, directory: RunDirectory, say: Callable[[str], None]) -> None:
        self.remote, self._directory, self._say = remote, directory, say
        remote.claim()
        self._retention: tuple[int, set[int | None]] | None = None
        sizes = remote.sizes()
        self._sent = {
            path: _version(path)
            for path in directory.samples_dir.glob("*.jsonl")
            if sizes.get(self._name_of(path)) == path.stat().st_size
        }
        self._wanted, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self.uploading: int | None = None  # the step of a checkpoint that must not be pruned yet
        self.waiting_for: str | None = None
        self.failure: RunError | None = None

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self._directory.path).as_posix()

    def start(self) -> None:
        self._wanted.set()
        self._thread.start()

    def stop(self) -> None:
        """Begins no further copy."""
        self._closing = True
        self._wanted.set()

    def notify(self, keep: int, protected: set[int | None]) -> None:
        """There is a new checkpoint. The remote is pruned as the directory was, whatever the directory holds."""
        self._retention = keep, protected
        self._wanted.set()

    def _keep_up(self) -> None:
        pause = _EVERY
        while True:
            self._wanted.wait(pause)
            self._wanted.clear()
            if self._closing:
                return
            try:
                self._copy()
            except (StorageError, OSError) as error:
                if not self.waiting_for:
                    self._say(f"{error}. Training goes on, and the copy is tried again.")
                pause = min(2 * pause, _LONGEST_PAUSE) if self.waiting_for else 1.0
                self.waiting_for = str(error)
            except RunError as error:
                self.failure = error
                return
            else:
                if self.waiting_for:
                    self._say("checkpoint.remote is up to date again.")
                pause, self.waiting_for = _EVERY, None

    def finish(self, patience: float) -> None:
        """Returns once the copy is complete. `patience` is the seconds for which an outage is waited out."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        deadline, pause = time.monotonic() + patience, 1.0
        while True:
            try:
                return self._copy()
            except (StorageError, OSError) as error:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"{error}; the run is whole in {self._directory.path}, and the same command copies it again"
                    ) from None
                if pause == 1.0:
                    self._say(f"{error}. The copy is tried again for {patience / 60:g} minutes.")
                time.sleep(min(pause := 2 * pause, _LONGEST_PAUSE))

    def _copy(self) -> None:
        """The newest checkpoint first, after the rows that a resume from it needs. Nothing goes before it is there."""
        directory, remote = self._directory, self.remote
        remote.check_claim()
        keep, protected = self._retention or (0, set())
        checkpoints = directory.checkpoints()
        try:
            self.uploading = checkpoints[-1].step if checkpoints else None
            *records, status = directory.records
            unsent = (path for path in sorted(directory.samples_dir.glob("*.jsonl")) if path not in self._sent)
            samples = [path for path in self._sent if path.parent == directory.samples_dir]
            self._copy_files([*samples, *filter(ownership.is_samples_file, unsent), *records])
            is_safe = False
            for checkpoint in reversed(checkpoints):
                is_newest, is_behind = checkpoint is checkpoints[-1], self._wanted.is_set() and not self._closing
                if is_newest or checkpoint.step in protected or not is_behind:
                    self.uploading = checkpoint.step
                    is_safe |= self._copy_folder(checkpoint.path, is_checkpoint=True) and is_newest
        finally:
            self.uploading = None
        for folder in directory.model_dirs:
            self._copy_folder(folder, is_checkpoint=False)
        for folder in sorted(directory.profiles_dir.glob("step-*")):
            self._copy_files([folder / name for name in sorted(directory.own_files(folder))])
        self._copy_files([status])  # last, since it may say that the run has finished
        if is_safe and keep:
            steps = {*protected, *remote.steps()[-keep:], *(checkpoint.step for checkpoint in checkpoints)}
            kept = {self._name_of(directory.checkpoint_dir(step)) for step in steps if step}
            for name in {"/".join(name.split("/")[:2]) for name in remote.sizes("checkpoints")} - kept:
                remote.remove(name)

    def _copy_files(self, paths: list[Path]) -> None:
        for path in paths:
            try:
                version = _version(path)
                if self._sent.get(path) != version:
                    self.remote.write(self._name_of(path), path.read_bytes())
                    self._sent[path] = version
            except FileNotFoundError:  # not written yet, or taken back by a resume
                continue

    def _copy_folder(self, folder: Path, *, is_checkpoint: bool) -> bool:
        """False for a checkpoint that is damaged, and so must not replace a whole one."""
        if not (own := self._directory.own_files(folder)):
            return False
        name = self._name_of(folder)
        there = self.remote.read(f"{name}/{MANIFEST}")
        if there and (folder / MANIFEST).is_file() and there == (folder / MANIFEST).read_bytes():
            return True
        if is_checkpoint and (damage := checkpoint_damage(folder)):
            self._say(f"Not copied to checkpoint.remote: {damage}.")
            return False
        manifest = {file: checksum(folder / file) for file in sorted(own - {MANIFEST})}
        if manifest and self.remote.manifest(name) != manifest:
            self.remote.upload(folder, name, manifest)
        return True
