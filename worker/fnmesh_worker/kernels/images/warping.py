"""Ops that read images at coordinates given by the data: crops, projective transforms and glimpses."""

import itertools
from collections.abc import Callable

import numpy as np
from grpc import StatusCode

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import fresh_seed, is_traced, require
from fnmesh_worker.kernels.images.resampling import take
from fnmesh_worker.kernels.images.resizing import image_size, round_half_away, rounded_product, target_size
from fnmesh_worker.kernels.nn.windows import Shape, as_shape, require_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel

_BLOCK_ELEMENTS = 1 << 17
# With fewer, starting a product for each point takes longer than the product saves.
_FEWEST_CHANNELS_FOR_PRODUCT = 64
# NumPy broadcasts slowly over this few channels.
_FEW_CHANNELS = 4


def _pixel_numbers(xp: Xp, shape: Shape, image: Array, y: Array, x: Array) -> Array:
    """Indices among all the pixels of a batch, for whole coordinates that may lie outside."""
    _, height, width, _ = shape
    dtype = np.int32 if np.prod(shape[:3]) < 2**31 else np.int64
    row, column = xp.clip(y, 0, height - 1).astype(dtype), xp.clip(x, 0, width - 1).astype(dtype)
    return (image.astype(dtype)[:, None, None] * height + row) * width + column


def _pixels(xp: Xp, images: Array, image: Array, y: Array, x: Array) -> Array:
    return take(images.reshape(-1, images.shape[-1]), _pixel_numbers(xp, images.shape, image, y, x), 0)


def _inside(shape: Shape, y: Array, x: Array) -> Array:
    return (((y >= 0) & (y <= shape[1] - 1)) & ((x >= 0) & (x <= shape[2] - 1)))[..., None]


def _crop_axis(xp: Xp, start: Array, end: Array, length: int, count: int) -> Array:
    if count == 1:
        return (0.5 * (start + end) * (length - 1))[:, None]
    step = rounded_product(xp, rounded_product(xp, end - start, length - 1), 1 / (count - 1))
    return rounded_product(xp, start[:, None], length - 1) + rounded_product(
        xp, step[:, None], xp.arange(count)
    )


def _crop_points(xp: Xp, shape: Shape, boxes: Array, image: Array, size: Shape) -> tuple[Array, Array]:
    """Returns the coordinates that each box reads, as [boxes, rows, 1] and [boxes, 1, columns]."""
    height, width = image_size(shape)
    if boxes.size == 0 and image.size == 0:
        boxes = boxes.reshape(0, 4)
    elif image.ndim != 1 or boxes.shape != (image.size, 4):
        raise invalid(f"boxes and box_ind must be [n, 4] and [n], not {boxes.shape} and {image.shape}")
    require(xp.isfinite(boxes), "boxes must be finite")
    known = (image >= 0) & (image < shape[0])
    message = f"box_ind has values outside [0, {shape[0]})"
    if not is_traced(known) and not known.all():
        raise Error(StatusCode.OUT_OF_RANGE, message)
    require(known, message)
    y = _crop_axis(xp, boxes[:, 0], boxes[:, 2], height, size[0])
    x = _crop_axis(xp, boxes[:, 1], boxes[:, 3], width, size[1])
    return y[:, :, None], x[:, None, :]


def _corners(xp: Xp, images: Array, image: Array, y: Array, x: Array) -> list[Array]:
    """Returns the top left, top right, bottom left and bottom right neighbours of each point."""
    places = itertools.product((xp.floor(y), xp.ceil(y)), (xp.floor(x), xp.ceil(x)))
    return [_pixels(xp, images, image.ravel(), *place).astype(np.float32) for place in places]


def _between(xp: Xp, low: Array, high: Array, coordinate: Array) -> Array:
    return low + (high - low) * (coordinate - xp.floor(coordinate))[..., None]


