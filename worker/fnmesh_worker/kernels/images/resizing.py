"""Image resizing and its gradients. Coordinates are float32, so that they round as TensorFlow's do."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.images.resampling import Resampling, take
from fnmesh_worker.kernels.nn.windows import Shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel

# TensorFlow reads cubic weights from a table with this many steps between two pixels.
_CUBIC_STEPS = 1024


def image_size(shape: Shape, name: str = "images") -> tuple[int, int]:
    if len(shape) != 4 or 0 in shape[1:]:
        raise invalid(f"{name} must be [batch, height, width, channels] and have pixels, not shape {shape}")
    return shape[1], shape[2]


def target_size(size: Array, name: str = "size") -> tuple[int, int]:
    if size.shape != (2,) or (size <= 0).any():
        raise invalid(f"{name} must be a positive height and width, not {size.tolist()}")
    return int(size[0]), int(size[1])


def round_half_away(xp: Xp, x: Array) -> Array:
    whole = xp.trunc(x)
    return whole + xp.trunc(2 * (x - whole))


def rounded_product(xp: Xp, a: Array, b: Array) -> Array:
    """Returns a product rounded to float32.

    XLA would fuse it with a sum, and so move a point across a boundary.
    """
    exact = xp.asarray(a, np.float64) * b
    return (exact if xp is np else lax.reduce_precision(exact, 8, 23)).astype(np.float32)


def _step(inputs: int, outputs: int, align_corners: bool) -> np.float32:
    shrink = align_corners and outputs > 1
    return np.float32(inputs - shrink) / np.float32(outputs - shrink)


def _sources(inputs: int, outputs: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Returns where each output pixel lies, measured from the edge of the input if pixels have centres."""
    if align_corners and half_pixel_centers:
        raise invalid("align_corners and half_pixel_centers cannot both be true")
    positions = np.arange(outputs, dtype=np.float32) + 0.5 * half_pixel_centers
    return positions * _step(inputs, outputs, align_corners)


def _nearest(inputs: int, outputs: int, align_corners: bool, half_pixel_centers: bool) -> Resampling:
    sources = _sources(inputs, outputs, align_corners, half_pixel_centers)
    indices = (round_half_away(np, sources) if align_corners else sources).astype(np.int32)
    return Resampling(np.minimum(indices, inputs - 1)[:, None], np.ones((outputs, 1)))


def _linear(inputs: int, outputs: int, align_corners: bool, half_pixel_centers: bool) -> Resampling:
    sources = _sources(inputs, outputs, align_corners, half_pixel_centers) - 0.5 * half_pixel_centers
    indices = np.stack([np.floor(sources), np.ceil(sources)], 1)
    fraction = sources - indices[:, 0]
    return Resampling(indices.clip(0, inputs - 1).astype(np.int32), np.stack([1 - fraction, fraction], 1))


def _keys_cubic(xp: Xp, x: Array, a: float = -0.5) -> Array:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return xp.where(x < 1, near, xp.where(x < 2, far, 0))


def _cubic(inputs: int, outputs: int, align_corners: bool, half_pixel_centers: bool) -> Resampling:
    sources = _sources(inputs, outputs, align_corners, half_pixel_centers) - 0.5 * half_pixel_centers
    whole, offsets = np.floor(sources)[:, None], np.arange(-1, 3)
    fraction = np.rint((sources[:, None] - whole) * _CUBIC_STEPS) / _CUBIC_STEPS
    indices = whole.astype(np.int32) + offsets
    weights = _keys_cubic(np, abs(offsets - fraction), -0.5 if half_pixel_centers else -0.75)
    if half_pixel_centers:
        weights *= (indices >= 0) & (indices < inputs)
        weights /= weights.sum(1, keepdims=True)
    return Resampling(indices.clip(0, inputs - 1), weights)


def _area(inputs: int, outputs: int, align_corners: bool) -> Resampling:
    step = _step(inputs, outputs, align_corners)
    edges = np.arange(outputs + 1, dtype=np.float32)[:, None] * step
    indices = edges[:-1].astype(np.int32) + np.arange(int(np.ceil(step)) + 1)
    overlaps = np.minimum(indices + 1, edges[1:]) - np.maximum(indices, edges[:-1])
    return Resampling(indices.clip(0, inputs - 1), np.maximum(overlaps, 0) / step, is_padded=True)


