"""One pass over the elements of a stored piece, taking its checksum on the way."""

import math

import numpy as np

from fnmesh_protos import buffers
from fnmesh_protos.tensors import Tensor
from fnmesh_storage.bundle.coding import Malformed, extend_crc, mask
from fnmesh_storage.bundle.index import StoredSlice
from fnmesh_storage.files import File

# A string is shorter than 4 GiB.
_MAX_LENGTH_BYTES = 5


class _Bytes:
    """The bytes of a piece, in order. Those that are skipped are read too, for the checksum."""

    def __init__(self, file: File, piece: StoredSlice) -> None:
        self.position = piece.offset
        self.crc = 0
        self._file = file
        self._piece = piece

    def fill(self, buffer: Tensor) -> None:
        for start in range(0, len(buffer), self._file.chunk_bytes):
            chunk = buffer[start : start + self._file.chunk_bytes]
            self._file.read_into(self.position, chunk.data)
            self.position += len(chunk)
            self.crc = extend_crc(self.crc, chunk)

    def skip(self, size: int) -> None:
        end = self.position + size
        if size:
            scratch = buffers.allocate(min(size, self._file.chunk_bytes))
            while self.position < end:
                self.fill(scratch[: end - self.position])

    def finish(self) -> None:
        self.skip(self._piece.offset + self._piece.size - self.position)
        if mask(self.crc) != self._piece.checksum:
            raise Malformed("its bytes do not match their checksum")


class NumberCursor:
    def __init__(self, file: File, piece: StoredSlice, item_size: int) -> None:
        self._bytes = _Bytes(file, piece)
        self._item_size = item_size

    def fill(self, flat: Tensor) -> None:
        raw = flat.view(np.uint8)
        self._bytes.fill(raw)
        if flat.dtype == np.bool_ and raw.max(initial=0) > 1:
            raise Malformed("a bool is neither 0 nor 1")

    def skip(self, count: int) -> None:
        self._bytes.skip(count * self._item_size)

    def finish(self) -> None:
        self._bytes.finish()


class StringCursor:
    """Strings are stored as all their lengths, a checksum of those, and then all their bytes."""

    def __init__(self, file: File, piece: StoredSlice) -> None:
        count = math.prod(piece.shape)
        head = file.read(piece.offset, min(piece.size, count * _MAX_LENGTH_BYTES + 4))
        self._lengths, end = _decode_lengths(head, count)
        crc = extend_crc(0, self._lengths)
        checksum = head[end : end + 4]
        if checksum != mask(crc).to_bytes(4, "little") or end + 4 + _total(self._lengths) != piece.size:
            raise Malformed("the lengths of its strings do not match their checksum or its size")
        self._bytes = _Bytes(file, piece)
        self._bytes.position += end + 4
        self._bytes.crc = extend_crc(crc, checksum)

    def fill(self, flat: Tensor) -> None:
        lengths = self._take_lengths(len(flat))
        raw = buffers.allocate(_total(lengths))
        self._bytes.fill(raw)
        content, ends = raw.data, np.cumsum(lengths, dtype=np.int64).tolist()
        flat[:] = [bytes(content[end - length : end]) for end, length in zip(ends, lengths.tolist())]

    def skip(self, count: int) -> None:
        self._bytes.skip(_total(self._take_lengths(count)))

    def finish(self) -> None:
        self._bytes.finish()

    def _take_lengths(self, count: int) -> Tensor:
        taken, self._lengths = self._lengths[:count], self._lengths[count:]
        return taken


def _total(lengths: Tensor) -> int:
    return int(lengths.sum(dtype=np.int64))


def _decode_lengths(head: bytes, count: int) -> tuple[Tensor, int]:
    """Decodes `count` varints together, since a vocabulary has millions, and also returns where they end."""
    raw = np.frombuffer(head, np.uint8)
    ends = np.flatnonzero(raw < 0x80)[:count] + 1
    widths = np.diff(ends, prepend=0)
    if len(ends) < count or widths.max(initial=0) > _MAX_LENGTH_BYTES:
        raise Malformed("the lengths of its strings cannot be read")
    lengths = np.zeros(count, np.uint32)
    for place in range(widths.max(initial=0)):
        longer = widths > place
        lengths[longer] |= (raw[(ends - widths + place)[longer]] & 0x7F).astype(np.uint32) << 7 * place
    return lengths, int(widths.sum())
