"""Reads and writes PNG files. Pillow inflates the pixels, and the rest follows TensorFlow's libpng."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.images.image_formats import PNG_MAGIC, grey, opened, saved, with_channels
from fnmesh_worker.kernels.registry import Array

_CHANNELS = {0: 1, 4: 2, 2: 3, 6: 4}  # by colour type, but for palettes
_PALETTE = 3
_DEPTH_AT, _COLOUR_TYPE_AT = 24, 25
# A chunk's length and name come before its data, and its checksum after.
_HEAD, _TAIL = struct.Struct(">I4s"), struct.Struct(">I")
_GAMMA_UNIT, _SRGB_GAMMA, _NEGLIGIBLE_GAMMA = 100_000, 45_455, 5_000
_PLAUSIBLE_GAMMAS = range(16, 625_000_001)


def read_png(contents: bytes, channels: int) -> Array:
    """Decodes a PNG. The pixels are uint16 if the file's are."""
    essential, notes = _without_notes(contents)
    with opened(essential, "PNG") as image:
        depth, colour_type, key = essential[_DEPTH_AT], essential[_COLOUR_TYPE_AT], notes.get(b"tRNS")
        stored = _CHANNELS.get(colour_type, 3 + (key is not None))
        if depth == 16:
            pixels = _read_deep(essential, stored)
        else:
            if colour_type == _PALETTE and key is not None:
                image.info["transparency"] = key
            pixels = np.atleast_3d(image.convert(("L", "LA", "RGB", "RGBA")[stored - 1]))
    if channels == 4 and stored % 2:
        pixels = np.concatenate([pixels, _alpha(pixels, depth, key)], 2)
    if channels == 1 and stored >= 3 and abs((gamma := _gamma(notes)) - _GAMMA_UNIT) > _NEGLIGIBLE_GAMMA:
        return _grey_of_light(pixels[..., :3], gamma / _GAMMA_UNIT)
    return with_channels(pixels, channels)


def _without_notes(contents: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """Returns the file with only its critical chunks, and the data of the notes that count.

    Pillow would refuse a file for a long or damaged note, which libpng passes over.
    """
    critical: list[bytes] = []
    notes: dict[bytes, bytes] = {}
    lengths: dict[bytes, int] = {}
    for name, chunk in _chunks(contents):
        if name[:1].isupper():
            critical.append(chunk)
            lengths[name] = len(chunk) - _HEAD.size - _TAIL.size
            continue
        data = chunk[_HEAD.size : -_TAIL.size]
        if _counts(name, data, contents[: _COLOUR_TYPE_AT + 1], lengths) and chunk == _chunk(name, data):
            notes.setdefault(name, data)
    return b"".join([PNG_MAGIC, *critical]), notes


def _counts(name: bytes, data: bytes, header: bytes, earlier: dict[bytes, int]) -> bool:
    """Returns whether libpng heeds a note, given the lengths of the critical chunks before it."""
    if b"IHDR" not in earlier or b"IDAT" in earlier or len(header) <= _COLOUR_TYPE_AT:
        return False
    if name != b"tRNS":
        is_gamma = name == b"gAMA" and len(data) == 4 and int.from_bytes(data) in _PLAUSIBLE_GAMMAS
        return b"PLTE" not in earlier and (is_gamma or (name == b"sRGB" and len(data) == 1))
    if header[_COLOUR_TYPE_AT] == _PALETTE:
        return 0 < len(data) <= min(earlier.get(b"PLTE", 0) // 3, 1 << header[_DEPTH_AT])
    return len(data) == 2 * _CHANNELS.get(header[_COLOUR_TYPE_AT], 0)


def _chunks(contents: bytes) -> Iterator[tuple[bytes, bytes]]:
    start, name = len(PNG_MAGIC), b""
    while name != b"IEND" and start + _HEAD.size <= len(contents):
        length, name = _HEAD.unpack_from(contents, start)
        if not name.isalpha():
            raise invalid("the PNG data is damaged: a chunk has no name")
        yield name, contents[start : (start := start + _HEAD.size + length + _TAIL.size)]


def _chunk(name: bytes, data: bytes) -> bytes:
    return _HEAD.pack(len(data), name) + data + _TAIL.pack(zlib.crc32(name + data))


def _read_deep(contents: bytes, channels: int) -> Array:
    """Decodes a PNG with 16 bits to a sample.

    Pillow keeps one byte of each colour sample, and the layout that it is told decides which.
    """

    def unpacked(layout: str) -> Array:
        with opened(contents, "PNG") as image:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
            return np.asarray(image)

    if channels == 1:
        return unpacked("I;16B")[..., None].astype(np.uint16)
    if channels == 2:
        return unpacked("RGBA").view(">u2").astype(np.uint16)
    bands = "RGBA"[:channels]
    return unpacked(f"{bands};16B").astype(np.uint16) << 8 | unpacked(f"{bands};16L")


def _alpha(pixels: Array, depth: int, key: bytes | None) -> Array:
    """Returns the alpha channel for a file that has none. `key` is the colour that stands for no colour."""
    most, most_stored = np.iinfo(pixels.dtype).max, (1 << depth) - 1
    if key is None:
        return np.full_like(pixels[..., :1], most_stored)  # TensorFlow does not stretch this to 8 bits
    colour = (np.frombuffer(key, ">u2") & most_stored) * (most // most_stored)
    return (pixels != colour).any(2, keepdims=True) * pixels.dtype.type(most)


def _gamma(notes: dict[bytes, bytes]) -> int:
    return _SRGB_GAMMA if b"sRGB" in notes else int.from_bytes(notes.get(b"gAMA", b"")) or _GAMMA_UNIT


def _grey_of_light(colour: Array, gamma: float) -> Array:
    """Mixes the colours as amounts of light, which libpng does for a file that states its gamma."""
    most = np.iinfo(colour.dtype).max
    to_light, from_light = (
        np.floor(most * np.linspace(0, 1, most + 1) ** power + 0.5).astype(colour.dtype)
        for power in (1 / gamma, gamma)
    )
    is_grey = (colour == colour[..., :1]).all(2, keepdims=True)
    return np.where(is_grey, colour[..., :1], from_light[grey(to_light[colour], rounds=True)])


def write_png(pixels: Array, compression: int) -> bytes:
    if pixels.dtype == np.uint8:
        return saved(pixels, "PNG", compress_level=compression)
    # Pillow cannot write 16-bit colour. Each row starts with a zero, for no filter.
    height, width, channels = pixels.shape
    rows = np.pad(pixels.astype(">u2").reshape(height, -1).view(np.uint8), [(0, 0), (1, 0)])
    colour_type = next(kind for kind, count in _CHANNELS.items() if count == channels)
    header = _chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 16, colour_type))
    return (
        PNG_MAGIC
        + header
        + _chunk(b"IDAT", zlib.compress(rows.tobytes(), compression))
        + _chunk(b"IEND", b"")
    )
