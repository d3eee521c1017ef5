"""The sorted table of bytes that an index file is, in LevelDB's layout.

Blocks of rows come first, then a directory block that locates them, then a footer that locates it.
"""

import struct
from collections.abc import Iterator, Mapping

import cramjam

from fnmesh_storage.bundle.coding import Malformed, extend_crc, mask, read_varints, varint

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")
_PLAIN, _SNAPPY = 0, 1
_ROWS_PER_BLOCK = 1024
# More than Snappy or shared prefixes ever save, so only a bad file asks for more memory than this.
_MAX_EXPANSION = 64


def decode(content: bytes) -> dict[bytes, bytes]:
    if len(content) < _FOOTER_BYTES or not content.endswith(_MAGIC):
        raise Malformed("it is truncated, or is not the index of a checkpoint")
    (_, _, offset, size), _ = read_varints(content[-_FOOTER_BYTES:], 0, 4)
    rows: dict[bytes, bytes] = {}
    previous: bytes | None = None
    end = 0
    for _, handle in _rows(_block(content, offset, size)):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end:
            raise Malformed("its blocks overlap")
        end = offset + size
        for key, value in _rows(_block(content, offset, size)):
            if previous is not None and key <= previous:
                raise Malformed("its keys are out of order")
            rows[key], previous = value, key
    return rows


def encode(rows: Mapping[bytes, bytes]) -> bytes:
    content = bytearray()
    ordered = sorted(rows.items())
    directory = []
    for start in range(0, len(ordered), _ROWS_PER_BLOCK):
        block = ordered[start : start + _ROWS_PER_BLOCK]
        directory.append((block[-1][0], _append_block(content, block)))
    # The first is a block of extensions, which must be there although bundles have none.
    handles = _append_block(content, []) + _append_block(content, directory)
    return bytes(content) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _block(content: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + _TRAILER.size > len(content):
        raise Malformed("a block lies past its end")
    compression, checksum = _TRAILER.unpack_from(content, end)
    if mask(extend_crc(0, content[offset : end + 1])) != checksum:
        raise Malformed("a block does not match its checksum")
    block = content[offset:end]
    if compression == _PLAIN:
        return block
    if compression != _SNAPPY:
        raise Malformed(f"a block has the unknown compression {compression}")
    (expanded_size,), _ = read_varints(block, 0, 1)
    if expanded_size > size * _MAX_EXPANSION:
        raise Malformed("a compressed block claims an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise Malformed("a compressed block cannot be expanded") from error


def _rows(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    # The block ends with offsets for seeking, and their count. Reading every row needs none of them.
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    if end < 0:
        raise Malformed("a block is too short")
    key, position, budget = b"", 0, len(block) * _MAX_EXPANSION
    while position < end:
        (shared, fresh, size), position = read_varints(block, position, 3)
        budget -= shared
        if shared > len(key) or position + fresh + size > end or budget < 0:
            raise Malformed("a row does not fit its block")
        key = key[:shared] + block[position : position + fresh]
        position += fresh + size
        yield key, block[position - size : position]


def _append_block(content: bytearray, rows: list[tuple[bytes, bytes]]) -> bytes:
    """Returns the block's handle. No key shares a prefix, so a reader can seek to any row."""
    block = bytearray()
    starts = []
    for key, value in rows:
        starts.append(len(block))
        block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
    starts = starts or [0]
    block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
    handle = varint(len(content)) + varint(len(block))
    content += block + _TRAILER.pack(_PLAIN, mask(extend_crc(0, block + bytes([_PLAIN]))))
    return handle
