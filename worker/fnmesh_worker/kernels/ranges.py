"""Evenly spaced values."""

import math

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.numerics import is_integer, scalar, widened
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel


@kernel("Range")
def arange(xp: Xp, start: Static, limit: Static, delta: Static) -> Array:
    if any(value.shape not in ((), (1,)) for value in (start, limit, delta)):
        shapes = [list(value.shape) for value in (start, limit, delta)]
        raise invalid(f"start, limit and delta must be scalars, but have shapes {shapes}")
    first, end, step = start.item(), limit.item(), delta.item()
    if not (first <= end if step > 0 else first >= end and step < 0):
        raise invalid(f"steps of {step} never lead from {first} to {end}; give a delta of the right sign")
    # The count of floats is worked out in their own precision, which decides whether the last one fits.
    count = -((first - end) // step) if is_integer(start) else math.ceil(((limit - start) / delta).item())
    start, delta = widened(start), widened(delta)
    return start + xp.arange(count, dtype=start.dtype) * delta


@kernel("LinSpace")
def linspace(xp: Xp, start: Array, stop: Array, num: Static) -> Array:
    count = scalar(num, "num")
    if start.ndim or stop.ndim:
        raise invalid(f"start and stop must be scalars, but have shapes {start.shape} and {stop.shape}")
    if count <= 0:
        raise invalid(f"num is {count}, and must be positive")
    if count == 1:
        return start[np.newaxis]
    leading = start + xp.arange(count - 1, dtype=start.dtype) * ((stop - start) / (count - 1))
    return xp.append(leading, stop)
