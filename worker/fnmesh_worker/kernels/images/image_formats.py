"""Reads and writes image files, giving the pixels that TensorFlow's own libraries do.

Pixels are [height, width, channels]. A `channels` of 0 asks for those that the file has.
"""

import io
import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.registry import Array
from fnmesh_worker.memory import budget

_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_MAGIC = {"JPEG": b"\xff\xd8\xff", "PNG": _PNG_MAGIC, "GIF": b"GIF8", "BMP": b"BM", "WEBP": b"RIFF"}
_PNG_DEPTH_AT, _PNG_COLOUR_TYPE_AT = 24, 25
_PNG_CHANNELS = {0: 1, 4: 2, 2: 3, 6: 4}  # by colour type, but for palettes
_JFIF_DENSITY_AT = 13
# Pillow holds a pixel in four bytes, and copies it to convert it and to hand it over.
_BYTES_PER_PIXEL = 12


def format_of(contents: bytes) -> str:
    for name, magic in _MAGIC.items():
        if contents.startswith(magic):
            return name
    raise invalid(f"unknown image file format; it must be one of {', '.join(_MAGIC)}")


@contextmanager
def _opened(contents: bytes, name: str) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(contents), formats=[name]) as image:
            budget.reserve(_BYTES_PER_PIXEL * image.width * image.height * getattr(image, "n_frames", 1))
            yield image
    except (OSError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise invalid(f"the {name} data is damaged or too large: {error}") from error


def _with_channels(pixels: Array, channels: int) -> Array:
    has = pixels.shape[2]
    if channels in (0, has):
        return pixels
    colour, alpha = np.split(pixels, [1 if has < 3 else 3], 2)
    if channels >= 3:
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif has >= 3:
        # These are libpng's weights, out of 2**15. It rounds 16-bit samples and truncates 8-bit ones.
        grey = colour @ np.array([[9797], [19234], [3737]]) + (1 << 14) * (pixels.dtype == np.uint16)
        colour = (grey >> 15).astype(pixels.dtype)
    if channels % 2:
        return colour
    opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
    return np.concatenate([colour, opaque if has % 2 else alpha], 2)


def jpeg_shape(contents: bytes) -> tuple[int, int, int]:
    with _opened(contents, "JPEG") as image:
        return image.height, image.width, image.layers


def read_jpeg(contents: bytes, channels: int, ratio: int, fast_dct: bool, smooth_chroma: bool) -> Array:
    """Decodes a JPEG. TensorFlow's default is the fast transform with smooth chroma, which Pillow lacks."""
    import simplejpeg

    with _opened(contents, "JPEG") as image:
        by_pillow = partial(_read_any_jpeg, image, channels, ratio, fast_dct or not smooth_chroma)
        if image.mode == "CMYK":
            return by_pillow()
        colours = "GRAY" if (channels or image.layers) == 1 else "RGB"
        size = math.ceil(image.height / ratio), math.ceil(image.width / ratio)
        decode = partial(simplejpeg.decode_jpeg, contents, colours, fast_dct, not smooth_chroma, *size)
        with suppress(ValueError):
            return decode(strict=True)
        # Like TensorFlow, Pillow refuses a file that ends early, and passes over lesser damage.
        pixels = by_pillow()
        with suppress(ValueError):  # simplejpeg knows only the usual ways to sample chroma
            return decode(strict=False)
        return pixels


def _read_any_jpeg(image: Any, channels: int, ratio: int, is_fast: bool) -> Array:
    image.draft("L" if channels == 1 else None, (max(image.width // ratio, 1), max(image.height // ratio, 1)))
    scale = image.decoderconfig[0]
    image.decoderconfig = (scale, is_fast)
    pixels = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "CMYK" else image))
    # Pillow scales an image by no more than its size.
    return _with_channels(pixels[:: ratio // scale, :: ratio // scale], channels)


def read_png(contents: bytes, channels: int) -> Array:
    """Decodes a PNG. The pixels are uint16 if the file's are."""
    with _opened(contents, "PNG") as image:
        transparent = "transparency" in image.info
        stored = _PNG_CHANNELS.get(contents[_PNG_COLOUR_TYPE_AT], 3 + transparent)
        channels = channels or stored
        if contents[_PNG_DEPTH_AT] == 16:
            return _with_channels(_read_deep_png(contents, stored), channels)
        mode = ("L" if stored < 3 else "RGB") + ("A" if transparent or stored % 2 == 0 else "")
        return _with_channels(np.atleast_3d(np.asarray(image.convert(mode))), channels)


def _read_deep_png(contents: bytes, channels: int) -> Array:
    """Decodes a PNG with 16 bits to a sample.

    Pillow keeps one byte of each colour sample, and the layout that it is told decides which.
    """

    def unpacked(layout: str) -> Array:
        with _opened(contents, "PNG") as image:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
            return np.asarray(image)

    if channels == 1:
        return unpacked("I;16B")[..., None].astype(np.uint16)
    if channels == 2:
        return unpacked("RGBA").view(">u2").astype(np.uint16)
    bands = "RGBA"[:channels]
    return unpacked(f"{bands};16B").astype(np.uint16) << 8 | unpacked(f"{bands};16L")


def read_gif(contents: bytes, most_frames: int | None) -> Array:
    """Returns the frames, along a first axis. What no frame has drawn is black."""
    from PIL import ImageSequence

    with _opened(contents, "GIF") as image:
        frames = itertools.islice(ImageSequence.Iterator(image), most_frames)
        pixels = np.stack([np.asarray(frame.convert("RGBA")) for frame in frames])
    return pixels[..., :3] * (pixels[..., 3:] > 0)


def read_webp(contents: bytes, channels: int, most_frames: int | None) -> Array:
    """Returns the frames, along a first axis. An animation always gets an alpha channel."""
    from PIL import ImageSequence

    with _opened(contents, "WEBP") as image:
        mode = "RGBA" if image.is_animated else image.mode
        if channels and not channels == len(mode) == len(image.mode):
            raise invalid(f"this WebP data cannot be decoded to {channels} channels; use 0 for its own")
        frames = itertools.islice(ImageSequence.Iterator(image), most_frames)
        return np.stack([np.asarray(frame.convert(mode)) for frame in frames])


def read_bmp(contents: bytes, channels: int) -> Array:
    """Decodes a BMP. TensorFlow reads the raw rows, where Pillow would apply a palette and drop the alpha."""
    if len(contents) < 32:
        raise invalid("the BMP data ends within its header")
    start, width, height, bits = struct.unpack_from("<10xi4xii2xh", contents)
    stored, row_size = bits // 8, (bits * width + 31) // 32 * 4
    if (
        bits not in (8, 24, 32)
        or width <= 0
        or not height
        or not 0 <= start <= len(contents) - row_size * abs(height)
    ):
        raise invalid("the BMP data must be whole and uncompressed, with 8, 24 or 32 bits to a pixel")
    rows = np.frombuffer(contents, np.uint8, row_size * abs(height), start).reshape(-1, row_size)
    pixels = rows[:: -1 if height > 0 else 1, : width * stored].reshape(-1, width, stored)
    return _with_channels(pixels[..., [2, 1, 0, 3][:stored] if stored > 1 else [0]], channels)


def _saved(pixels: Array, name: str, **options: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, name, **options)
    return file.getvalue()


def write_jpeg(pixels: Array, density: tuple[int, int, int], **options: Any) -> bytes:
    """Encodes a JPEG. The density is JFIF's unit, and the pixels to a unit across and down.

    Pillow knows only inches.
    """
    contents, fields = _saved(pixels, "JPEG", **options), struct.pack(">BHH", *density)
    return contents[:_JFIF_DENSITY_AT] + fields + contents[_JFIF_DENSITY_AT + len(fields) :]


def write_png(pixels: Array, compression: int) -> bytes:
    if pixels.dtype == np.uint8:
        return _saved(pixels, "PNG", compress_level=compression)
    # Pillow cannot write 16-bit colour. Each row starts with a zero, for no filter.
    height, width, channels = pixels.shape
    rows = np.pad(pixels.astype(">u2").reshape(height, -1).view(np.uint8), [(0, 0), (1, 0)])
    colour_type = next(kind for kind, count in _PNG_CHANNELS.items() if count == channels)
    header = b"IHDR" + struct.pack(">IIBB3x", width, height, 16, colour_type)
    chunks = header, b"IDAT" + zlib.compress(rows.tobytes(), compression), b"IEND"
    return _PNG_MAGIC + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
