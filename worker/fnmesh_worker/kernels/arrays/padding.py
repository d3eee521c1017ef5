"""Padding with a constant or with a mirror image."""

import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.layout import along, blank, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Dim, Value


def margins(paddings: Tensor, rank: int, name: str = "paddings") -> list[list[int]]:
    """Returns the widths before and after each axis."""
    expect_shape(paddings, [rank, 2], name)
    widths: list[list[int]] = paddings.tolist()
    if any(before < 0 or after < 0 for before, after in widths):
        raise invalid(f"{name} must not be negative, but is {widths}")
    return widths


@kernel("Pad", "PadV2")
def pad(xp: Xp, x: Array, paddings: Static, value: Array = None) -> Array:
    widths = margins(paddings, x.ndim)
    if value is None:
        value = blank(xp, (), x.dtype)
    expect_rank(value, 0, "constant_values")
    if xp is not np:
        return lax.pad(x, value, [(before, after, 0) for before, after in widths])
    padded = np.full([size + sum(width) for size, width in zip(x.shape, widths)], value, x.dtype)
    inner = [slice(before, before + size) for size, (before, _) in zip(x.shape, widths)]
    padded[tuple(inner) or ...] = x
    return padded


def margins_form(paddings: Value, rank: int) -> list[list[Dim]]:
    values.require_equal(paddings.shape, [rank, 2])
    widths: list[list[Dim]] = ox.elements_of(ox.reshape(paddings, [rank, 2])).tolist()
    for before, after in widths:
        values.require(before >= 0)
        values.require(after >= 0)
    return widths


@onnx_form("Pad", "PadV2")
def pad_form(x: Value, paddings: Value, value: Value | None = None) -> Value:
    values.require(value is None or value.ndim == 0)
    return ox.pad(x, margins_form(paddings, x.ndim), value)


def _edge_left_out(shape: tuple[int, ...], widths: list[list[int]], mode: str) -> int:
    """Returns 1 if the mirror image omits the edge element, and otherwise 0.

    The image must fit inside the tensor.
    """
    left_out = int(mode == "REFLECT")
    if any(max(width) > size - left_out for size, width in zip(shape, widths)):
        raise invalid(
            f"paddings {widths} are too wide for shape {list(shape)}; "
            f"in {mode} mode each must be {'less than' if left_out else 'at most'} the size of its axis"
        )
    return left_out


@kernel("MirrorPad")
def mirror_pad(xp: Xp, x: Array, paddings: Static, *, mode: str) -> Array:
    widths = margins(paddings, x.ndim)
    _edge_left_out(x.shape, widths, mode)
    return xp.pad(x, widths, mode.lower()) if paddings.any() else x


@onnx_form("MirrorPad")
def mirror_pad_form(x: Value, paddings: Value, *, mode: str) -> Value:
    left_out = int(mode == "REFLECT")
    for axis, (size, (before, after)) in enumerate(zip(x.shape, margins_form(paddings, x.ndim))):
        values.require(ox.maximum(before, after) + left_out <= size)
        if before != 0 or after != 0:
            places, end = (
                ox.arange(size + (before + after)) - values.as_vector(before),
                values.as_vector(size),
            )
            mirrored = ox.where(places < 0, left_out - 1 - places, 2 * end - (1 + left_out) - places)
            x = ox.take(x, ox.where((places >= 0) & (places < end), places, mirrored), axis)
    return x


@kernel("MirrorPadGrad")
def mirror_pad_grad(xp: Xp, grad: Array, paddings: Static, *, mode: str) -> Array:
    widths = margins(paddings, grad.ndim)
    shape = tuple(size - sum(width) for size, width in zip(grad.shape, widths))
    left_out = _edge_left_out(shape, widths, mode)
    for axis, (size, (before, after)) in enumerate(zip(shape, widths)):
        folded = grad[along(axis, slice(before, before + size))]
        for start, width, target in ((0, before, left_out), (before + size, after, size - left_out - after)):
            if width:
                around = np.zeros((grad.ndim, 2), int)
                around[axis] = target, size - target - width
                image = xp.flip(grad[along(axis, slice(start, start + width))], axis)
                folded = folded + pad(xp, image, around)
        grad = folded
    return grad