@kernel("CropAndResize", costly=True)
def crop_and_resize(
    xp: Xp,
    images: Array,
    boxes: Array,
    image: Array,
    size: Static,
    *,
    method: str,
    extrapolation_value: float,
) -> Array:
    y, x = _crop_points(xp, images.shape, boxes, image, target_size(size, "crop_size"))
    if method == "nearest":
        crops = _pixels(xp, images, image.ravel(), round_half_away(xp, y), round_half_away(xp, x))
    elif xp is np:
        crops = _interpolated_in_blocks(images, image, y, x)
    else:
        top_left, top_right, bottom_left, bottom_right = _corners(xp, images, image, y, x)
        crops = _between(
            xp, _between(xp, top_left, top_right, x), _between(xp, bottom_left, bottom_right, x), y
        )
    crops, is_inside = crops.astype(np.float32, copy=False), _inside(images.shape, y, x)
    if xp is not np:
        return xp.where(is_inside, crops, extrapolation_value)
    crops[~is_inside[..., 0]] = extrapolation_value
    return crops


def _interpolated_in_blocks(images: Tensor, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Interpolates as many points at a time as fit the processor's cache."""
    channels, pixels = images.shape[-1], images.reshape(-1, images.shape[-1])
    places = itertools.product((np.floor(y), np.ceil(y)), (np.floor(x), np.ceil(x)))
    numbers = np.stack([_pixel_numbers(np, images.shape, image.ravel(), *place).ravel() for place in places])
    down, across = (part.reshape(-1, 1) for part in np.broadcast_arrays(y - np.floor(y), x - np.floor(x)))
    crops, step = np.empty((len(down), channels), np.float32), max(1, _BLOCK_ELEMENTS // channels)
    blend = _blend_by_product if channels >= _FEWEST_CHANNELS_FOR_PRODUCT else _blend_by_axis
    for start in range(0, len(crops), step):
        block = slice(start, start + step)
        corners = take(pixels, numbers[:, block], 0).astype(np.float32, copy=False)
        blend(corners, down[block], across[block], crops[block])
    return crops.reshape(len(y), y.shape[1], x.shape[2], channels)


def _blend_by_axis(corners: Tensor, down: Tensor, across: Tensor, out: Tensor) -> None:
    """Interpolates between corners of shape [4, points, channels], which it overwrites."""
    left, top, lower_left, bottom = corners
    for low, high, share in ((left, top, across), (lower_left, bottom, across), (top, bottom, down)):
        high -= low
        np.multiply(high, share, out=high, order="F" if high.shape[1] <= _FEW_CHANNELS else "C")
        high += low
    out[...] = bottom


def _blend_by_product(corners: Tensor, down: Tensor, across: Tensor, out: Tensor) -> None:
    """Does the same with one product for each point, which reads the channels fewer times.

    It weighs differences, so that a flat area stays exact and an infinity gives NaN where TensorFlow's does.
    """
    corners[1] -= corners[0]
    corners[3] -= corners[2]
    corners[2:] -= corners[:2]
    weights = np.stack([np.ones_like(down), across, down, down * across], 2)
    np.matmul(weights, corners.swapaxes(0, 1), out=out[:, None])


def _crop_gradient(xp: Xp, grad: Array, shape: Shape, boxes: Array, image: Array) -> tuple[Array, ...]:
    """Returns the gradient with extrapolated points left out, and the coordinates of the points."""
    size = image_size(grad.shape, "grads")
    y, x = _crop_points(xp, shape, boxes, image, size)
    require_shape(grad, (len(y), *size, shape[3]), "grads")
    return xp.where(_inside(shape, y, x), grad, 0), y, x


@kernel("CropAndResizeGradImage", costly=True)
def crop_and_resize_grad_image(
    xp: Xp, grad: Array, boxes: Array, image: Array, images_shape: Static, *, method: str
) -> Array:
    shape = as_shape(images_shape, "image_size")
    grad, y, x = _crop_gradient(xp, grad, shape, boxes, image)

    def shares(coordinate: Array) -> list[tuple[Array, Array]]:
        if method == "nearest":
            return [(round_half_away(xp, coordinate), xp.ones_like(coordinate))]
        low = xp.floor(coordinate)
        return [(low, 1 - (coordinate - low)), (xp.ceil(coordinate), coordinate - low)]

    total = xp.zeros((shape[0] * shape[1] * shape[2], shape[3]), np.float32)
    for (row, row_share), (column, column_share) in itertools.product(shares(y), shares(x)):
        pixels = _pixel_numbers(xp, shape, image.ravel(), row, column)
        share = grad * (row_share * column_share)[..., None]
        if xp is np:
            np.add.at(total, pixels, share)
        else:
            total = total.at[pixels].add(share)
    return total.reshape(shape)


@kernel("CropAndResizeGradBoxes", costly=True)
def crop_and_resize_grad_boxes(xp: Xp, grad: Array, images: Array, boxes: Array, image: Array) -> Array:
    grad, y, x = _crop_gradient(xp, grad, images.shape, boxes, image)
    top_left, top_right, bottom_left, bottom_right = _corners(xp, images, image, y, x)
    by_row = (grad * _between(xp, bottom_left - top_left, bottom_right - top_right, x)).sum((2, 3))
    by_column = (grad * _between(xp, top_right - top_left, bottom_right - bottom_left, y)).sum((1, 3))

    def of_ends(by_point: Array, length: int) -> Array:
        count = by_point.shape[1]
        along = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
        return by_point @ (np.stack([1 - along, along], 1) * (length - 1)).astype(np.float32)

    return xp.stack([of_ends(by_row, images.shape[1]), of_ends(by_column, images.shape[2])], 2).reshape(-1, 4)


def _reflected(xp: Xp, at: Array, length: int) -> Array:
    phase = xp.fmod(at, 2 * length)
    below = xp.where(phase < -length, phase + 2 * length, -phase - 1)
    return xp.where(at < 0, below, xp.where(phase >= length, 2 * length - phase - 1, phase))


def _wrapped(xp: Xp, at: Array, length: int) -> Array:
    # TensorFlow counts the turns in units of one pixel less than it then subtracts.
    turns = xp.trunc(rounded_product(xp, at, 1 / max(length - 1, 1)))
    return at - length * xp.where(at < 0, turns - 1, xp.where(at > length - 1, turns, 0))


_FOLDS: dict[str, Callable[[Xp, Array, int], Array]] = {
    "REFLECT": _reflected,
    "WRAP": _wrapped,
    "NEAREST": lambda xp, at, length: at,
}


@kernel("ImageProjectiveTransformV2", "ImageProjectiveTransformV3", costly=True)
def projective_transform(
    xp: Xp,
    images: Array,
    transforms: Array,
    size: Static,
    fill: Array = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Array:
    if interpolation not in ("NEAREST", "BILINEAR") or fill_mode not in (*_FOLDS, "CONSTANT"):
        raise invalid(
            f"interpolation {interpolation!r} must be NEAREST or BILINEAR, "
            f"and fill_mode {fill_mode!r} must be CONSTANT, {', '.join(_FOLDS)}"
        )
    height, width = image_size(images.shape)
    if transforms.shape not in ((1, 8), (len(images), 8)):
        raise invalid(f"transforms must be [1, 8] or [{len(images)}, 8], not of shape {transforms.shape}")
    if fill is not None:
        require_shape(fill, (), "fill_value")
    fill = xp.asarray(0 if fill is None else fill).astype(images.dtype)
    rows, columns = map(xp.arange, target_size(size, "output_shape"))

    def linear(first: int) -> Array:
        across, down = transforms[:, first, None, None], transforms[:, first + 1, None, None]
        return rounded_product(xp, across, columns) + rounded_product(xp, down, rows[:, None])

    depth = linear(6) + 1
    divisor = xp.where(depth == 0, 1, depth)
    x, y = ((linear(first) + transforms[:, first + 2, None, None]) / divisor for first in (0, 3))
    if fold := _FOLDS.get(fill_mode):
        y, x = xp.clip(fold(xp, y, height), 0, height - 1), xp.clip(fold(xp, x, width), 0, width - 1)

    def read(y: Array, x: Array) -> Array:
        return xp.where(_inside(images.shape, y, x), _pixels(xp, images, xp.arange(len(images)), y, x), fill)

    def blend(at: Array, value_at: Callable[[Array], Array]) -> Array:
        low = xp.floor(at)
        first, second = value_at(low).astype(np.float32), value_at(low + 1).astype(np.float32)
        return (low + 1 - at)[..., None] * first + (at - low)[..., None] * second

    if interpolation == "NEAREST":
        warped = read(round_half_away(xp, y), round_half_away(xp, x))
    else:
        warped = blend(y, lambda row: blend(x, lambda column: read(row, column))).astype(images.dtype)
    return xp.where((depth == 0)[..., None], fill, warped)


def _glimpses(images: Tensor, size: Tensor, corners: Tensor, uniform_noise: bool, noise: str) -> Array:
    if noise not in (("", "uniform") if uniform_noise else ("", "uniform", "gaussian", "zero")):
        raise invalid(f"noise is {noise!r}, but must be uniform, or gaussian or zero without uniform_noise")
    shape = (len(images), *as_shape(size, "size"), images.shape[3])
    rng = np.random.default_rng(fresh_seed())
    background: Array = 0
    if noise == "uniform" or uniform_noise:
        low, high = images.min((1, 2, 3), keepdims=True), images.max((1, 2, 3), keepdims=True)
        background = low + (high - low) * rng.random(shape)
    elif noise != "zero":
        mean, deviation, low, high = (
            f(images, (1, 2), keepdims=True) for f in (np.mean, np.std, np.min, np.max)
        )
        background = np.clip(mean + deviation * rng.standard_normal(shape), low, high)
    top, left = np.trunc(corners).T[:, :, None, None]
    y, x = top + np.arange(shape[1])[:, None], left + np.arange(shape[2])
    return np.where(
        _inside(images.shape, y, x), _pixels(np, images, np.arange(len(images)), y, x), background
    )


def _in_pixels(images: Tensor, size: Tensor, offsets: Tensor, normalized: bool) -> tuple[Array, Array]:
    """Returns the offsets and the middle of the images."""
    extent = np.array(image_size(images.shape), np.float32)
    require_shape(size, (2,), "size")
    require_shape(offsets, (len(images), 2), "offsets")
    return offsets * extent if normalized else offsets, extent / 2


@host_kernel("ExtractGlimpse")
def extract_glimpse(
    images: Tensor,
    size: Tensor,
    offsets: Tensor,
    *,
    centered: bool,
    normalized: bool,
    uniform_noise: bool,
    noise: str,
) -> Array:
    offsets, middle = _in_pixels(images, size, offsets, normalized)
    centres = offsets / 2 + middle if centered else offsets
    return _glimpses(images, size, centres - size.astype(np.float32) / 2, uniform_noise, noise)


@host_kernel("ExtractGlimpseV2")
def extract_glimpse_v2(
    images: Tensor,
    size: Tensor,
    offsets: Tensor,
    *,
    centered: bool,
    normalized: bool,
    uniform_noise: bool,
    noise: str,
) -> Array:
    """Offsets give the corner of a glimpse, unless they are both centered and normalized."""
    corners, middle = _in_pixels(images, size, offsets, normalized)
    if centered:
        corners = corners / 2 + middle - size.astype(np.float32) / 2 if normalized else corners + middle
    return _glimpses(images, size, corners, uniform_noise, noise)
