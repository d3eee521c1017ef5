"""What the kernels that move elements share: reading shapes and axes, and making blank arrays."""

from collections.abc import Sequence

import numpy as np

from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.registry import Array, Xp


def expect_rank(x: Array, rank: int, name: str) -> None:
    if x.ndim != rank:
        raise invalid(f"{name} must have rank {rank}, but has shape {list(x.shape)}")


def expect_min_rank(x: Array, rank: int, name: str) -> None:
    if x.ndim < rank:
        raise invalid(f"{name} must have rank {rank} or more, but has shape {list(x.shape)}")


def expect_shape(x: Array, shape: Sequence[int], name: str) -> None:
    if x.shape != tuple(shape):
        raise invalid(f"{name} must have shape {list(shape)}, but has shape {list(x.shape)}")


def as_int(x: Tensor, name: str) -> int:
    expect_rank(x, 0, name)
    return int(x)


def as_ints(x: Tensor, name: str) -> list[int]:
    expect_rank(x, 1, name)
    values: list[int] = x.tolist()
    return values


def as_shape(x: Tensor, name: str = "shape") -> tuple[int, ...]:
    sizes = as_ints(x, name)
    if sizes and min(sizes) < 0:
        raise invalid(f"{name} must not hold a negative size, but is {sizes}")
    return tuple(sizes)


def as_axis(axis: int, rank: int, name: str = "axis") -> int:
    """Counts from the front an axis that may count from the back."""
    if not -rank <= axis < rank:
        raise invalid(f"{name} must be in [{-rank}, {rank}), but is {axis}")
    return axis % rank


def along(axis: int, part: slice | int) -> tuple[slice | int, ...]:
    """Returns the index that takes a part of one axis and all of the others."""
    return (*[slice(None)] * axis, part)


def blank(xp: Xp, shape: Sequence[int], dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"", STRING) if dtype == STRING else xp.zeros(shape, dtype)
