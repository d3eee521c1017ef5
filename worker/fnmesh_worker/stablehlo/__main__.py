"""The child process that tries modules for a worker. The one argument is the descriptor of its socket."""

import contextlib
import dataclasses
import json
import resource
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax

import fnmesh_worker.xla  # noqa: F401
from fnmesh_protos import dtypes, machine
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_worker.stablehlo import calling
from fnmesh_worker.stablehlo.messages import Answer, Request
from fnmesh_worker.stablehlo.specializing import specialize

_IDLE_SECONDS = 60
_LONGEST_SECONDS = 600
_LEAST_MEMORY = 4 << 30
_LONGEST_MESSAGE = 1000
# The code is never run, so LLVM need not take the time to optimize it.
_UNOPTIMIZED: dict[str, Any] = {"xla_backend_optimization_level": 0}


def _try(request: Request, code: bytes) -> tuple[Answer, bytes]:
    answer, fixed = specialize(request, code)
    inputs, outputs = (
        tuple(jax.ShapeDtypeStruct(shape, dtypes.from_enum(number)) for shape, number in zip(*lists))
        for lists in (
            (request.input_shapes, request.input_dtypes),
            (answer.output_shapes, request.output_dtypes),
        )
    )
    module = calling.Module(fixed, outputs, answer.needs_lapack)
    jax.jit(lambda args: calling.call(module, args)).lower(inputs).compile(_UNOPTIMIZED)
    jax.clear_caches()
    return answer, fixed


def _answer(request: Request, code: bytes) -> tuple[Answer, bytes]:
    try:
        return _try(request, code)
    except Error as refusal:
        error = refusal
    except MemoryError:
        error = exhausted("out of memory while compiling the StableHLO module; export a smaller one")
    except Exception as exception:  # the errors of MLIR and XLA have no common class
        error = invalid(f"XLA refuses the module for these inputs: {str(exception)[:_LONGEST_MESSAGE]}")
    return Answer(error_code=error.code.name, error_message=error.message), b""


def _limit_resources() -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (max(_LEAST_MEMORY, machine.memory() // 2), ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # the system should end this process before it ends a worker
        Path("/proc/self/oom_score_adj").write_text("1000")


def main(connection: Connection) -> None:
    _limit_resources()
    with contextlib.suppress(EOFError, OSError):
        while connection.poll(_IDLE_SECONDS):
            request = Request(**json.loads(connection.recv_bytes()))
            connection.send_bytes(b"")  # the worker now knows that this process is not about to end
            signal.alarm(_LONGEST_SECONDS)
            answer, fixed = _answer(request, connection.recv_bytes())
            signal.alarm(0)
            connection.send_bytes(json.dumps(dataclasses.asdict(answer)).encode())
            connection.send_bytes(fixed)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    main(Connection(int(sys.argv[1])))
