"""Has a child process try a client's module, so that a crash there ends only the call that caused it."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

import jax
from grpc import StatusCode

from fnmesh_graph.xla import modules
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, exhausted
from fnmesh_protos.settings import SECRET_VARIABLE
from fnmesh_worker.stablehlo.calling import Module
from fnmesh_worker.stablehlo.messages import Answer, Request

# Calls that compile at the same time each get a process, so that a slow module holds up no other.
_idle: list["_Child"] = []


class _Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        environment = {name: value for name, value in os.environ.items() if name != SECRET_VARIABLE}
        with ours, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**environment, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"},
                stdin=subprocess.DEVNULL,
            )
            self._connection = Connection(ours.detach())
        # It ends by itself when it has been idle, and must then be reaped.
        threading.Thread(target=self.process.wait, daemon=True).start()

    def accepts(self, request: Request) -> bool:
        try:
            self._connection.send_bytes(json.dumps(dataclasses.asdict(request)).encode())
            self._connection.recv_bytes()
        except (EOFError, OSError):
            return False
        return True

    def answer(self, code: bytes) -> tuple[Answer, bytes]:
        try:
            self._connection.send_bytes(code)
            return Answer(**json.loads(self._connection.recv_bytes())), self._connection.recv_bytes()
        except (EOFError, OSError):
            status = self.process.wait()
        if status in (-signal.SIGALRM, -signal.SIGKILL):
            raise exhausted(
                "the StableHLO module takes too much time or memory to compile; export a smaller one"
            )
        raise modules.malformed(f"the compiler crashed on it, with status {status}")


def _child_for(request: Request) -> _Child:
    with contextlib.suppress(IndexError):
        while True:
            if (child := _idle.pop()).accepts(request):
                return child
    if not (child := _Child()).accepts(request):
        raise Error(
            StatusCode.INTERNAL, "the process that checks StableHLO did not start; see the worker's log"
        )
    return child


def prepare(request: Request, code: bytes) -> Module:
    """Returns the module for the request's shapes, once it has been checked and has compiled."""
    child = _child_for(request)
    answer, fixed = child.answer(code)
    _idle.append(child)
    if answer.error_code:
        raise Error(StatusCode[answer.error_code], answer.error_message)
    types = map(dtypes.from_enum, request.output_dtypes)
    return Module(fixed, tuple(map(jax.ShapeDtypeStruct, answer.output_shapes, types)), answer.needs_lapack)
