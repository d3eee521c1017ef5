"""What a bundle's index says: its tensors, and where the bytes of each lie."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from fnmesh_protos import dtypes, model_files, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, not_found, unimplemented
from fnmesh_protos.tf.bundle_pb2 import BundleEntryProto, BundleHeaderProto, TensorSliceProto
from fnmesh_storage.bundle import table
from fnmesh_storage.bundle.coding import Malformed, corrupt
from fnmesh_storage.files import Folder

FORMAT_VERSION = 1
_MAX_SHARDS = 99_999
_MAX_INDEX_BYTES = 1 << 30
_WHOLE_DIMENSION = -1


@dataclass(frozen=True)
class StoredSlice:
    """A box of a tensor's elements, stored in row-major order in one place."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Entry:
    key: str
    # TensorFlow's DataType. It stays a number so that one odd tensor does not spoil a checkpoint.
    data_type: int
    shape: tuple[int, ...]
    pieces: tuple[StoredSlice, ...] = field(repr=False)
    homes: tuple[tuple[int, str], ...] = ()  # if fnmesh saved it, the rows and the device of each shard

    @property
    def dtype(self) -> DType:
        """UNIMPLEMENTED for the quantized and narrow types that fnmesh lacks."""
        try:
            return dtypes.from_enum(self.data_type)
        except Error as error:
            raise Error(error.code, f"tensor {self.key!r} of the checkpoint: {error.message}") from None

    @property
    def is_readable(self) -> bool:
        try:
            return self.dtype not in (dtypes.VARIANT, dtypes.RESOURCE)
        except Error:
            return False

    @property
    def stored_bytes(self) -> int:
        return sum(piece.size for piece in self.pieces)


@dataclass(frozen=True)
class Index:
    shard_count: int
    entries: Mapping[str, Entry]


def shard_name(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05}-of-{count:05}"


def read_index(folder: Folder, prefix: str) -> Index:
    name = f"{prefix}.index"
    label = folder.describe(name)
    if not folder.exists(name):
        raise not_found(
            f"there is no checkpoint at {folder.describe(prefix)}, since {label} is missing; "
            "give the path of an index file without its `.index`"
        )
    with folder.open(name) as file:
        if file.size > _MAX_INDEX_BYTES:
            raise corrupt(label, f"{file.size} bytes are too many for an index")
        content = file.read()
    model_files.refuse_lfs_pointer(label, content)
    try:
        rows = table.decode(content)
        count = _shard_count(label, rows)
        # Keys that start with a zero byte belong to slices.
        entries = [_entry(key, rows, count) for key in rows if key[:1] not in (b"", b"\0")]
    except (Malformed, DecodeError) as error:
        raise corrupt(label, error) from None
    return Index(count, {entry.key: entry for entry in entries})


def _shard_count(label: str, rows: Mapping[bytes, bytes]) -> int:
    header = BundleHeaderProto.FromString(rows.get(b"", b""))
    if not 0 < header.num_shards <= _MAX_SHARDS:
        raise Malformed(f"its header counts {header.num_shards} data files")
    if header.endianness != BundleHeaderProto.LITTLE:
        raise unimplemented(f"{label} is big-endian; save the checkpoint on a little-endian machine")
    if header.version.min_consumer > FORMAT_VERSION or FORMAT_VERSION in header.version.bad_consumers:
        raise unimplemented(f"{label} is in a newer format than fnmesh reads; upgrade fnmesh")
    return header.num_shards


def _entry(key: bytes, rows: Mapping[bytes, bytes], shard_count: int) -> Entry:
    proto = BundleEntryProto.FromString(rows[key])
    name, shape = key.decode(errors="backslashreplace"), _shape(proto)
    if not proto.slices:
        homes = tuple((home.rows, home.device) for home in proto.homes)
        rows_of_shards = [count for count, _ in homes]
        if len(homes) > 1 and (min(rows_of_shards) < 1 or (sum(rows_of_shards),) != shape[:1]):
            raise Malformed(f"the shards of {name!r} do not have its rows")
        return Entry(name, proto.dtype, shape, (_piece(proto, (0,) * len(shape), shard_count),), homes)
    pieces = []
    for box in proto.slices:
        extents = _extents(box)
        row = rows.get(_slice_key(key, extents))
        if row is None or len(extents) != len(shape):
            raise Malformed(f"a slice of {name!r} is missing")
        stored = BundleEntryProto.FromString(row)
        piece = _piece(stored, tuple(start for start, _ in extents), shard_count)
        sizes = tuple(full if size == _WHOLE_DIMENSION else size for (_, size), full in zip(extents, shape))
        inside = all(0 <= start <= full - size for start, size, full in zip(piece.corner, sizes, shape))
        if stored.dtype != proto.dtype or piece.shape != sizes or not inside:
            raise Malformed(f"a slice of {name!r} does not fit it")
        pieces.append(piece)
    return Entry(name, proto.dtype, shape, tuple(sorted(pieces, key=lambda piece: piece.corner)))


def tiles_exactly(entry: Entry) -> bool:
    """Returns whether each element of a tensor is in just one piece."""
    pieces = [piece for piece in entry.pieces if math.prod(piece.shape)]
    if sum(math.prod(piece.shape) for piece in pieces) != math.prod(entry.shape):
        return False
    # Pieces are sorted by their first row, so only those that reach this row can overlap the next.
    reaching: list[StoredSlice] = []
    for piece in pieces:
        reaching = [other for other in reaching if other.corner[0] + other.shape[0] > piece.corner[0]]
        if any(_overlap(piece, other) for other in reaching):
            return False
        reaching.append(piece)
    return True


def _overlap(a: StoredSlice, b: StoredSlice) -> bool:
    return all(i < j + n and j < i + m for i, m, j, n in zip(a.corner, a.shape, b.corner, b.shape))


def _shape(proto: BundleEntryProto) -> tuple[int, ...]:
    shape = tensors.shape_from_proto(proto.shape)
    try:
        tensors.count_elements(shape)
    except Error:
        raise Malformed(f"a tensor has the shape {tensors.describe_shape(shape)}") from None
    return shape or ()


def _piece(proto: BundleEntryProto, corner: tuple[int, ...], shard_count: int) -> StoredSlice:
    if not 0 <= proto.shard_id < shard_count or proto.offset < 0 or proto.size < 0:
        raise Malformed("a tensor lies outside the data files")
    return StoredSlice(corner, _shape(proto), proto.shard_id, proto.offset, proto.size, proto.crc32c)


def _extents(box: TensorSliceProto) -> list[tuple[int, int]]:
    return [(e.start, e.length if e.HasField("length") else _WHOLE_DIMENSION) for e in box.extent]


def _slice_key(key: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Returns a zero, the tensor's key, its rank and the extents, each in a code that sorts as its
    values do.
    """
    escaped = b"".join({0: b"\x00\xff", 0xFF: b"\xff\x00"}.get(byte, bytes([byte])) for byte in key)
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8)
    numbers = b"".join(_ordered_signed(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + bytes([len(rank)]) + rank + numbers


def _ordered_signed(number: int) -> bytes:
    """Encodes a number as two's complement in n bytes, with the first n bits flipped to tell the length."""
    length = max(number, ~number).bit_length() // 7 + 1
    return ((number % (1 << 8 * length)) ^ (((1 << length) - 1) << 7 * length)).to_bytes(length)
