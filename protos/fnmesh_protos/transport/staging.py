"""Staged tensors: large arguments and results that pass between a client and a worker's tensor port.

The coordinator only tells the client the port and a key, which is good for one connection. The client sends
the key, and the worker answers READY. The bytes of the tensors then follow each other raw, in whichever
direction they go, and the worker confirms arguments with READY again.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error
from fnmesh_protos.values import Composite, Portable

# Less than this is sooner sent through the coordinator, as staging takes four more round trips.
MIN_BYTES = 8 << 20
KEY_BYTES = 32
READY = b"fnms"
# How long either end waits for the other to go on.
STALL_SECONDS = 30
_KIND = "staged"
_LOST = "a tensor that was staged on a worker is no longer there; send the call again"


@dataclass(eq=False)
class Staged:
    """Stands for a tensor whose bytes only workers have."""

    dtype: DType
    shape: tuple[int, ...]
    # For each worker that has it: the key, and its index among the tensors of that key.
    homes: dict[str, tuple[bytes, int]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reference(self, worker: str) -> Composite:
        """Returns the value that stands for it on a worker's link."""
        if worker not in self.homes:
            raise lost()
        key, index = self.homes[worker]
        outline = np.array([index, dtypes.to_enum(self.dtype), *self.shape], np.int64)
        return Composite(_KIND, (np.frombuffer(key, np.uint8), outline))


def from_reference(value: Portable, worker: str) -> Staged | None:
    """Undoes `Staged.reference`, and returns None for any other value."""
    if not isinstance(value, Composite) or value.kind != _KIND:
        return None
    key, outline = map(np.asarray, value.parts)
    index, dtype, *shape = outline.tolist()
    return Staged(dtypes.from_enum(dtype), tuple(shape), {worker: (key.tobytes(), index)})


def lost() -> Error:
    """Returns the error for a call that has had no effect, and that its client sends again in chunks."""
    return Error(StatusCode.ABORTED, _LOST)


def is_lost(error: Error) -> bool:
    return error.message == _LOST
