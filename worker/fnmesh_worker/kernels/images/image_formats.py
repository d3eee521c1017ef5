"""Reads and writes image files, giving the pixels that TensorFlow's own libraries do.

Pixels are [height, width, channels]. A `channels` of 0 asks for those that the file has.
"""

import io
import itertools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.registry import Array
from fnmesh_worker.memory import budget

PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_MAGIC = {"JPEG": b"\xff\xd8\xff", "PNG": PNG_MAGIC, "GIF": b"GIF8", "BMP": b"BM", "WEBP": b"RIFF"}
_JFIF_DENSITY_AT = 13
_JPEG_BLOCK = 8
# A marker that is followed by the length of its segment, and where a frame's segment has the height.
_JPEG_MARKER = re.compile(rb"\xff(?:(?P<frame>[\xc0-\xc3\xc9-\xcb])|[\xc4-\xcf\xda-\xfe])")
_JPEG_HEIGHT_AT = 3
# Pillow holds a pixel in four bytes, and copies it to convert it and to hand it over.
_BYTES_PER_PIXEL = 12


def format_of(contents: bytes) -> str:
    for name, magic in _MAGIC.items():
        if contents.startswith(magic):
            return name
    raise invalid(f"unknown image file format; it must be one of {', '.join(_MAGIC)}")


@contextmanager
def opened(contents: bytes, name: str) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(contents), formats=[name]) as image:
            budget.reserve(_BYTES_PER_PIXEL * image.width * image.height * getattr(image, "n_frames", 1))
            yield image
    except (OSError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise invalid(f"the {name} data is damaged or too large: {error}") from error


def with_channels(pixels: Array, channels: int) -> Array:
    has = pixels.shape[2]
    if channels in (0, has):
        return pixels
    colour, alpha = np.split(pixels, [1 if has < 3 else 3], 2)
    if channels >= 3:
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif has >= 3:
        colour = grey(colour, rounds=pixels.dtype == np.uint16)
    if channels % 2:
        return colour
    opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
    return np.concatenate([colour, opaque if has % 2 else alpha], 2)


def grey(colour: Array, rounds: bool) -> Array:
    """Mixes red, green and blue by libpng's weights, which are out of 2**15."""
    return ((colour @ np.array([[9797], [19234], [3737]]) + (1 << 14) * rounds) >> 15).astype(colour.dtype)


def jpeg_shape(contents: bytes) -> tuple[int, int, int]:
    with opened(contents, "JPEG") as image:
        return image.height, image.width, image.layers


def read_jpeg(contents: bytes, channels: int, ratio: int, fast_dct: bool, smooth_chroma: bool) -> Array:
    """Decodes a JPEG. TensorFlow's default is the fast transform with smooth chroma, which Pillow lacks."""
    import simplejpeg

    with opened(contents, "JPEG") as image:
        colours = "CMYK" if image.mode == "CMYK" else "GRAY" if (channels or image.layers) == 1 else "RGB"
        size = math.ceil(image.height / ratio), math.ceil(image.width / ratio)
        rows, columns = size
        if ratio > 1 and max(image.size) < _JPEG_BLOCK:
            # The decoder infers the ratio from a size, and several ratios give so small an image the same.
            contents, rows = _a_block_high(contents), _JPEG_BLOCK // ratio
        decode = partial(
            simplejpeg.decode_jpeg, contents, colours, fast_dct, not smooth_chroma, rows, columns
        )
        try:
            pixels = decode(strict=True)
        except ValueError:
            # Like TensorFlow, Pillow refuses a file that ends early, and passes over lesser damage.
            image.draft("L" if colours == "GRAY" else None, size[::-1])
            image.load()
            try:
                pixels = decode(strict=False)
            except ValueError:  # its header is damaged, or its chroma is sampled in an unusual way
                return np.atleast_3d(image.convert("L" if colours == "GRAY" else "RGB").resize(size[::-1]))
    pixels = pixels[: size[0]]
    if colours != "CMYK":
        return pixels
    inks = pixels if "adobe" in image.info else ~pixels
    return with_channels((inks[..., :3].astype(np.uint16) * inks[..., 3:] // 255).astype(np.uint8), channels)


def _a_block_high(contents: bytes) -> bytes:
    """Raises the stated height of a small JPEG to that of the one row of blocks which it holds."""
    at = 0
    while marker := _JPEG_MARKER.search(contents, at):
        at = marker.end()
        if marker["frame"]:
            at += _JPEG_HEIGHT_AT
            return contents[:at] + _JPEG_BLOCK.to_bytes(2) + contents[at + 2 :]
        at += int.from_bytes(contents[at : at + 2])
    raise invalid("the JPEG data is damaged: it has no frame")


def read_gif(contents: bytes, most_frames: int | None) -> Array:
    """Returns the frames, along a first axis. What no frame has drawn is black."""
    from PIL import ImageSequence

    with opened(contents, "GIF") as image:
        frames = []
        for frame in itertools.islice(ImageSequence.Iterator(image), most_frames):
            frames.append(np.asarray(frame.convert("RGBA")))
            image.dispose = None  # TensorFlow draws each frame over the last, whatever the file says
    pixels = np.stack(frames)
    return pixels[..., :3] * (pixels[..., 3:] > 0)


def read_webp(contents: bytes, channels: int, most_frames: int | None) -> Array:
    """Returns the frames, along a first axis. An animation always gets an alpha channel."""
    from PIL import ImageSequence

    with opened(contents, "WEBP") as image:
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
    return with_channels(pixels[..., [2, 1, 0, 3][:stored] if stored > 1 else [0]], channels)


def saved(pixels: Array, name: str, **options: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, name, **options)
    return file.getvalue()


def write_jpeg(pixels: Array, density: tuple[int, int, int], **options: Any) -> bytes:
    """Encodes a JPEG. The density is JFIF's unit, and the pixels to a unit across and down.

    Pillow knows only inches.
    """
    contents, fields = saved(pixels, "JPEG", **options), struct.pack(">BHH", *density)
    return contents[:_JFIF_DENSITY_AT] + fields + contents[_JFIF_DENSITY_AT + len(fields) :]
