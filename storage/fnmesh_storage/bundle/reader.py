"""Reads the tensors of a checkpoint: whole, by rows, or as a stream of blocks."""

import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from fnmesh_protos import buffers, dtypes, model_files
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import exhausted, invalid, not_found, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_storage.bundle.coding import Malformed, corrupt
from fnmesh_storage.bundle.cursors import NumberCursor, StringCursor
from fnmesh_storage.bundle.index import Entry, StoredSlice, read_index, shard_name, tiles_exactly
from fnmesh_storage.files import File, Folder

BLOCK_BYTES = 16 << 20


class BundleReader:
    """The checkpoint `prefix` in a folder. Opening it reads only the index. Threads may share it."""

    def __init__(self, folder: Folder, prefix: str) -> None:
        self.label = folder.describe(prefix)
        self._folder = folder
        self._prefix = prefix
        self._index = read_index(folder, prefix)
        self._shards: dict[int, File] = {}
        self._opening = threading.Lock()

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._index.entries

    def entry(self, key: str) -> Entry:
        if key not in self.entries:
            some = ", ".join(map(repr, list(self.entries)[:5])) or "none"
            raise not_found(
                f"the checkpoint {self.label} has no tensor {key!r} (its first keys: {some}); "
                "use one that was saved from these variables"
            )
        return self.entries[key]

    def check_files(self) -> None:
        """Fails now if a data file is missing or too short, without reading any tensor."""
        for entry in self.entries.values():
            for piece in entry.pieces:
                self._file_of(piece)

    def read(self, key: str, *, start: int = 0, stop: int | None = None) -> Tensor:
        """Returns a tensor or some of its rows, in aligned memory of its own.

        A checksum covers a whole tensor or slice, so its other rows are passed over too.
        """
        entry = self._readable(key)
        rows = self._rows(entry, start, stop)
        return next(self._stream(entry, rows, len(rows)))

    def blocks(
        self, key: str, max_bytes: int = BLOCK_BYTES, *, start: int = 0, stop: int | None = None
    ) -> Iterator[Tensor]:
        """Yields successive blocks of rows, each in fresh memory. There is at least one: a scalar is its own.

        A block passes `max_bytes` only if one row does, or its strings are longer than the tensor's mean.
        Corruption may show as late as in place of the last block, so trust none before then.
        """
        entry = self._readable(key)
        count, size = (
            _row_count(entry),
            max(entry.stored_bytes, math.prod(entry.shape) * entry.dtype.itemsize),
        )
        return self._stream(
            entry, self._rows(entry, start, stop), max_bytes * count // size if size else count
        )

    def close(self) -> None:
        with self._opening:
            while self._shards:
                self._shards.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _readable(self, key: str) -> Entry:
        """Holds the index's claims against the files, before any memory is spent on them."""
        entry = self.entry(key)
        what = f"tensor {key!r} of {self.label}"
        if entry.dtype in (dtypes.VARIANT, dtypes.RESOURCE):
            raise unimplemented(
                f"{what} is a {dtypes.name(entry.dtype)}, such as the state of a dataset iterator, which "
                "only TensorFlow can read; save the model without it"
            )
        for piece in entry.pieces:
            count = math.prod(piece.shape)
            fits = (
                piece.size >= count if entry.dtype == STRING else piece.size == count * entry.dtype.itemsize
            )
            if not fits:
                raise corrupt(what, f"{piece.size} bytes cannot be its {count} elements")
        if not tiles_exactly(entry):
            raise corrupt(what, "its slices overlap or leave gaps")
        files = {self._file_of(piece) for piece in entry.pieces}
        if entry.stored_bytes > sum(file.size for file in files):
            raise corrupt(what, "its slices share bytes")
        return entry

    def _rows(self, entry: Entry, start: int, stop: int | None) -> range:
        stop = _row_count(entry) if stop is None else stop
        if not 0 <= start <= stop <= _row_count(entry):
            raise invalid(
                f"tensor {entry.key!r} of {self.label} has {_row_count(entry)} rows, so rows {start} to "
                f"{stop} cannot be read; ask for a range within it"
            )
        return range(start, stop)

    def _file_of(self, piece: StoredSlice) -> File:
        with self._opening:
            if piece.shard not in self._shards:
                name = shard_name(self._prefix, piece.shard, self._index.shard_count)
                self._shards[piece.shard] = self._folder.open(name)
            file = self._shards[piece.shard]
        if piece.offset + piece.size > file.size:
            _refuse_lfs_pointer(file)
            file.require(piece.offset + piece.size)
        return file

    def _stream(self, entry: Entry, rows: range, step: int) -> Iterator[Tensor]:
        # A scalar is read as one row.
        pieces = entry.pieces if entry.shape else [replace(entry.pieces[0], corner=(0,), shape=(1,))]
        cursors: dict[StoredSlice, NumberCursor | StringCursor] = {}
        start, stop, step = rows.start, rows.stop, max(step, 1)
        for low in range(start, max(stop, start + 1), step):
            high = min(low + step, stop)
            block = self._allocate(entry, (high - low, *entry.shape[1:]))
            for piece in pieces:
                top, bottom = piece.corner[0], piece.corner[0] + piece.shape[0]
                first, last = max(low, top), min(high, bottom)
                if first >= last or not math.prod(piece.shape):
                    continue
                columns = [slice(at, at + size) for at, size in zip(piece.corner[1:], piece.shape[1:])]
                try:
                    if piece not in cursors:
                        cursors[piece] = self._cursor(entry.dtype, piece)
                        cursors[piece].skip((first - top) * math.prod(piece.shape[1:]))
                    self._fill(entry, cursors[piece], block[first - low : last - low, *columns])
                    if last == min(bottom, stop):
                        cursors.pop(piece).finish()
                except Malformed as cause:
                    file = self._file_of(piece)
                    _refuse_lfs_pointer(file)
                    raise corrupt(f"tensor {entry.key!r} in {file.label}", cause) from None
            yield block if entry.shape or not len(block) else block.reshape(())

    def _cursor(self, dtype: DType, piece: StoredSlice) -> NumberCursor | StringCursor:
        file = self._file_of(piece)
        if dtype == STRING:
            return StringCursor(file, piece)
        return NumberCursor(file, piece, dtype.itemsize)

    def _fill(self, entry: Entry, cursor: NumberCursor | StringCursor, target: Tensor) -> None:
        if target.flags.c_contiguous:
            cursor.fill(target.reshape(-1))
        else:
            flat = self._allocate(entry, (target.size,))
            cursor.fill(flat)
            target[...] = flat.reshape(target.shape)

    def _allocate(self, entry: Entry, shape: tuple[int, ...]) -> Tensor:
        try:
            if entry.dtype == STRING:
                return np.empty(shape, STRING)
            return buffers.allocate(math.prod(shape) * entry.dtype.itemsize).view(entry.dtype).reshape(shape)
        except MemoryError:
            raise exhausted(
                f"tensor {entry.key!r} of {self.label} does not fit in memory; read it in smaller blocks"
            ) from None


def _row_count(entry: Entry) -> int:
    return entry.shape[0] if entry.shape else 1


def _refuse_lfs_pointer(file: File) -> None:
    model_files.refuse_lfs_pointer(file.label, file.head(model_files.HEAD_BYTES))