def _resized(images: Array, size: Array, method: Callable[..., Resampling], *options: bool) -> Array:
    (height, width), (new_height, new_width) = image_size(images.shape), target_size(size)
    rows = method(height, new_height, *options).apply(images.astype(np.float32), 1)
    return method(width, new_width, *options).apply(rows, 2)


def _carried_back(grad: Array, size: Shape, method: Callable[..., Resampling], *options: bool) -> Array:
    for axis, inputs, outputs in zip((1, 2), size, image_size(grad.shape, "grads")):
        grad = method(inputs, outputs, *options).transposed(inputs).apply(grad, axis)
    return grad


@kernel("ResizeNearestNeighbor", costly=True)
def resize_nearest(
    xp: Xp, images: Array, size: Static, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    for axis, inputs, outputs in zip((1, 2), image_size(images.shape), target_size(size)):
        images = take(
            images, _nearest(inputs, outputs, align_corners, half_pixel_centers).indices[:, 0], axis
        )
    return images


@kernel("ResizeNearestNeighborGrad", costly=True)
def resize_nearest_grad(
    xp: Xp, grad: Array, size: Static, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    return _carried_back(grad, target_size(size), _nearest, align_corners, half_pixel_centers)


@kernel("ResizeBilinear", costly=True)
def resize_bilinear(
    xp: Xp, images: Array, size: Static, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    lengths, new_lengths = image_size(images.shape), target_size(size)
    for axis in (2, 1):
        linear = _linear(lengths[axis - 1], new_lengths[axis - 1], align_corners, half_pixel_centers)
        if lengths != new_lengths:
            low, high = (take(images, indices, axis).astype(np.float32) for indices in linear.indices.T)
            # Unlike a weighted sum, this keeps flat areas exact, which matters to a later cast to integers.
            images = low + (high - low) * linear.weights[:, 1].reshape(-1, *[1] * (3 - axis))
    return images


@kernel("ResizeBilinearGrad", costly=True)
def resize_bilinear_grad(
    xp: Xp, grad: Array, images: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    return _carried_back(grad, image_size(images.shape), _linear, align_corners, half_pixel_centers)


@kernel("ResizeBicubic", costly=True)
def resize_bicubic(
    xp: Xp, images: Array, size: Static, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    return _resized(images, size, _cubic, align_corners, half_pixel_centers)


@kernel("ResizeBicubicGrad", costly=True)
def resize_bicubic_grad(
    xp: Xp, grad: Array, images: Array, *, align_corners: bool, half_pixel_centers: bool
) -> Array:
    return _carried_back(grad, image_size(images.shape), _cubic, align_corners, half_pixel_centers)


@kernel("ResizeArea", costly=True)
def resize_area(xp: Xp, images: Array, size: Static, *, align_corners: bool) -> Array:
    return _resized(images, size, _area, align_corners)


def _lanczos(xp: Xp, x: Array, radius: int) -> Array:
    return xp.where(x > radius, 0, xp.sinc(x) * xp.sinc(x / radius))


def _mitchell_cubic(xp: Xp, x: Array) -> Array:
    near, far = (21 * x - 36) * x * x + 16, ((36 - 7 * x) * x - 60) * x + 32
    return xp.where(x < 1, near, xp.where(x < 2, far, 0)) / 18


# The weight of a pixel at a distance from the sample.
_FILTERS: dict[str, Callable[[Xp, Array], Array]] = {
    **{f"lanczos{radius}": partial(_lanczos, radius=radius) for radius in (1, 3, 5)},
    "gaussian": lambda xp, x: xp.where(x < 1.5, xp.exp(-2 * x * x), 0),
    "box": lambda xp, x: (1 + xp.sign(0.5 - x)) / 2,
    "triangle": lambda xp, x: xp.maximum(1 - x, 0),
    "keyscubic": _keys_cubic,
    "mitchellcubic": _mitchell_cubic,
}


def _filter_matrices(
    xp: Xp,
    lengths: Shape,
    new_lengths: Shape,
    scale: Array,
    translation: Array,
    kernel_type: str,
    antialias: bool,
) -> list[Array]:
    """Returns an [outputs, inputs] matrix for each axis.

    It is dense, so that no shape depends on the scale.
    """
    weigh = _FILTERS.get(kernel_type.lower())
    if weigh is None:
        raise invalid(f"kernel_type is {kernel_type!r}, but must be one of {', '.join(_FILTERS)}")
    if scale.shape != (2,) or translation.shape != (2,):
        raise invalid(
            f"scale and translation must be pairs, not of shapes {scale.shape}, {translation.shape}"
        )
    require(scale > 0, "scale must be positive")
    matrices = []
    for inputs, outputs, step, shift in zip(lengths, new_lengths, 1 / scale, translation):
        centres = xp.arange(outputs, dtype=np.float32)[:, None] + 0.5
        samples = rounded_product(xp, centres, step) - rounded_product(xp, shift, step)
        sharpness = 1 / xp.maximum(step, 1) if antialias else 1
        weights = weigh(xp, abs(xp.arange(inputs, dtype=np.float32) + 0.5 - samples) * sharpness)
        total = weights.sum(1, keepdims=True)
        usable = (samples >= 0) & (samples <= inputs) & (total != 0)
        matrices.append(weights / xp.where(usable, total, np.inf))
    return matrices


def _filtered(xp: Xp, images: Array, down: Array, across: Array) -> Array:
    """Applies the matrices. Their zeros must not spread one NaN or infinity over a whole image."""
    if xp is np:
        return _times_sparse(_times_sparse(images, down, 1), across, 2)

    def plain() -> Array:
        return _multiplied(xp, images, down, across)

    def guarded() -> Array:
        down_signs, across_signs = xp.sign(down), xp.sign(across)
        count = _multiplied(xp, ~is_finite, abs(down_signs), abs(across_signs))
        signs = _multiplied(xp, xp.where(xp.isinf(images), xp.sign(images), 0), down_signs, across_signs)
        extremes = xp.where(signs == count, np.inf, xp.where(signs == -count, -np.inf, np.nan))
        finite_part = _multiplied(xp, xp.where(is_finite, images, 0), down, across)
        return xp.where(count > 0, extremes.astype(finite_part.dtype), finite_part)

    is_finite = xp.isfinite(images)
    return lax.cond(is_finite.all(), plain, guarded)


def _times_sparse(images: Array, matrix: Array, axis: int) -> Array:
    lines = np.moveaxis(images, axis, 0).astype(np.float32, order="C", copy=False)
    product = scipy.sparse.csr_array(matrix) @ lines.reshape(len(lines), -1)
    return np.moveaxis(product.reshape(len(matrix), *lines.shape[1:]), 0, axis)


def _multiplied(xp: Xp, images: Array, down: Array, across: Array) -> Array:
    batch, height, width, channels = images.shape
    rows = down @ images.astype(np.float32).reshape(batch, height, width * channels)
    return xp.tensordot(rows.reshape(batch, len(down), width, channels), across, (2, 1)).swapaxes(2, 3)


@kernel("ScaleAndTranslate", costly=True)
def scale_and_translate(
    xp: Xp,
    images: Array,
    size: Static,
    scale: Array,
    translation: Array,
    *,
    kernel_type: str,
    antialias: bool,
) -> Array:
    sizes = image_size(images.shape), target_size(size)
    return _filtered(xp, images, *_filter_matrices(xp, *sizes, scale, translation, kernel_type, antialias))


@kernel("ScaleAndTranslateGrad", costly=True)
def scale_and_translate_grad(
    xp: Xp, grad: Array, images: Array, scale: Array, translation: Array, *, kernel_type: str, antialias: bool
) -> Array:
    sizes = image_size(images.shape), image_size(grad.shape, "grads")
    down, across = _filter_matrices(xp, *sizes, scale, translation, kernel_type, antialias)
    return _filtered(xp, grad, down.T, across.T)
