"""The ONNX forms of resizing.

Most gather, since ONNX's own Resize picks other neighbours and does not keep a flat area of integers exact.
"""

import math

import numpy as np

from fnmesh_worker.kernels.registry import onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import FLOAT32, INT64, Dim, Value, as_vector, elementwise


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
    return next((scale for scale in (1, 2, 4, 8, 16) if (ours * scale, sizes) == (theirs, other_sizes)), 0)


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
    scales = [*map(_whole_scale, images.shape[1:3], lengths)]
    if all(scales) and not align_corners:
        # It takes one pass, and its weights are then short binary fractions.
        ox.require_finite(images := ox.cast(images, FLOAT32))
        return values.emit(
            "Resize",
            [images, None, values.constant([1, *scales, 1], FLOAT32)],
            [images.shape[0], *lengths, images.shape[3]],
            mode="linear",
            coordinate_transformation_mode="half_pixel" if half_pixel_centers else "asymmetric",
        )
    height, width = images.shape[1:3]
    across = _interpolated(
        images, 2, _sources(width, lengths[1], align_corners, half_pixel_centers), half_pixel_centers
    )
    # TensorFlow only copies an image that has the size already, and so keeps its infinities.
    differs = [~ox.equal(as_vector(old), as_vector(new)) for old, new in zip((height, width), lengths)]
    values.require(differs[0] | differs[1] | (abs(ox.reduce("ReduceSum", across, range(4))) < np.inf))
    return _interpolated(
        across, 1, _sources(height, lengths[0], align_corners, half_pixel_centers), half_pixel_centers
    )


def _interpolated(images: Value, axis: int, sources: Value, half_pixel_centers: bool) -> Value:
    places = sources - 0.5 * half_pixel_centers
    below = elementwise("Floor", places)
    low, high = (
        ox.cast(_pixels(images, side, axis), FLOAT32) for side in (below, elementwise("Ceil", places))
    )
    shares = ox.with_new_axes(places - below, [1])
    if axis == 2:  # ONNX Runtime would broadcast slowly over a few channels
        shares = ox.broadcast_to(shares, low.shape[1:])
    return _as_images(low + (high - low) * shares, images, axis)
