"""The ops that decode and encode images. Like TensorFlow's, most decoders take any of the formats."""

import numpy as np

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.images import image_formats as formats
from fnmesh_worker.kernels.images import png
from fnmesh_worker.kernels.registry import Array, host_kernel

_UINT8: DType = np.dtype(np.uint8)
_JPEG_CHANNELS = {"": (1, 3), "grayscale": (1,), "rgb": (3,)}
_DENSITY_UNITS = {"in": 1, "cm": 2}


def _file(contents: Tensor, *accepted: str) -> bytes:
    if contents.ndim:
        raise invalid(f"contents must be a scalar, not of shape {contents.shape}")
    data: bytes = contents.item()
    if (name := formats.format_of(data)) not in accepted:
        raise invalid(f"this op cannot decode {name} data; use DecodeImage")
    return data


def _decoded(
    data: bytes,
    channels: int,
    dtype: DType,
    most_frames: int | None,
    ratio: int = 1,
    fast_dct: bool = True,
    smooth_chroma: bool = True,
) -> Array:
    """Returns the frames, along a first axis."""
    name = formats.format_of(data)
    if channels not in {"JPEG": (0, 1, 3), "GIF": (0, 3)}.get(name, (0, 1, 3, 4)):
        raise invalid(f"{name} data cannot be decoded to {channels} channels; use 0 for those that it has")
    if name == "GIF":
        frames = formats.read_gif(data, most_frames)
    elif name == "WEBP":
        if dtype != _UINT8:
            raise invalid(f"WebP data cannot be decoded to {dtype}; decode it to uint8 and convert that")
        frames = formats.read_webp(data, channels, most_frames)
    elif name == "JPEG":
        frames = formats.read_jpeg(data, channels, ratio, fast_dct, smooth_chroma)[None]
    else:
        frames = (png.read_png if name == "PNG" else formats.read_bmp)(data, channels)[None]
    if dtype == frames.dtype:
        return frames
    if dtype == np.float32:
        return frames * np.float32(1 / np.iinfo(frames.dtype).max)
    # Only libpng stretches 8 bits over the whole 16-bit range.
    return frames >> 8 if dtype == _UINT8 else frames * np.uint16(257 if name == "PNG" else 256)


def _still(frames: Array) -> Array:
    if len(frames) > 1:
        raise invalid("the GIF is animated; decode it with DecodeGif or DecodeImage")
    return frames[0]


@host_kernel("DecodeImage")
def decode_image(contents: Tensor, *, channels: int, dtype: DType, expand_animations: bool) -> Array:
    data = _file(contents, "JPEG", "PNG", "GIF", "BMP", "WEBP")
    animated = expand_animations and formats.format_of(data) in ("GIF", "WEBP")
    return _decoded(data, channels, dtype, None) if animated else _decoded(data, channels, dtype, 1)[0]


@host_kernel("DecodePng")
def decode_png(contents: Tensor, *, channels: int, dtype: DType) -> Array:
    return _still(_decoded(_file(contents, "JPEG", "PNG", "GIF"), channels, dtype, 2))


@host_kernel("DecodeGif")
def decode_gif(contents: Tensor) -> Array:
    return _decoded(_file(contents, "JPEG", "PNG", "GIF"), 3, _UINT8, None)


@host_kernel("DecodeWebP")
def decode_webp(contents: Tensor, *, channels: int) -> Array:
    return _decoded(_file(contents, "WEBP"), channels, _UINT8, None)


@host_kernel("DecodeBmp")
def decode_bmp(contents: Tensor, *, channels: int) -> Array:
    return _decoded(_file(contents, "BMP"), channels, _UINT8, 1)[0]


@host_kernel("DecodeJpeg", "DecodeAndCropJpeg")
def decode_jpeg(
    contents: Tensor,
    window: Tensor | None = None,
    *,
    channels: int,
    ratio: int,
    fancy_upscaling: bool,
    dct_method: str,
) -> Array:
    if ratio not in (1, 2, 4, 8) or dct_method not in ("", "INTEGER_FAST", "INTEGER_ACCURATE"):
        raise invalid(
            f"ratio {ratio} must be 1, 2, 4 or 8, "
            f"and dct_method {dct_method!r} empty, INTEGER_FAST or INTEGER_ACCURATE"
        )
    data = _file(contents, "JPEG", "PNG", "GIF") if window is None else _file(contents, "JPEG")
    pixels = _still(
        _decoded(data, channels, _UINT8, 2, ratio, dct_method != "INTEGER_ACCURATE", fancy_upscaling)
    )
    if window is None:
        return pixels
    if window.shape == (4,):
        top, left, height, width = window.tolist()
        crop = pixels[top : top + height, left : left + width]
        if min(top, left) >= 0 and crop.size and crop.shape[:2] == (height, width):
            return crop
    raise invalid(f"crop_window {window.tolist()} must be [y, x, height, width] within {pixels.shape[:2]}")


@host_kernel("ExtractJpegShape")
def extract_jpeg_shape(contents: Tensor) -> tuple[int, int, int]:
    return formats.jpeg_shape(_file(contents, "JPEG"))


@host_kernel("EncodeJpeg")
def encode_jpeg(
    image: Tensor,
    *,
    format: str = "",
    quality: int,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: str = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: str = "",
) -> bytes:
    if image.ndim != 3 or not image.size or image.shape[2] not in _JPEG_CHANNELS[format]:
        raise invalid(
            f"an image of shape {image.shape} must have pixels, and channels in {_JPEG_CHANNELS[format]}"
        )
    if not 0 <= quality <= 100:
        raise invalid(f"quality must be in [0, 100], not {quality}")
    return formats.write_jpeg(
        image,
        (_DENSITY_UNITS[density_unit], x_density & 0xFFFF, y_density & 0xFFFF),
        quality=max(quality, 1),
        progressive=progressive,
        optimize=optimize_size,
        subsampling="4:2:0" if chroma_downsampling and image.shape[2] == 3 else "4:4:4",
        xmp=as_bytes(xmp_metadata),
    )


@host_kernel("EncodeJpegVariableQuality")
def encode_jpeg_variable_quality(image: Tensor, quality: Tensor) -> bytes:
    if quality.ndim:
        raise invalid(f"quality must be a scalar, not of shape {quality.shape}")
    return encode_jpeg(image, quality=int(quality))


@host_kernel("EncodePng")
def encode_png(images: Tensor, *, compression: int) -> Tensor:
    if images.ndim < 3 or not images.size or images.shape[-1] > 4:
        raise invalid(
            f"images must be [..., height, width, 1 to 4] and not empty, not of shape {images.shape}"
        )
    if not -1 <= compression <= 9:
        raise invalid(f"compression must be in [-1, 9], not {compression}")
    files = [png.write_png(image, compression) for image in images.reshape(-1, *images.shape[-3:])]
    return np.array(files, STRING).reshape(images.shape[:-3])
