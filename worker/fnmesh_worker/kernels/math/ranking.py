"""The largest elements, and positions in sorted rows."""

import functools

import jax
import numpy as np
from jax import lax

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.numerics import is_integer, positive_axis, scalar, widened
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Value, emit_many

# Selecting is quicker than sorting a row that is this many times as long as the selection.
_SHORT_SELECTION = 8


def _in_reverse_order(x: Array) -> Array:
    """Values that sort the other way round. Negation would fail for unsigned and for the lowest integers."""
    return ~x if is_integer(x) else -x


# The op allows any order when `sorted` is false, and so allows this one.
@kernel("TopKV2", ignores=["sorted"])
def top_k(xp: Xp, x: Array, count: Static) -> tuple[Array, Array]:
    k = scalar(count, "k")
    if x.ndim == 0 or not 0 <= k <= x.shape[-1]:
        raise invalid(f"k is {k}, and must lie between 0 and the last dimension of {list(x.shape)}")
    indices: Array
    if x.dtype.itemsize <= 4 and k >= x.shape[-1] // _SHORT_SELECTION:
        indices = descending_order(xp, x)[..., :k]
    elif xp is np:
        indices = _places_of_least(_in_reverse_order(widened(x)), k)
    else:
        indices = lax.top_k(x if is_integer(x) else _with_nan_last(xp, x), k)[1]
    return xp.take_along_axis(x, indices, -1), indices


def descending_order(xp: Xp, x: Array) -> Array:
    """Returns the positions that sort rows of at most 32-bit values, with ties in their order and NaN last.

    Sorting numbers that hold both the value and its position is several times as fast as a stable sort.
    """
    if not is_integer(x):
        bits = _with_nan_last(xp, widened(x)).view(np.int32)
        x = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # the bits of a negative float grow as it falls
    width = x.shape[-1].bit_length()
    keys = ~x.astype(np.int64) << width | xp.arange(x.shape[-1])
    return (np.sort(keys) if xp is np else lax.sort(keys, is_stable=False)) & ((1 << width) - 1)


def _places_of_least(keys: Tensor, k: int) -> Tensor:
    """Returns the first `k` positions of a stable sort of each row, and sorts little else."""
    is_short = 0 < k < keys.shape[-1] // _SHORT_SELECTION
    if not is_short or np.isnan(bound := np.partition(keys, k - 1)[..., k - 1 : k]).any():
        return keys.argsort(kind="stable")[..., :k]
    is_chosen = keys <= bound
    if np.count_nonzero(is_chosen) > k * bound.size:  # of the keys that equal the bound, the first count
        is_tied, is_chosen = keys == bound, keys < bound
        is_chosen |= is_tied & (is_tied.cumsum(-1) <= k - is_chosen.sum(-1, keepdims=True))
    places = (np.flatnonzero(is_chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], k)
    return np.take_along_axis(places, np.take_along_axis(keys, places, -1).argsort(kind="stable"), -1)


def _with_nan_last(xp: Xp, x: Array) -> Array:
    """Prepares floats to be ranked by their bits, which put -0.0 below 0.0, and a NaN where its sign says."""
    negative_nan = np.array(-1, f"i{x.dtype.itemsize}").view(x.dtype)
    return xp.where(xp.isnan(x), negative_nan, xp.where(x == 0, 0, x))


@onnx_form("TopKV2")
def top_k_form(x: Value, count: Value) -> list[Value]:
    k = ox.integer(count)
    values.require(k >= 0)
    values.require(k <= x.shape[-1])
    if not is_integer(x):
        # The kernel puts NaN last, and ONNX Runtime anywhere. A sum finds one in a single pass.
        values.require(~ox.is_nan(ox.reduce("ReduceSum", x, [x.ndim - 1])))
    shape = [*x.shape[:-1], k]
    return emit_many("TopK", [x, values.as_vector(k)], [(x.dtype, shape), (INT64, shape)])


# The exact answer meets any recall target.
@kernel("ApproxTopK", ignores=["recall_target", "reduction_input_size_override"])
def approximate_top_k(
    xp: Xp, x: Array, *, k: int, reduction_dimension: int, is_max_k: bool
) -> tuple[Array, Array]:
    axis = positive_axis(reduction_dimension, x.ndim)
    keys = x if is_max_k else _in_reverse_order(x)
    indices = xp.swapaxes(top_k(xp, xp.swapaxes(keys, axis, -1), np.asarray(k))[1], axis, -1)
    return xp.take_along_axis(x, indices, axis), indices


@kernel("NthElement")
def nth_element(xp: Xp, x: Array, n: Array, *, reverse: bool) -> Array:
    if x.ndim == 0 or n.ndim:
        raise invalid(f"input must have an axis and n be a scalar, but the shapes are {x.shape}, {n.shape}")
    require_in_range(n, x.shape[-1], "n")
    return xp.sort(widened(x))[..., x.shape[-1] - 1 - n if reverse else n]


@kernel("InTopKV2")
def in_top_k(xp: Xp, predictions: Array, targets: Array, k: Array) -> Array:
    if predictions.ndim != 2 or targets.shape != predictions.shape[:1] or k.ndim:
        raise invalid(
            "predictions, targets and k must have the shapes [batch, classes], [batch] and [], but have "
            f"{list(predictions.shape)}, {list(targets.shape)} and {list(k.shape)}"
        )
    is_target = targets[:, np.newaxis] == xp.arange(predictions.shape[1])
    target_scores = xp.where(is_target, predictions, 0).sum(1, keepdims=True)
    return is_target.any(1) & xp.isfinite(predictions).all(1) & ((predictions > target_scores).sum(1) < k)


@kernel("InTopK")
def in_top_k_by_attribute(xp: Xp, predictions: Array, targets: Array, *, k: int) -> Array:
    return in_top_k(xp, predictions, targets, np.asarray(k))


def _search_rows(xp: Xp, rows: Array, values: Array, side: str) -> Array:
    if rows.ndim != 2 or values.ndim != 2 or len(rows) != len(values):
        raise invalid(
            "sorted_inputs and values must be matrices with the same number of rows, but have shapes "
            f"{list(rows.shape)} and {list(values.shape)}"
        )
    search = functools.partial(xp.searchsorted, side=side)
    if xp is not np:
        return jax.vmap(search)(rows, values)
    return np.array(list(map(search, widened(rows), widened(values))), np.intp).reshape(values.shape)


@kernel("LowerBound")
def lower_bound(xp: Xp, rows: Array, values: Array) -> Array:
    # No element is less than NaN, though NumPy sorts it last.
    return xp.where(xp.isnan(values), 0, _search_rows(xp, rows, values, "left"))


@kernel("UpperBound")
def upper_bound(xp: Xp, rows: Array, values: Array) -> Array:
    return _search_rows(xp, rows, values, "right")
