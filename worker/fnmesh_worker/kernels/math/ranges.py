"""Evenly spaced values."""

import math

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.numerics import is_integer, scalar, widened
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Dim, Value, elementwise

# NumPy's count of a range overflows near 2**63, and it then gives an empty array.
_MOST_STEPS = 2**62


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
    if count >= _MOST_STEPS:
        raise invalid(f"there are {count} steps of {step} from {first} to {end}, more than a tensor holds")
    start, delta = widened(start), widened(delta)
    return start + xp.arange(count, dtype=start.dtype) * delta


@onnx_form("Range")
def arange_form(start: Value, limit: Value, delta: Value) -> Value:
    values.require(start.ndim == limit.ndim == delta.ndim == 0)
    step = ox.known(delta).item()
    values.require(step != 0)
    if start.dtype.kind != "i":
        values.require(start <= limit if step > 0 else start >= limit)
        count: Dim = ox.integer(ox.cast(elementwise("Ceil", (limit - start) / delta), INT64))
    else:
        distance = (
            ox.integer(limit) - ox.integer(start) if step > 0 else ox.integer(start) - ox.integer(limit)
        )
        values.require(distance >= 0)
        rounded_up = distance + (abs(step) - 1)
        values.require(rounded_up >= 0)  # The sum wraps around if the step is huge.
        count = rounded_up // abs(step)
    return start + ox.cast(ox.arange(count), start.dtype) * delta


@kernel("LinSpace")
def linspace(xp: Xp, start: Array, stop: Array, num: Static) -> Array:
    count = scalar(num, "num")
    if start.ndim or stop.ndim:
        raise invalid(f"start and stop must be scalars, but have shapes {start.shape} and {stop.shape}")
    if count <= 0:
        raise invalid(f"num is {count}, and must be positive")
    if count == 1:
        return start[np.newaxis]
    between = start + xp.arange(1, count - 1, dtype=start.dtype) * ((stop - start) / (count - 1))
    return xp.concatenate([start[np.newaxis], between, stop[np.newaxis]])


@host_kernel("SobolSample")
def sobol(dim: Tensor, num_results: Tensor, skip: Tensor) -> Array:
    # SciPy's statistics take a while to import, and few functions need them.
    from scipy.stats.qmc import Sobol

    dims, count, skipped = scalar(dim, "dim"), scalar(num_results, "num_results"), scalar(skip, "skip")
    if not (1 <= dims < Sobol.MAXDIM and count >= 1 and 0 <= skipped < np.iinfo(np.int32).max - count):
        raise invalid(
            f"dim, num_results and skip are {dims}, {count} and {skipped}; dim must be in "
            f"[1, {Sobol.MAXDIM}), num_results positive, and skip from 0 to 2^31 - 2 - num_results"
        )
    # TensorFlow leaves out the point at the origin.
    return Sobol(int(dims), scramble=False, bits=32).fast_forward(int(skipped) + 1).random(int(count))
