"""Memory that the processes of one machine lend each other, in place of sending bytes through a socket.

A segment is an anonymous file that the receiver opens through /proc, which only the same user can do. It
has no name on any disk, so nothing is left behind when a process is killed.
"""

import contextlib
import functools
import math
import mmap
import os
import secrets
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.values import Composite, Portable

# The process, its file descriptor, and the key in the segment's name.
REFERENCE = struct.Struct("<IIQ")
REFERENCE_KIND = "shared"
# Larger tensors go through the socket, which needs no second copy of them.
MAX_BYTES = 256 << 20
# Each segment takes two file descriptors.
_MAX_LENT = 16
_MAX_FREE_BYTES = 256 << 20
_IDLE_SECONDS = 2
_BYTES_PER_THREAD = 4 << 20
_MAX_THREADS = 4


class Segment:
    def __init__(self, size: int) -> None:
        key = secrets.randbits(64)
        descriptor = os.memfd_create(_name(key))
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)
        self.reference = REFERENCE.pack(os.getpid(), descriptor, key)

    def fill(self, parts: Sequence[bytes | memoryview]) -> None:
        """Copies them in, in order. A large one takes several cores, as one cannot keep memory busy."""
        filled = 0
        for part in parts:
            if len(part) < 2 * _BYTES_PER_THREAD:
                self.bytes.data[filled : filled + len(part)] = part
            else:
                _copy_on_threads(self.bytes[filled : filled + len(part)], np.frombuffer(part, np.uint8))
            filled += len(part)


def _copy_on_threads(target: Tensor, source: Tensor) -> None:
    count = min(_MAX_THREADS, len(os.sched_getaffinity(0)), len(source) // _BYTES_PER_THREAD)
    own, *others = zip(np.array_split(target, count), np.array_split(source, count))
    threads = [threading.Thread(target=np.copyto, args=pair) for pair in others]
    for thread in threads:
        thread.start()
    np.copyto(*own)
    for thread in threads:
        thread.join()


class _Idleness:
    """Calls back, on another thread, once nothing has happened for a while."""

    def __init__(self, on_idle: Callable[[], object]) -> None:
        self._on_idle = on_idle
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._is_fresh = self._is_watching = False

    def postpone(self) -> None:
        with self._lock:
            self._is_fresh = True
            if not self._is_watching:
                with contextlib.suppress(
                    RuntimeError
                ):  # there is no memory for a thread; a later use tries again
                    threading.Thread(target=self._watch, name="fnmesh-memory", daemon=True).start()
                    self._is_watching = True

    def _watch(self) -> None:
        while True:
            with self._lock:
                self._is_watching, self._is_fresh = self._is_fresh, False
                if not self._is_watching:
                    break
            time.sleep(_IDLE_SECONDS)
        self._on_idle()


class Pool:
    """Segments are used again while they are in demand, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._free: list[Segment] = []
        self._lent: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._idleness = _Idleness(self.empty)

    def take(self, size: int) -> Segment | None:
        """Returns a segment, or None if the bytes should go another way.

        One that is not given back is simply freed.
        """
        with self._lock:
            if not 0 < size <= MAX_BYTES or len(self._lent) >= _MAX_LENT or probe() is None:
                return None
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
        self._idleness.postpone()

    def empty(self) -> None:
        with self._lock:
            self._free = []


class _Mapping(mmap.mmap):
    reference: bytes


POOL = Pool()
# For the same reason, the newest mappings of other processes' segments are kept while they are in demand.
_mappings: deque[_Mapping] = deque(maxlen=4)
_mappings_idleness = _Idleness(_mappings.clear)


def release_unused() -> None:
    """Gives up the segments and the mappings that are only kept to be used again."""
    POOL.empty()
    _mappings.clear()


def attach(reference: bytes, size: int, on_release: Callable[[], object] | None = None) -> Tensor:
    """Maps another process's segment, read-only. `on_release` runs, on any thread, once nothing views it."""
    known = (kept for kept in tuple(_mappings) if kept.reference == reference and 0 < size <= len(kept))
    if (mapped := next(known, None)) is None:
        _mappings.append(mapped := _map(reference, size))
    _mappings_idleness.postpone()
    array = np.frombuffer(mapped, np.uint8, size)
    if on_release is not None:
        weakref.finalize(array, on_release).atexit = False
    return array


def _map(reference: bytes, size: int) -> _Mapping:
    try:
        pid, descriptor, key = REFERENCE.unpack(reference)
        path = f"/proc/{pid}/fd/{descriptor}"
        if size <= 0 or os.readlink(path) != f"/memfd:{_name(key)} (deleted)":
            raise FileNotFoundError(path)
        with open(path, "rb", buffering=0) as file:
            mapped = _Mapping(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    except (OSError, ValueError, OverflowError, MemoryError, struct.error):
        raise invalid("a tensor names shared memory that is not there; send it in chunks") from None
    mapped.reference = reference
    return mapped


def is_borrowed(array: Tensor) -> bool:
    """Returns whether the array views a segment, which its owner wants back."""
    return _bytes_under(array) is not None


def by_reference(value: Portable) -> Portable:
    """Returns a reference by which a third process can attach a tensor that is a whole attached segment, or
    else the value.
    """
    if not isinstance(value, np.ndarray) or value.nbytes <= mmap.PAGESIZE:
        return value
    if (
        (found := _bytes_under(value)) is None
        or found[0].nbytes != value.nbytes
        or not value.flags.c_contiguous
    ):
        return value
    outline = np.array([dtypes.to_enum(value.dtype), *value.shape], np.int64)
    return Composite(REFERENCE_KIND, (np.frombuffer(found[1].reference, np.uint8), outline))


def from_reference(reference: Tensor, outline: Tensor) -> Tensor:
    number, *shape = outline.tolist()
    dtype = dtypes.from_enum(number)
    return attach(reference.tobytes(), math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _bytes_under(array: Tensor) -> tuple[Tensor, _Mapping] | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    owner = array.base.obj if isinstance(array.base, memoryview) else None
    return (array, owner) if isinstance(owner, _Mapping) else None


def _name(key: int) -> str:
    return f"fnmesh-{key:016x}"


@functools.cache
def probe() -> Segment | None:
    """Returns a small segment. A process that can attach it can attach this one's others."""
    try:
        segment = Segment(mmap.PAGESIZE)
    except (AttributeError, OSError):  # not Linux
        return None
    return segment if is_within_reach(segment.reference) else None


def is_within_reach(reference: bytes) -> bool:
    try:
        _map(reference, 1)
    except Error:
        return False
    return True


def _forget_the_parent() -> None:
    """Drops the parent's segments in a forked child, which would otherwise write into the same ones."""
    POOL.reset()
    _mappings.clear()
    _mappings_idleness.reset()
    probe.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parent)
