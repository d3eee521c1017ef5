"""The Ray actor that holds one process of a worker, on the node that Ray chose."""

import dataclasses
import os
import select
from collections.abc import Mapping
from typing import NamedTuple

import ray

from fnmesh_protos.settings import WorkerSettings
from fnmesh_protos.transport.tls import TLS
from fnmesh_server.cluster.local_launcher import LocalProcess

_WATCH_SECONDS = 0.5
_PIPE_BYTES = 1 << 16


class Report(NamedTuple):
    lines: bytes  # what the worker has logged
    is_working: bool
    has_ended: bool


class FnmeshWorker:
    """The worker is a child of the actor, and so the same program as anywhere else.

    The kernel kills it when the thread that started it ends, so the methods must stay on Ray's main thread.
    """

    def start(self, settings: WorkerSettings, secret: bytes, tls_files: Mapping[str, bytes]) -> None:
        files = {role: _in_memory(content) for role, content in tls_files.items()}
        settings = dataclasses.replace(
            settings,
            tls=TLS(**{role: f"/proc/self/fd/{file}" for role, file in files.items()}) if files else None,
            gpus=tuple(sorted(map(str, ray.get_gpu_ids()))),
            parent=os.getpid(),
        )
        self._output, output = os.pipe()
        self._unfinished_line = b""
        self._process = LocalProcess(settings, secret, output=output, files=list(files.values()))
        os.close(output)

    def watch(self) -> Report:
        """Waits a little for news. Ray's own forwarding of logs is late, and puts a prefix on JSON lines."""
        is_readable = select.select([self._output], [], [], _WATCH_SECONDS)[0]
        fresh = os.read(self._output, _PIPE_BYTES) if is_readable else b""
        lines, newline, self._unfinished_line = (self._unfinished_line + fresh).rpartition(b"\n")
        return Report(lines + newline, self._process.is_working(), not fresh and self._process.has_ended())


def _in_memory(content: bytes) -> int:
    """Returns a file with no name, so that a key is never left on a node's disk."""
    file = os.memfd_create("tls")
    os.write(file, content)
    return file
