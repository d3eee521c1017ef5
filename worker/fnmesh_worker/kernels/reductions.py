"""Reductions over axes."""

from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel


@kernel("Sum")
def reduce_sum(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array:
    return xp.sum(x, tuple(axes.ravel().tolist()), keepdims=keep_dims)
