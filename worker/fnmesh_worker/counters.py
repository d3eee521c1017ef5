"""What a worker has done in its life, and how large it is. Each heartbeat carries them."""

import os
import threading

from fnmesh_protos.v1.link_pb2 import Counters
from fnmesh_worker import devices


class _Totals:
    def __init__(self) -> None:
        self.sent_bytes = 0  # only the event loop adds to it
        self._compiles = self._compiles_from_disk = 0
        self._sessions = 0
        self._recompiles: dict[str, int] = {}
        self._compile_seconds = 0.0
        self._lock = threading.Lock()

    def count_compile(self, seconds: float, from_disk: bool) -> None:
        with self._lock:
            self._compiles += 1
            self._compiles_from_disk += from_disk
            self._compile_seconds += seconds

    def count_session(self) -> None:
        with self._lock:
            self._sessions += 1

    def count_recompile(self, dimension: str) -> None:
        with self._lock:
            self._recompiles = {**self._recompiles, dimension: self._recompiles.get(dimension, 0) + 1}

    def read(self) -> Counters:
        return Counters(
            compiles=self._compiles,
            compile_seconds=self._compile_seconds,
            compiles_from_disk=self._compiles_from_disk,
            sessions=self._sessions,
            recompiles=self._recompiles,
            sent_bytes=self.sent_bytes,
            resident_bytes=_resident_bytes(),
            gpu_bytes=devices.gpu_bytes(),
        )


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb") as sizes:
            return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:  # being out of file descriptors must not stop the heartbeat
        return 0


TOTALS = _Totals()
