"""Staged tensors: large arguments and results that pass between a client and a worker's tensor port.

The coordinator only tells the client the port and a key, which is good for one connection. The client sends
the key, and the worker answers READY. The bytes of the tensors then follow each other raw, in whichever
direction they go, and the worker confirms arguments with READY again. If the client cannot reach a worker,
the coordinator relays the bytes.

The coordinator still gathers whatever it must split, convert, batch or keep: the batches of replicas, the
requests to a model with replicas or batching, strings that are results or are sharded, and the results of
writes. It also gathers the results of a submitted call that reads variables, which could not run again behind
later calls, and the arguments of queued calls once they take about a quarter of a worker's free memory.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import StagingPlace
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
    nbytes: int
    # For each worker that has it: the key, and its index among the tensors of that key.
    homes: dict[str, tuple[bytes, int]] = field(default_factory=dict)
    shards: Sequence["Staged"] = ()  # if it has any, they have the homes

    @classmethod
    def of_numbers(cls, dtype: DType, shape: Sequence[int]) -> "Staged":
        return cls(dtype, tuple(shape), math.prod(shape) * dtype.itemsize)

    @classmethod
    def joined(cls, shards: Sequence["Staged | Tensor"]) -> "Staged":
        """Returns the tensor that has the rows of each in turn. It is lost unless all are staged."""
        whole = cls.of_numbers(shards[0].dtype, (sum(x.shape[0] for x in shards), *shards[0].shape[1:]))
        whole.shards = [x if isinstance(x, Staged) else cls.of_numbers(x.dtype, x.shape) for x in shards]
        return whole

    def split(self, rows: Sequence[int]) -> Sequence["Staged"]:
        """Returns shards with so many rows each. Asked for the same again, it returns the same objects."""
        if not dtypes.is_numeric(self.dtype):
            raise lost()
        if [shard.shape[0] for shard in self.shards] != list(rows):
            self.shards = [self.of_numbers(self.dtype, (count, *self.shape[1:])) for count in rows]
        return self.shards

    def parts(self) -> Iterator[tuple[int, "Staged"]]:
        """Yields its shards, or else itself, each with the offset of its bytes."""
        parts = self.shards or [self]
        return zip(itertools.accumulate((part.nbytes for part in parts), initial=0), parts)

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
    staged = Staged.of_numbers(dtypes.from_enum(dtype), shape)
    staged.homes[worker] = key.tobytes(), index
    return staged


def ranges_at(place: StagingPlace, tensors: Mapping[int, memoryview]) -> list[memoryview]:
    """Returns the bytes that belong to a place, given those of the whole tensors by position."""
    return [
        tensors[position][start : start + size]
        for position, start, size in zip(place.positions, place.starts, place.sizes, strict=True)
    ]


def lost() -> Error:
    """Returns the error for a call that has had no effect, and that its client sends again in chunks."""
    return Error(StatusCode.ABORTED, _LOST)


def is_lost(error: Error) -> bool:
    return error.message == _LOST
