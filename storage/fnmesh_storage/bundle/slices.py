"""The part of a checkpoint's tensor that a restore op asks for."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_storage.bundle.reader import BLOCK_BYTES, BundleReader

_LEAST_BLOCKS, _LEAST_BLOCK_BYTES = 8, 8 << 20
_EXTENT = re.compile(r"([0-9]{1,18}),([0-9]{1,18})")


@dataclass(frozen=True)
class TensorSlice:
    reader: BundleReader
    key: str
    dtype: DType
    box: tuple[slice, ...]
    size: int  # roughly, for strings

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(extent.stop - extent.start for extent in self.box)

    def blocks(self) -> Iterator[Tensor]:
        """Yields successive blocks of its rows. Corruption may show as late as in place of the last."""
        if not self.box:
            return self.reader.blocks(self.key)
        rows, *columns = self.box
        # With several blocks, one is sent while the next is read, and they can reuse each other's memory.
        most = min(max(self.size // _LEAST_BLOCKS, _LEAST_BLOCK_BYTES), BLOCK_BYTES)
        blocks = self.reader.blocks(self.key, most, start=rows.start, stop=rows.stop)
        return (block[:, *columns] for block in blocks)

    def read(self) -> Tensor:
        if not self.box:
            return self.reader.read(self.key)
        rows, *columns = self.box
        return self.reader.read(self.key, start=rows.start, stop=rows.stop)[:, *columns]


def select(reader: BundleReader, key: str, spec: str = "", dtype: DType | None = None) -> TensorSlice:
    """Returns a tensor of the checkpoint, or a slice of one.

    `spec` is empty for the whole tensor, or its shape and a part, as in "10 4 0,5:-".
    """
    entry = reader.entry(key)
    what = f"tensor {key!r} of {reader.label}"
    cure = "use the checkpoint that was saved with this model"
    if dtype is not None and dtype != entry.dtype:
        raise invalid(f"{what} is {dtypes.name(entry.dtype)}, not {dtypes.name(dtype)}; {cure}")
    box = _box(spec, entry.shape) if spec else tuple(slice(0, size) for size in entry.shape)
    if box is None:
        raise invalid(f"{what} has shape {describe_shape(entry.shape)}, and no slice {spec!r}; {cure}")
    count = math.prod(extent.stop - extent.start for extent in box)
    text = entry.stored_bytes * count // max(math.prod(entry.shape), 1) if entry.dtype == dtypes.STRING else 0
    return TensorSlice(reader, key, entry.dtype, box, count * entry.dtype.itemsize + text)


def _box(spec: str, shape: tuple[int, ...]) -> tuple[slice, ...] | None:
    *sizes, extents = spec.split(" ")
    if sizes != list(map(str, shape)) or extents.count(":") != len(shape) - 1:
        return None
    box = []
    for extent, size in zip(extents.split(":"), shape):
        found = _EXTENT.fullmatch(f"0,{size}" if extent == "-" else extent)
        if found is None or int(found[1]) + int(found[2]) > size:
            return None
        box.append(slice(int(found[1]), int(found[1]) + int(found[2])))
    return tuple(box)
