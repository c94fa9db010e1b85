"""What a test's processes and files hold, and the removal of its folder."""

import contextlib
import os
import stat
from collections.abc import Iterator

import psutil

_PAGE, _PIPE = 4096, 65536  # bytes that an empty file, and a pipe or a socket, count for
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_IN_MEMORY = ("/tmp", "/dev/shm")


def _walk(top: str) -> Iterator[tuple[int, str, os.stat_result]]:
    """Each entry with its open folder, and a folder after its contents.

    `os.walk` and `shutil.rmtree` recurse, and a path has a longest length; this keeps one folder open at any depth.
    """
    os.chmod(top, 0o700)
    folder = os.open(top, _FOLDER)
    try:
        names = os.listdir(folder)
        above: list[tuple[os.stat_result, list[str], str, os.stat_result]] = []
        while names or above:
            if names:
                name = names.pop()
                try:
                    status = os.lstat(name, dir_fd=folder)
                except FileNotFoundError:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    if status.st_mode & 0o700 != 0o700:
                        os.chmod(name, 0o700, dir_fd=folder)
                    above.append((os.fstat(folder), names, name, status))
                    folder = _move(folder, name)
                    names = os.listdir(folder)
                    continue
            else:
                parent, names, name, status = above.pop()
                folder = _move(folder, "..")
                if not os.path.samestat(os.fstat(folder), parent):  # running code has moved it
                    return
            yield folder, name, status
    finally:
        os.close(folder)


def _move(folder: int, name: str) -> int:
    opened = os.open(name, _FOLDER, dir_fd=folder)
    os.close(folder)
    return opened


def remove_folder(top: str) -> None:
    """Never fails: what the code did to its folder must not cost it its score of 0."""
    with contextlib.suppress(OSError):
        for folder, name, status in _walk(top):
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=folder)
        os.rmdir(top)


def _in_folder(top: str, limit: int) -> int:
    held = 0
    with contextlib.suppress(OSError):
        for _, _, status in _walk(top):
            held += max(status.st_size, _PAGE)
            if held > limit:
                break
    return held


def _in_own_mounts(tree: list[psutil.Process]) -> dict[int, int]:
    """Bytes in use, named or not, on each device that bubblewrap has mounted for these processes."""
    held = {}
    for process in tree:
        for folder in _IN_MEMORY:
            with contextlib.suppress(OSError):
                opened = os.open(f"/proc/{process.pid}/root{folder}", os.O_PATH)
                try:
                    device, disk = os.fstat(opened).st_dev, os.statvfs(opened)
                finally:
                    os.close(opened)
                if device != os.stat(folder).st_dev:
                    files = disk.f_files - disk.f_ffree
                    held[device] = max((disk.f_blocks - disk.f_bfree) * disk.f_frsize, files * _PAGE)
    return held


def _open_without_name(process: psutil.Process) -> dict[tuple[int, int], int]:
    """Bytes in unlinked files, pipes and sockets, by device and inode. Standard input and output have own limits."""
    held = {}
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                status = os.stat(f"/proc/{process.pid}/fd/{descriptor}")
                if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                    held[status.st_dev, status.st_ino] = _PIPE
                elif not status.st_nlink and int(descriptor) > 2:
                    held[status.st_dev, status.st_ino] = max(status.st_size, status.st_blocks * 512)
    return held


def memory_held(tree: list[psutil.Process], scratch: str, limit: int) -> int:
    """Bytes that the processes and their files hold together. Counting may stop once it is past `limit`."""
    mounts, held = _in_own_mounts(tree), _in_folder(scratch, limit)
    unnamed: dict[tuple[int, int], int] = {}
    for process in tree:
        unnamed |= _open_without_name(process)
        with contextlib.suppress(psutil.Error):
            try:
                held += process.memory_full_info().pss
            except psutil.AccessDenied:  # as for the judge, which is not dumpable
                held += process.memory_info().rss
    return held + sum(mounts.values()) + sum(size for (device, _), size in unnamed.items() if device not in mounts)
