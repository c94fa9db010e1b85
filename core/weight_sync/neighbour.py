"""Hands buckets from a learner rank to the sampler on its own device, through memory that both processes map.

The receiver owns that memory, because CUDA cannot export the learner's expandable segments without a privilege that
containers lack. A local socket says when it is full and when it is free, and closes if either process dies.
"""

import ast
import contextlib
import functools
import json
import mmap
import os
import socket
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from groupwise.weight_sync.channel import in_background
from groupwise.weight_sync.protocol import BroadcastError, BroadcastSpec

_SIGNAL = b"."


@dataclass(frozen=True)
class _Transfer:
    outcome: Future[None]

    def is_completed(self) -> bool:
        return self.outcome.done()

    def wait(self) -> None:
        self.outcome.result()


def _place(device: torch.device) -> str:
    """The same for two processes exactly if they share the device, whatever numbers they know it by."""
    if device.type == "cuda":
        return f"GPU {torch.cuda.get_device_properties(device).uuid}"
    return f"the CPU of {socket.gethostname()}, in {os.readlink('/proc/self/ns/net')}"


@functools.cache
def _gpu_buffer(device: torch.device, size: int) -> Tensor:
    """One for good: torch never frees memory that it has exported to a process that was then killed."""
    return torch.empty(size, dtype=torch.uint8, device=device)


def _mapped(file: int, size: int) -> Tensor:
    try:
        return torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
    finally:
        os.close(file)


def _export(peer: socket.socket, device: torch.device, size: int) -> Tensor:
    if device.type == "cuda":
        buffer = _gpu_buffer(device, size)
        _, *handle = buffer.untyped_storage()._share_cuda_()
        peer.sendall(repr(handle).encode())
        return buffer
    with tempfile.TemporaryFile() as file:  # /dev/shm is small in containers, and conda's Python lacks memfd_create
        file.truncate(size)
        socket.send_fds(peer, [_SIGNAL], [file.fileno()])
        return _mapped(os.dup(file.fileno()), size)


def _import(peer: socket.socket, device: torch.device, size: int) -> Tensor:
    message, files, *_ = socket.recv_fds(peer, 4096, 1)
    if not message:
        raise ConnectionResetError("it has left")
    if device.type != "cuda":
        return _mapped(files[0], size)
    storage = torch.UntypedStorage._new_shared_cuda(device.index, *ast.literal_eval(message.decode()))
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


class NeighbourLink:
    """One end of a pair of processes on one device. A sender whose sampler is gone has no peer, and sends nothing."""

    def __init__(self, spec: BroadcastSpec, store: Any, rank: int, device: torch.device) -> None:
        self.device, self._sends = device, rank < spec.senders
        self._peer: socket.socket | None = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            if peer := self._find_peer(spec, store, rank):
                peer.settimeout(spec.timeout + 1)
                self._shared = (_import if self._sends else _export)(peer, device, spec.bucket_bytes)
                self._peer = peer
        except OSError as error:
            raise BroadcastError(f"cannot reach the other process on {_place(device)}: {error}") from error

    def _find_peer(self, spec: BroadcastSpec, store: Any, rank: int) -> socket.socket | None:
        """In each place, the n-th sender is paired with the n-th receiver."""
        place = _place(self.device)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind("")  # to a free name, with no file
            listener.listen()
            listener.settimeout(spec.timeout)
            store.set(f"place/{rank}", json.dumps([place, listener.getsockname().decode()]))
            members = map(json.loads, store.multi_get([f"place/{member}" for member in range(spec.size)]))
            here = {member: address for member, (own, address) in enumerate(members) if own == place}
            senders = [member for member in here if member < spec.senders]
            receivers = [member for member in here if member >= spec.senders]
            if len(receivers) > len(senders):
                raise BroadcastError(f"a sampler on {place} has no learner rank beside it")
            if not self._sends:
                return listener.accept()[0]
        if (receiver := dict(zip(senders, receivers, strict=False)).get(rank)) is None:
            return None
        peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        peer.connect(here[receiver])
        return peer

    def start(self, bucket: Tensor) -> _Transfer:
        stream = torch.cuda.current_stream(self.device) if bucket.is_cuda else None
        return _Transfer(in_background(self._move, bucket, stream))

    @torch.inference_mode()
    def _move(self, bucket: Tensor, stream: torch.cuda.Stream | None) -> None:
        """On the caller's stream, and so after the work that filled the bucket or last used its memory."""
        if (peer := self._peer) is None:
            return

        def copy(target: Tensor, source: Tensor) -> None:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                target.copy_(source)
            if stream:
                stream.synchronize()
            peer.sendall(_SIGNAL)

        def hear() -> None:
            if not peer.recv(1):
                raise ConnectionResetError("it has left")

        try:
            for piece in bucket.split(len(self._shared)):
                if self._sends:
                    copy(self._shared[: len(piece)], piece)
                    hear()
                else:
                    hear()
                    copy(piece, self._shared[: len(piece)])
        except OSError as error:
            raise BroadcastError(f"lost the {'sampler' if self._sends else 'learner'} beside it: {error}") from error

    def abort(self, pending: Any = None) -> None:
        if self._peer:
            with contextlib.suppress(OSError):
                self._peer.shutdown(socket.SHUT_RDWR)
