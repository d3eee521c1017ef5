"""The ONNX forms of resizing.

Most gather, since ONNX's own Resize picks other neighbours and does not keep a flat area of integers exact.
"""

import math
from collections.abc import Sequence
from typing import Any

from fnmesh_worker.kernels.registry import onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import FLOAT32, INT64, Dim, Value, as_vector, elementwise

_EXACT_SCALES = (1, 2, 4, 8, 16)


def _new_lengths(images: Value, size: Value) -> list[Dim]:
    lengths = ox.integers(size)
    values.require(images.ndim == 4 and len(lengths) == 2)
    for length in (*images.shape[1:], *lengths):
        values.require(length >= 1)
    return lengths


def _sources(inputs: Dim, outputs: Dim, align_corners: bool, half_pixel_centers: bool) -> Value:
    """Returns where each output pixel lies, measured from the edge of the input if pixels have centres."""
    values.require(not (align_corners and half_pixel_centers))
    shrink = ox.minimum(outputs - 1, 1) if align_corners else 0
    before, after = (ox.cast(as_vector(length - shrink), FLOAT32) for length in (inputs, outputs))
    return (ox.cast(ox.arange(outputs), FLOAT32) + 0.5 * half_pixel_centers) * (before / after)


def _whole_scale(old: Dim, new: Dim) -> int:
    """Returns the small power of two by which a length is known to grow, or else 0."""
    (ours, sizes), (theirs, other_sizes) = values.factors_of(old), values.factors_of(new)
    return next((scale for scale in _EXACT_SCALES if (ours * scale, sizes) == (theirs, other_sizes)), 0)


def _pixels(images: Value, places: Value, axis: int) -> Value:
    inside = elementwise(
        "Min", elementwise("Max", ox.cast(places, INT64), 0), as_vector(images.shape[axis] - 1)
    )
    # As rows, the pixels stay whole. ONNX Runtime would otherwise gather each channel by itself.
    before, after = images.shape[:axis], images.shape[axis + 1 :]
    rows = ox.reshape(images, [math.prod(before), images.shape[axis], math.prod(after)])
    return ox.take(rows, inside, 1)


def _as_images(rows: Value, like: Value, axis: int) -> Value:
    return ox.reshape(rows, [*like.shape[:axis], rows.shape[1], *like.shape[axis + 1 :]])


@onnx_form("ResizeNearestNeighbor")
def resize_nearest(images: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    for axis, length in zip((2, 1), reversed(_new_lengths(images, size))):
        places = _sources(images.shape[axis], length, align_corners, half_pixel_centers)
        if align_corners:
            whole = elementwise("Floor", places)
            places = whole + elementwise("Floor", 2 * (places - whole))
        images = _as_images(_pixels(images, places, axis), images, axis)
    return images


@onnx_form("ResizeBilinear")
def resize_bilinear(images: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    lengths = _new_lengths(images, size)
    if list(images.shape[1:3]) == lengths and not (align_corners and half_pixel_centers):
        return ox.cast(images, FLOAT32)
    values.require(not (align_corners and half_pixel_centers))
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"

    def in_one_pass(*extent: Value | None, **attrs: Any) -> list[Value]:
        ox.require_finite(floats := ox.cast(images, FLOAT32))
        shape = [images.shape[0], *lengths, images.shape[3]]
        attrs |= {"mode": "linear", "coordinate_transformation_mode": mode}
        return [values.emit("Resize", [floats, None, *extent], shape, **attrs)]

    def to_lengths() -> list[Value]:
        return in_one_pass(None, ox.from_elements(lengths), axes=(1, 2))

    def by_axis() -> list[Value]:
        resized = images
        for axis in (2, 1):
            sources = _sources(images.shape[axis], lengths[axis - 1], align_corners, half_pixel_centers)
            resized = _interpolated(resized, axis, sources, half_pixel_centers)
        return [resized]

    scales = [*map(_whole_scale, images.shape[1:3], lengths)]
    if all(scales) and not align_corners:
        # Constant scales let ONNX Runtime keep the layout of the convolutions around it.
        return in_one_pass(values.constant([1, *scales, 1], FLOAT32))[0]
    # This includes an image that has the size already, whose infinities TensorFlow only copies.
    is_exact = _has_exact_weights(images.shape[1:3], lengths, align_corners)
    if isinstance(is_exact, Value):
        return ox.choose(is_exact, to_lengths, by_axis)[0]
    return (to_lengths() if is_exact else by_axis())[0]


def _has_exact_weights(old: Sequence[Dim], new: Sequence[Dim], align_corners: bool) -> bool | Value:
    """Returns whether ONNX's Resize would weigh by short binary fractions, as TensorFlow then does too."""
    spans = [(before - int(align_corners), after - int(align_corners)) for before, after in zip(old, new)]
    if all(isinstance(length, int) for length in (*old, *new)):
        return all(
            length == 1 or any(before * scale == after for scale in _EXACT_SCALES)
            for length, (before, after) in zip(old, spans)
        )
    fits = []
    for length, new_length, (before, after) in zip(map(as_vector, old), map(as_vector, new), spans):
        matches = ox.equal(as_vector(before) * values.constant(_EXACT_SCALES, INT64), as_vector(after))
        fits.append((ox.any_along(matches, [0]) | ox.equal(length, 1)) & (length >= 1) & (new_length >= 1))
    return ox.reshape(fits[0] & fits[1], [])


def _interpolated(images: Value, axis: int, sources: Value, half_pixel_centers: bool) -> Value:
    places = sources - 0.5 * half_pixel_centers
    below = elementwise("Floor", places)
    low, high = (
        ox.cast(_as_images(_pixels(images, side, axis), images, axis), FLOAT32)
        for side in (below, elementwise("Ceil", places))
    )
    shares = ox.with_new_axes(places - below, range(1, 4 - axis))
    if axis == 2:  # ONNX Runtime would broadcast slowly over a few channels
        shares = ox.broadcast_to(shares, low.shape[2:])
    return low + (high - low) * shares
