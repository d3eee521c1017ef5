"""Colour spaces and colour adjustments."""

import numpy as np

from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_worker.kernels.numerics import sum_over, widened
from fnmesh_worker.kernels.registry import Array, Xp, kernel


def _channels(images: Array) -> tuple[Array, Array, Array]:
    if images.shape[-1:] != (3,):
        refusal = failed_precondition if images.ndim else invalid
        raise refusal(f"images must have 3 channels in their last dimension, not shape {images.shape}")
    images = widened(images)
    return images[..., 0], images[..., 1], images[..., 2]


def _check_adjustment(images: Array, amount: Array, rgb: bool = True) -> None:
    if images.ndim < 3 or amount.ndim or (rgb and images.shape[-1] != 3):
        raise invalid(
            f"images must be [..., height, width, {3 if rgb else 'channels'}] and the amount a scalar, "
            f"but their shapes are {images.shape} and {amount.shape}"
        )


def _hue_chroma_value(xp: Xp, images: Array) -> tuple[Array, Array, Array]:
    red, green, blue = _channels(images)
    value = xp.maximum(xp.maximum(red, green), blue)
    chroma = value - xp.minimum(xp.minimum(red, green), blue)
    sixth = 1 / xp.where(chroma > 0, chroma, 1) * (1 / 6)
    hue = xp.where(green == value, sixth * (blue - red) + 1 / 3, sixth * (red - green) + 2 / 3)
    hue = xp.where(red == value, sixth * (green - blue), hue)
    return xp.where(hue < 0, hue + 1, hue), chroma, value


def _saturation(xp: Xp, chroma: Array, value: Array) -> Array:
    return chroma / xp.where(value > 0, value, np.inf)


def _rgb(xp: Xp, hue: Array, chroma: Array, value: Array) -> Array:
    sector = 6 * hue
    lacks = (2 - abs(sector - 3), abs(sector - 2) - 1, abs(sector - 4) - 1)
    return xp.stack([value - chroma * xp.clip(lack, 0, 1) for lack in lacks], -1)


@kernel("RGBToHSV", costly=True)
def rgb_to_hsv(xp: Xp, images: Array) -> Array:
    hue, chroma, value = _hue_chroma_value(xp, images)
    return xp.stack([hue, _saturation(xp, chroma, value), value], -1)


@kernel("HSVToRGB", costly=True)
def hsv_to_rgb(xp: Xp, images: Array) -> Array:
    hue, saturation, value = _channels(images)
    return _rgb(xp, hue, saturation * value, value)


@kernel("AdjustHue", costly=True)
def adjust_hue(xp: Xp, images: Array, delta: Array) -> Array:
    _check_adjustment(images, delta)
    hue, chroma, value = _hue_chroma_value(xp, images)
    return _rgb(xp, hue + delta - xp.floor(hue + delta), chroma, value)


@kernel("AdjustSaturation", costly=True)
def adjust_saturation(xp: Xp, images: Array, scale: Array) -> Array:
    _check_adjustment(images, scale)
    hue, chroma, value = _hue_chroma_value(xp, images)
    return _rgb(xp, hue, xp.clip(_saturation(xp, chroma, value) * scale, 0, 1) * value, value)


@kernel("AdjustContrastv2", costly=True)
def adjust_contrast(xp: Xp, images: Array, factor: Array) -> Array:
    _check_adjustment(images, factor, rgb=False)
    images = widened(images)
    mean = sum_over(images, (-3, -2), keepdims=True) / (images.shape[-3] * images.shape[-2])
    return (images - mean) * factor + mean
