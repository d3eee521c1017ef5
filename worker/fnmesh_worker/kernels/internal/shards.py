"""Takes indices and operands to the shards of a variable, and brings back the rows that they find."""

import itertools
import math

import numpy as np

from fnmesh_graph import ops, shard_ops
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_worker.kernels.checks import all_in_range, require, require_in_range
from fnmesh_worker.kernels.random.distributions import keyed_stream
from fnmesh_worker.kernels.random.philox import Stream
from fnmesh_worker.kernels.registry import Array, State, Static, Xp, host_kernel, kernel, loop_kernel
from fnmesh_worker.kernels.state.id_groups import sum_repeats
from fnmesh_worker.values import opaque

# The method of a stream that each op draws with.
DRAWS = {
    "StatelessRandomUniformV2": "uniform",
    "StatelessRandomNormalV2": "normal",
    "StatelessTruncatedNormalV2": "truncated_normal",
}


def _row_ids(
    indices: Tensor, nd: bool, rows: int, drops_negative: bool = False, wraps: bool = False
) -> Tensor:
    """Returns the ids, checked and unsigned, so that one comparison tells whether each lies in a range."""
    if nd:
        require(
            indices.ndim > 0 and indices.shape[-1] > 0, "each index of a sharded variable must name a row"
        )
    ids = (indices[..., 0] if nd else indices).astype(np.int64, copy=False)
    if not all_in_range(ids, rows):
        ids = np.where(ids < 0, ids + rows, ids) if wraps else ids
        require_in_range(np.maximum(ids, 0) if drops_negative else ids, rows)
    return ids.view(np.uint64)


def _counted_from(start: int, indices: Tensor, nd: bool) -> Tensor:
    """Changes a shard's own copy of some indices in place."""
    if len(indices):
        (indices[:, 0] if nd else indices)[...] -= start
    return indices


@host_kernel(shard_ops.OWN_IDS)
def own_ids(indices: Tensor, *, nd: bool, wraps: bool, start: int, stop: int, rows: int) -> Tensor:
    local = _row_ids(indices, nd, rows, wraps=wraps) - start
    is_own = local < stop - start
    return _counted_from(start, indices[is_own], nd) if nd else local[is_own].view(np.int64)


@host_kernel(shard_ops.OWN_ROWS)
def own_rows(
    indices: Tensor,
    values: Tensor,
    *,
    nd: bool,
    sums_to_rank: int,
    sums_repeats: bool,
    bounds: tuple[int, ...],
) -> tuple[list[Tensor], list[Tensor]]:
    rows = bounds[-1]
    if nd and indices.ndim == 1:
        indices = indices[:, None]
    ids = _row_ids(indices, nd, rows, drops_negative=sums_to_rank > 0)
    if sums_to_rank:
        _has_all_rows((rows, *values.shape[ids.ndim :]), sums_to_rank, rows, broadcasts=False)
    require(
        not values.ndim or values.shape[: ids.ndim] == ids.shape,
        lambda: (
            f"the updates have shape {describe_shape(values.shape)}, "
            f"which must start with that of the indices, {describe_shape(ids.shape)}"
        ),
    )
    if sums_repeats and ids.ndim == 1 and values.ndim:  # the shards refuse any other
        return _own_sums(ids.view(np.int64), values, bounds)
    # A dropped index comes after all bounds.
    owners = np.array(bounds, np.uint64).searchsorted(ids.ravel(), side="right").astype(np.int16)
    order = owners.argsort(stable=True)
    ends = np.bincount(owners, minlength=len(bounds)).cumsum().tolist()[: len(bounds)]

    def by_shard(x: Tensor) -> list[Tensor]:
        ordered = x.reshape(ids.size, *x.shape[ids.ndim :]).take(order, axis=0)
        return [ordered[start:end] for start, end in itertools.pairwise(ends)]

    local = [_counted_from(start, own, nd) for start, own in zip(bounds, by_shard(indices))]
    is_for_all = not values.ndim and (ids.ndim or not (nd or sums_to_rank))
    return local, [values] * len(local) if is_for_all else by_shard(values)


def _own_sums(ids: Tensor, values: Tensor, bounds: tuple[int, ...]) -> tuple[list[Tensor], list[Tensor]]:
    """The sort that brings an id's repeats together also brings each shard's ids together."""
    ids, sums = sum_repeats(ids, values)
    spans = [*itertools.starmap(slice, itertools.pairwise(ids.searchsorted(bounds).tolist()))]
    return [ids[span] - start for span, start in zip(spans, bounds)], [sums[span] for span in spans]


# No host kernel, since the shape of its result does not depend on the data, and what follows can be compiled.
@loop_kernel(shard_ops.STITCH)
def stitch(xp: Xp, indices: Array, found: list[Array], *, nd: bool, bounds: tuple[int, ...]) -> Array:
    ids = indices[..., 0] if nd else indices
    owners = xp.searchsorted(xp.asarray(bounds), ids.ravel(), side="right").astype(np.int16)
    order = owners.argsort(stable=True)
    if xp is np:
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
    else:
        places = order.argsort()
    return xp.concatenate(found).take(places, axis=0).reshape(ids.shape + found[0].shape[1:])


def _has_all_rows(shape: tuple[int, ...], rank: int, rows: int, broadcasts: bool) -> bool:
    if len(shape) == rank and shape[0] == rows:
        return True
    if broadcasts and (len(shape) < rank or (len(shape) == rank and shape[0] == 1)):
        return False
    raise invalid(
        f"a tensor of shape {describe_shape(shape)} meets a sharded variable with {rank} axes and "
        f"{rows} rows; give it the variable's shape. If it is meant to have more axes, state their number "
        "with tf.ensure_shape, or write `variable[:]` if one worker has room for all of the variable"
    )


@kernel(shard_ops.ROWS_OF)
def rows_of(xp: Xp, x: Array, *, rank: int, broadcasts: bool, start: int, stop: int, rows: int) -> Array:
    return x[start:stop] if _has_all_rows(x.shape, rank, rows, broadcasts) else x


@kernel(shard_ops.SHAPE_OF_ROWS)
def shape_of_rows(
    xp: Xp, x: Static, *, rank: int, broadcasts: bool, start: int, stop: int, rows: int
) -> Array:
    shape = x.ravel().tolist()
    if _has_all_rows(tuple(shape), rank if x.ndim else 1, rows, broadcasts):
        shape[0] = stop - start
    return np.reshape(np.array(shape, x.dtype), x.shape)


@kernel(shard_ops.RANDOM_ROWS)
def random_rows(
    xp: Xp,
    shape: Static,
    key: Array,
    counter: Array,
    alg: Static,
    *,
    dtype: DType,
    op: str,
    start: int,
    stop: int,
    rows: int,
) -> Array:
    _has_all_rows(tuple(shape.tolist()), len(shape), rows, broadcasts=False)
    inner = shape[1:].tolist()
    stream = keyed_stream(xp, key, counter, alg)
    if not isinstance(stream, Stream):
        raise unimplemented("ThreeFry cannot fill a sharded variable shard by shard; use 'philox'")
    return getattr(stream, DRAWS[op])((stop - start, *inner), dtype, start * math.prod(inner))


@host_kernel(ops.ADOPT, writes=["resource"])
def adopt(state: State, source: State) -> State:
    return source


@host_kernel(ops.PIN, writes=["resource"])
def pin(state: State, source: State) -> State:
    return opaque.pinned(source)
