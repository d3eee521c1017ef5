"""Writes a checkpoint, one tensor after another."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import Error, failed_precondition, invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.tf.bundle_pb2 import BundleEntryProto, BundleHeaderProto
from fnmesh_protos.tf.graph_pb2 import VersionDef
from fnmesh_storage.bundle import table
from fnmesh_storage.bundle.coding import extend_crc, mask, varint
from fnmesh_storage.bundle.index import FORMAT_VERSION, read_index, shard_name
from fnmesh_storage.files import Folder, Output
from fnmesh_storage.files.base import translate_errors

_CHUNK_BYTES = 4 << 20


@contextmanager
def write_bundle(folder: Folder, prefix: str) -> Iterator["BundleWriter"]:
    """Writes the checkpoint `prefix`, which replaces any earlier one when the block ends without error.

    The names of data files hold their count. So a checkpoint with one data file is replaced by one with
    two, the second empty, and the other way round: no old file is touched until the index is swapped,
    in one step. Two writers must not share a prefix at the same time.
    """
    earlier = _earlier_shard_count(folder, prefix)
    count = 2 if earlier == 1 else 1
    with folder.create(shard_name(prefix, 0, count)) as output:
        writer = BundleWriter(output)
        yield writer
        index = writer.encode_index(count)
    for shard in range(1, count):
        folder.replace(shard_name(prefix, shard, count), b"")
    # The new data stays if this fails, since a store may have taken the index and lost only its answer.
    folder.replace(f"{prefix}.index", index)
    for shard in range(earlier):
        with suppress(Error):
            folder.remove(shard_name(prefix, shard, earlier))


class BundleWriter:
    """Takes tensors in any order of keys. Made by `write_bundle`."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._rows: dict[bytes, bytes] = {}
        self._unfinished: str | None = None

    def add(self, key: str, tensor: Tensor) -> None:
        self.add_blocks(key, tensor.dtype, tensor.shape, [tensor])

    def add_blocks(
        self,
        key: str,
        dtype: DType,
        shape: Sequence[int],
        blocks: Iterable[Tensor],
        homes: Sequence[tuple[int, str]] = (),
    ) -> None:
        """Writes a tensor from successive blocks of its rows, holding one at a time."""
        self._require_finished()
        if not key or key.startswith("\0") or key.encode() in self._rows:
            raise invalid(f"the key {key!r} is empty, reserved or taken; give each tensor a name of its own")
        if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
            raise invalid(f"{key!r} is a {dtypes.name(dtype)}; save only numbers, bools and strings")
        tensors.count_elements(shape)
        entry = BundleEntryProto(
            dtype=dtypes.to_enum(dtype), shape=tensors.shape_to_proto(shape), offset=self._output.size
        )
        entry.homes.extend(BundleEntryProto.Home(rows=rows, device=device) for rows, device in homes)
        self._unfinished = key
        chunks = _flat_chunks(key, dtype, tuple(shape), blocks)
        crc = self._write_strings(key, chunks) if dtype == STRING else self._write_numbers(chunks)
        entry.size, entry.crc32c = self._output.size - entry.offset, mask(crc)
        self._rows[key.encode()] = entry.SerializeToString()
        self._unfinished = None

    def encode_index(self, shard_count: int) -> bytes:
        self._require_finished()
        header = BundleHeaderProto(num_shards=shard_count, version=VersionDef(producer=FORMAT_VERSION))
        return table.encode({b"": header.SerializeToString(), **self._rows})

    def _require_finished(self) -> None:
        if self._unfinished is not None:
            raise failed_precondition(f"writing {self._unfinished!r} failed; start the checkpoint again")

    def _write_numbers(self, chunks: Iterable[Tensor]) -> int:
        crc = 0
        for chunk in chunks:
            raw = chunk.view(np.uint8)
            crc = extend_crc(crc, raw)
            self._output.write(raw.data)
        return crc

    def _write_strings(self, key: str, chunks: Iterable[Tensor]) -> int:
        crc = 0
        # All the lengths go before any of the bytes, so those must wait somewhere.
        with tempfile.SpooledTemporaryFile(_CHUNK_BYTES) as waiting:
            for chunk in chunks:
                if not all(isinstance(item, bytes) and len(item) < 1 << 32 for item in chunk):
                    raise invalid(f"{key!r} holds something other than bytes under 4 GiB; encode its strings")
                lengths = [len(item) for item in chunk]
                crc = extend_crc(crc, np.array(lengths, np.uint32))
                self._output.write(b"".join(map(varint, lengths)))
                with translate_errors("write", f"a temporary file for {key!r}"):
                    for item in chunk:
                        waiting.write(item)
            waiting.seek(0)
            content = mask(crc).to_bytes(4, "little")
            while content:
                crc = extend_crc(crc, content)
                self._output.write(content)
                content = waiting.read(_CHUNK_BYTES)
        return crc


def _flat_chunks(
    key: str, dtype: DType, shape: tuple[int, ...], blocks: Iterable[Tensor]
) -> Iterator[Tensor]:
    """Checks the blocks, and cuts them up so that a strided or broadcast one is never copied whole."""
    rows, expected = 0, shape[0] if shape else 1
    for block in blocks:
        if block.dtype != dtype or block.ndim != len(shape) or block.shape[1:] != shape[1:]:
            raise invalid(
                f"{key!r} is {dtypes.name(dtype)} {describe_shape(shape)}, but a block of it is "
                f"{dtypes.name(block.dtype)} {describe_shape(block.shape)}; give blocks of whole rows"
            )
        block = np.atleast_1d(block)
        rows += len(block)
        if rows > expected:
            break
        if block.size:
            step = max(_CHUNK_BYTES * len(block) // block.nbytes, 1)
            for start in range(0, len(block), step):
                yield np.ascontiguousarray(block[start : start + step]).reshape(-1)
    if rows != expected:
        raise invalid(f"{key!r} has {expected} rows, but its blocks hold {rows}; give each row once")


def _earlier_shard_count(folder: Folder, prefix: str) -> int:
    try:
        return read_index(folder, prefix).shard_count
    except Error as error:
        # Any other failure may be hiding a good checkpoint.
        if error.code in (StatusCode.NOT_FOUND, StatusCode.DATA_LOSS):
            return 0
        raise
