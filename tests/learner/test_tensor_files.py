"""The background writer of a checkpoint's tensors."""

import re
import threading
import time
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file

from groupwise.learner.checkpoint import tensor_files
from groupwise.learner.checkpoint.tensor_files import BackgroundWriter


def writer_in(folder, budget=2**30):
    return BackgroundWriter(folder, budget, on_progress=lambda: None)


def test_file_has_its_tensors_its_checksum_and_the_permissions_of_its_folder(tmp_path):
    tmp_path.chmod(0o750)
    tensors = {"odd": torch.arange(3).bfloat16(), "matrix": torch.eye(3), "scalar": torch.tensor(2.0)}
    (writer := writer_in(tmp_path)).add("a", dict(tensors))
    manifest, content = writer.finish(), (tmp_path / "a").read_bytes()
    assert manifest == {"a": {"bytes": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}}
    torch.testing.assert_close(load_file(tmp_path / "a"), tensors, atol=0, rtol=0)
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("a", 0o640)]


def test_failed_write_is_an_os_error_with_its_cause(tmp_path):
    (writer := writer_in(tmp_path / "absent", budget=0)).add("a", {"x": torch.ones(1)})
    with pytest.raises(OSError, match="absent") as raised:
        writer.finish()
    assert "No such file or directory" in raised.value.strerror


def test_add_waits_for_the_disk_only_over_the_budget(tmp_path, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(tensor_files, "write_file", lambda *_: disk.wait(10))
    (writer := writer_in(tmp_path, budget=4)).add("a", {"x": torch.ones(1)})
    (second := threading.Thread(target=writer.add, args=("b", {"x": torch.ones(1)}))).start()
    second.join(0.1)
    assert second.is_alive()
    disk.set()
    second.join(10)
    assert writer.finish() == {"a": True, "b": True}


def test_safetensors_copies_no_tensor_and_lets_other_threads_run(tmp_path):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    tensor = torch.ones(2**25)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, seen = peak_bytes(), set()
    (thread := threading.Thread(target=tensor_files.save_file, args=({"x": tensor}, tmp_path / "a"))).start()
    while thread.is_alive():
        seen |= {path.name for path in tmp_path.iterdir()}
        time.sleep(0.001)
    assert seen - {"a"}, "its temporary file exists only during the write"
    assert peak_bytes() - before < tensor.nbytes / 4
