"""The state of a large variable while it is filled from a checkpoint, a block of rows at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnmesh_protos import buffers
from fnmesh_protos.dtypes import DType
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.values.opaque import Editable


@dataclass(frozen=True, eq=False)
class Filling(Editable, kind="filling"):
    """A variable that has its rows up to `stop`. Nothing reads the others, so they are written in place."""

    array: Tensor
    start: int  # where the newest block begins
    stop: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.array.dtype
        return dtype

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def parts(self) -> tuple[Any, ...]:
        return np.array(self.shape, np.int64), self.array[: self.stop]

    @classmethod
    def from_parts(cls, *parts: Any) -> "Filling":
        shape, block = parts[0].tolist(), parts[1]
        array = buffers.allocate(math.prod(shape) * block.dtype.itemsize).view(block.dtype).reshape(shape)
        return cls.edited(cls(array, 0, 0), block)

    def edits_since(self, committed: Any) -> tuple[Any, ...] | None:
        related = isinstance(committed, Filling) and committed.array is self.array
        return (self.array[self.start : self.stop],) if related else None

    @classmethod
    def edited(cls, committed: Any, *edits: Any) -> "Filling":
        (block,) = edits
        start, stop = committed.stop, committed.stop + len(block)
        committed.array[start:stop] = block
        return cls(committed.array, start, stop)

    def prepare(self) -> Any:
        return self.array if self.stop == len(self.array) else self

    def commit(self) -> "Filling":
        return self
