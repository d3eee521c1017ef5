"""The steps of `tf.data` pipelines that ordinary ops cannot express, or only slowly."""

import collections
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from grpc import StatusCode

from fnmesh_graph.rewrites.datasets import kernel_ops
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, data_loss, invalid
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_worker.kernels.arrays import lists
from fnmesh_worker.kernels.checks import is_traced, require, require_in_range
from fnmesh_worker.kernels.random.philox import Stream
from fnmesh_worker.kernels.registry import Array, Stored, Xp, host_kernel, kernel, onnx_form
from fnmesh_worker.kernels.sparse.ragged_variants import Variants
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Value
from fnmesh_worker.values.opaque import Opaque
from fnmesh_worker.values.tensor_lists import ListType, TensorList

_END = "End of sequence: the iterator has no element left; use get_next_as_optional, or repeat the dataset"


@dataclass(frozen=True, eq=False)
class Store(Opaque, kind="store"):
    """Hides a tensor list from the engines that compile."""

    items: TensorList

    def parts(self) -> tuple[Any, ...]:
        return (self.items,)

    @classmethod
    def from_parts(cls, *parts: Any) -> "Store":
        return cls(*parts)


@host_kernel(kernel_ops.EMPTY_STORE)
def empty_store(*, T: DType) -> Store:
    return Store(TensorList(ListType(T, None), 0))


@host_kernel(kernel_ops.APPEND)
def append(store: Store, item: Stored) -> Store:
    return Store(store.items.set(len(store.items), item))


@host_kernel(kernel_ops.STORE_LENGTH)
def store_length(store: Any) -> int:
    require(
        isinstance(store, Store | Variants), "of variants, only the rows of a ragged tensor can be sliced"
    )
    return len(store.items)


def _items(store: Any, positions: Tensor) -> list[Any]:
    require_in_range(positions, store_length(store), "the position of an element")
    get = store.items.get if isinstance(store, Store) else store.items.__getitem__
    return [*map(get, positions.ravel().tolist())]


@host_kernel(kernel_ops.STORE_ITEM)
def store_item(store: Any, position: Tensor, *, T: DType) -> Any:
    items = _items(store, position)
    if not position.ndim:
        return items[0]
    chosen = TensorList.from_items(ListType(T, None), items)
    return lists.stack(np, chosen, np.asarray(-1), element_dtype=T, num_elements=-1)


@host_kernel(kernel_ops.STORE_GATHER)
def store_gather(store: Store, positions: Tensor) -> Store:
    return Store(TensorList.from_items(store.items.type, _items(store, positions)))


@kernel(kernel_ops.CHECK_POSITION)
def check_position(xp: Xp, position: Array, length: Array) -> Array:
    has_element = position < length
    if not is_traced(has_element) and not has_element:
        raise Error(StatusCode.OUT_OF_RANGE, _END)
    require(has_element, _END)
    return position


@onnx_form(kernel_ops.CHECK_POSITION)
def check_position_form(position: Value, length: Value) -> Value:
    values.require(position < length)
    return position


def _words(seeds: Tensor, first: int, count: int) -> Tensor:
    """Returns part of the sequence of 32-bit numbers that a pair of seeds stands for."""
    key, high = seeds.astype(np.uint64)
    blocks = np.arange(first // 4, (first + count + 3) // 4, dtype=np.uint64)
    words: Tensor = Stream(np, key, np.uint64(0), high).blocks(blocks).ravel()[first % 4 :][:count]
    return words


@host_kernel(kernel_ops.PASS_SEEDS)
def pass_seeds(seeds: Tensor, earlier_passes: Tensor) -> Tensor:
    return _words(seeds, 2 * int(earlier_passes), 2)


@host_kernel(kernel_ops.SHUFFLED_ORDER)
def shuffled_order(
    seeds: Tensor, earlier_draws: Tensor, length: Tensor, buffer_size: Tensor, count: Tensor
) -> Tensor:
    """The buffer is a window on the order. The element that is drawn swaps places with the window's first."""
    order = np.arange(int(length), dtype=np.int64)
    firsts = np.arange(int(count), dtype=np.int64)
    drawn = firsts + _words(seeds, int(earlier_draws), int(count)) % np.minimum(buffer_size, length - firsts)
    cells = order.data  # quicker than the array for one element at a time
    for first, other in enumerate(drawn.data):
        cells[first], cells[other] = cells[other], cells[first]
    return order


@host_kernel(kernel_ops.INTERLEAVED_ORDER)
def interleaved_order(ends: Store, cycle_length: Tensor, block_length: Tensor) -> list[int]:
    """`ends` starts with 0. A dataset gives up its place in the cycle when it cannot fill a block."""
    waiting = itertools.starmap(range, itertools.pairwise(map(int, ends.items.items())))
    cycle, block = collections.deque(itertools.islice(waiting, int(cycle_length))), int(block_length)
    order: list[int] = []
    while cycle:
        positions = cycle.popleft()
        order += positions[:block]
        cycle.extend([positions[block:]] if len(positions) >= block else itertools.islice(waiting, 1))
    return order


@host_kernel(kernel_ops.PADDED_STACK)
def padded_stack(store: Store, shape: Tensor, padding: Tensor) -> Tensor:
    require(shape.ndim == 1 and padding.ndim == 0, "a padded shape must be a vector, and a padding a scalar")
    wanted, rows = tuple(shape.tolist()), [np.asarray(item) for item in store.items.items()]
    for row in rows:
        if row.ndim != len(wanted) or any(0 <= limit < size for size, limit in zip(row.shape, wanted)):
            raise (data_loss if row.ndim == len(wanted) else invalid)(
                f"an element of shape {list(row.shape)} cannot be padded to {describe_shape(wanted)}; "
                "give padded_shapes the rank of the elements, and sizes that are no smaller"
            )
    sizes = map(max, zip(wanted, *(row.shape for row in rows)))
    batch = np.full((len(rows), *sizes), padding, padding.dtype)
    for at, row in enumerate(rows):
        corner: tuple[Any, ...] = (at, *map(slice, row.shape), ...)
        batch[corner] = row
    return batch
