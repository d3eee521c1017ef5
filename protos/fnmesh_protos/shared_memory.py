"""Memory that the processes of a private mesh lend each other, in place of sending bytes through a socket.

A segment is an anonymous file that the receiver opens through /proc, which only the same user can do. It
has no name on any disk, so nothing is left behind when a process is killed.
"""

import contextlib
import functools
import mmap
import os
import secrets
import struct
import threading
import weakref
from collections.abc import Callable

import numpy as np

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor

# The process, its file descriptor, and the key in the segment's name.
REFERENCE = struct.Struct("<IIQ")
# Larger tensors go through the socket, which needs no second copy of them.
MAX_BYTES = 256 << 20
# Each segment takes two file descriptors.
_MAX_LENT = 16
_MAX_FREE_BYTES = 256 << 20
_IDLE_SECONDS = 2


class Segment:
    def __init__(self, size: int) -> None:
        key = secrets.randbits(64)
        descriptor = os.memfd_create(_name(key))
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)
        self.reference = REFERENCE.pack(os.getpid(), descriptor, key)


class Pool:
    """Segments are used again while they are in demand, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[Segment] = []
        self._lent: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._takes = 0
        self._sweeper: threading.Timer | None = None

    def take(self, size: int) -> Segment | None:
        """None if the bytes should go another way. A segment that is not given back is simply freed."""
        with self._lock:
            if not 0 < size <= MAX_BYTES or len(self._lent) >= _MAX_LENT or not _is_available():
                return None
            self._takes += 1
            segment = next((free for free in self._free if size <= len(free.bytes) <= 2 * size), None)
            if segment is not None:
                self._free.remove(segment)
        with contextlib.suppress(OSError):
            segment = segment or Segment(size)
            self._lent.add(segment)
        return segment

    def give_back(self, segment: Segment) -> None:
        with self._lock:
            self._lent.discard(segment)
            self._free.append(segment)
            while (
                sum(len(free.bytes) for free in self._free) > _MAX_FREE_BYTES or len(self._free) > _MAX_LENT
            ):
                del self._free[0]
            if self._sweeper is None:
                self._sweep_later()

    def _sweep_later(self) -> None:
        self._sweeper = threading.Timer(_IDLE_SECONDS, self._sweep, [self._takes])
        self._sweeper.daemon = True
        self._sweeper.start()

    def _sweep(self, takes: int) -> None:
        with self._lock:
            if takes == self._takes:
                self._free, self._sweeper = [], None
            else:
                self._sweep_later()


POOL = Pool()


def attach(reference: bytes, size: int, on_release: Callable[[], object] | None = None) -> Tensor:
    """Another process's segment, read-only. `on_release` runs, on any thread, once nothing views it."""
    try:
        pid, descriptor, key = REFERENCE.unpack(reference)
        path = f"/proc/{pid}/fd/{descriptor}"
        if os.readlink(path) != f"/memfd:{_name(key)} (deleted)":
            raise FileNotFoundError(path)
        with open(path, "rb", buffering=0) as file:
            mapped = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    except (OSError, ValueError, OverflowError, struct.error):
        raise invalid("a tensor names shared memory that is not there; send it in chunks") from None
    if on_release is not None:
        weakref.finalize(mapped, on_release).atexit = False
    return np.frombuffer(mapped, np.uint8)


def is_borrowed(array: Tensor) -> bool:
    """Whether the array views a segment, which its owner wants back."""
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, memoryview) and isinstance(base.obj, mmap.mmap)


def _name(key: int) -> str:
    return f"fnmesh-{key:016x}"


@functools.cache
def _is_available() -> bool:
    try:
        probe = Segment(mmap.PAGESIZE)
        attach(probe.reference, 1)
    except (AttributeError, OSError, Error):  # not Linux, or /proc is closed to this process's peers
        return False
    return True
