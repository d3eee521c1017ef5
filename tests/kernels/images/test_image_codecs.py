import io
import struct
import zlib

import numpy as np
import simplejpeg
import tensorflow as tf
from PIL import Image

from tests.kernels.oracle import against_tensorflow, case, integers


def pixels(channels, dtype=np.uint8, seed=0):
    return integers(np.iinfo(dtype).max + 1, 19, 21, channels, dtype=dtype, seed=seed)


def saved(mode, name, side=None, **options):
    file = io.BytesIO()
    Image.fromarray(pixels(4 if "A" in mode else 3)[:side, :side]).convert(mode).save(file, name, **options)
    return file.getvalue()


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def written_png(colour_type, depth, *chunks):
    """A file of 16 by 16 pixels whose bytes are 0 or 1, or any if it has 8 bits to a sample."""
    row = 2 * depth * {2: 3, 6: 4}.get(colour_type, 1)
    rows = np.pad(integers(256 if depth == 8 else 2, 16, row, dtype=np.uint8), [(0, 0), (1, 0)])
    header = chunk(b"IHDR", struct.pack(">IIBB3x", 16, 16, depth, colour_type))
    data = chunk(b"IDAT", zlib.compress(rows.tobytes()))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, data, chunk(b"IEND", b"")])


def decoded(outputs):
    """Compressors may choose different bytes for the same pixels."""
    return [outputs[0].shape, *(tf.io.decode_png(file, dtype=tf.uint16) for file in outputs[0].ravel())]


JPEGS = [*(saved("RGB", "JPEG", subsampling=kind) for kind in (2, 1, 0)), saved("L", "JPEG")]
# A camera's file that was turned without loss has its chroma halved only down the columns.
JPEGS.insert(3, simplejpeg.encode_jpeg(pixels(3), colorsubsampling="440"))
JPEG = JPEGS[0]
DAMAGED_JPEGS = [JPEG[:-2] + b"stray" * 9 + JPEG[-2:], JPEG + b"trailer", JPEG[:-40]]
PNGS = [
    *(saved(mode, "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P")),
    saved("P", "PNG", transparency=40),
    *(tf.io.encode_png(pixels(channels, np.uint16)).numpy() for channels in (1, 2, 3, 4)),
]
PALETTE = chunk(b"PLTE", bytes(range(50, 170, 10)))
GAMMA = chunk(b"gAMA", struct.pack(">I", 55_556))
UNUSUAL_PNGS = [
    written_png(0, 1),
    written_png(0, 4, chunk(b"tRNS", b"\0\1")),
    written_png(2, 16, chunk(b"tRNS", b"\0\1" * 3)),
    written_png(3, 2, PALETTE),
    written_png(2, 8, GAMMA),
    written_png(6, 8, chunk(b"sRGB", b"\0")),
    written_png(2, 8, chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(3 << 20)))),
    written_png(2, 8, chunk(b"tEXt", b"note\0text")[:-1] + b"?"),
    # These notes are out of place or out of range.
    *(written_png(3, 2, PALETTE, chunk(b"tRNS", bytes(length))) for length in (0, 5, 300)),
    written_png(3, 2, chunk(b"tRNS", b"\0"), PALETTE, GAMMA),
    written_png(2, 8, chunk(b"gAMA", struct.pack(">I", 1))),
]
GIF = saved("P", "GIF")
ANIMATION = saved("P", "GIF", save_all=True, append_images=[Image.fromarray(pixels(3, seed=1))])
CLEARING_ANIMATION = saved(
    "P",
    "GIF",
    save_all=True,
    append_images=[Image.fromarray(pixels(3, seed=1)).convert("P")],
    disposal=2,
    transparency=52,
    optimize=False,
)
BMPS = [saved(mode, "BMP") for mode in ("RGB", "RGBA", "L")]
WEBPS = [
    saved("RGB", "WEBP"),
    saved("RGBA", "WEBP", lossless=True),
    saved("RGB", "WEBP", save_all=True, append_images=[Image.fromarray(pixels(3, seed=1))]),
]
FILES = [JPEG, PNGS[0], PNGS[-1], GIF, ANIMATION, BMPS[0]]
BROKEN = [
    b"",
    b"not an image",
    saved("RGB", "TIFF"),
    *(file[: len(file) // 2] for file in FILES[:4]),
    BMPS[0][:99],
]
INTERNAL_ERROR = {"empty": "TensorFlow reports an empty image as its own failure"}

CASES = [
    *(case("DecodeJpeg", file, channels=channels) for file in JPEGS for channels in (0, 1, 3, 4)),
    *(case("DecodeJpeg", file, ratio=ratio) for file in JPEGS[:2] for ratio in (2, 4, 8, 3)),
    *(case("DecodeJpeg", saved("RGB", "JPEG", side), ratio=ratio) for side in (2, 3) for ratio in (2, 4, 8)),
    *(case("DecodeJpeg", file, channels=3) for file in (*DAMAGED_JPEGS, saved("CMYK", "JPEG"))),
    *(case("DecodePng", file, channels=channels) for file in UNUSUAL_PNGS for channels in (1, 4)),
    case("DecodeGif", CLEARING_ANIMATION),
    case("DecodeJpeg", JPEG, dct_method="INTEGER_ACCURATE"),
    case("DecodeJpeg", JPEG, fancy_upscaling=False),
    *(
        case("DecodeAndCropJpeg", JPEGS[2], window)
        for window in ([2, 3, 10, 7], [10, 0, 10, 7], [-1, 0, 2, 2])
    ),
    *(case("ExtractJpegShape", file) for file in (JPEG, JPEGS[-1], GIF)),
    *(case("DecodePng", file, channels=channels) for file in PNGS for channels in (0, 1, 3, 4)),
    case("DecodePng", saved("1", "PNG")),
    *(case("DecodePng", file, dtype=np.uint16) for file in PNGS),
    *(case("DecodeBmp", file, channels=channels) for file in BMPS for channels in (0, 3, 4)),
    *(case(op, file) for op in ("DecodeGif", "DecodeJpeg", "DecodePng", "DecodeBmp") for file in FILES),
    *(
        case("DecodeImage", file, dtype=dtype)
        for file in FILES
        for dtype in (np.uint8, np.uint16, np.float32)
    ),
    *(case("DecodeWebP", file, channels=channels) for file in WEBPS for channels in (0, 1, 3, 4)),
    *(case("DecodeImage", file, expand_animations=expands) for file in WEBPS for expands in (True, False)),
    case("DecodeImage", WEBPS[0], dtype=np.float32),
    case("DecodeImage", WEBPS[0][:40]),
    case("DecodeImage", ANIMATION, expand_animations=False),
    *(case("DecodeImage", file) for file in BROKEN),
    *(case("EncodeJpeg", pixels(channels), skip=INTERNAL_ERROR) for channels in (3, 1, 4)),
    case("EncodeJpeg", pixels(3), quality=0, progressive=True, chroma_downsampling=False),
    case("EncodeJpeg", pixels(3), optimize_size=True, density_unit="cm", x_density=7, xmp_metadata="<x/>"),
    *(case("EncodeJpegVariableQuality", pixels(3), quality, skip=INTERNAL_ERROR) for quality in (60, 101)),
    *(
        case("EncodePng", pixels(channels, dtype), view=decoded)
        for channels in (3, 1, 2, 4)
        for dtype in (np.uint8, np.uint16)
    ),
    case("EncodePng", np.stack([pixels(3), pixels(3, seed=1)]), compression=9, view=decoded),
]
test_matches_tensorflow = against_tensorflow(CASES)
