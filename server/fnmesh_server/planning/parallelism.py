"""The two ways in which a call can ask for a training step to use several workers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import ops
from fnmesh_graph.graph import Arg
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import AttrValue

# In the order of the fields of `Parallelism`.
ATTRS = {ops.REPLICAS: "int", ops.BATCH_AXES: "list(int)", ops.FIXED_BATCH: "bool", ops.MAX_STALENESS: "int"}


class Parallelism(NamedTuple):
    replicas: int = 1  # the most workers over which the batch is split
    # Those of the first tensor arguments, with -1 for one that every replica gets whole.
    batch_axes: tuple[int, ...] = ()
    has_fixed_batch: bool = False  # whether to compile for the batch's size, although it is declared open
    max_staleness: int = 0  # how many steps may commit while the gradient is computed

    def axis_of(self, position: int) -> int:
        return self.batch_axes[position] if position < len(self.batch_axes) else -1

    def rows(self, tensors: Sequence[Tensor]) -> int:
        """Returns the size of the batch."""
        sizes = {
            tensor.shape[axis] if axis < tensor.ndim else -1
            for tensor, axis in zip(tensors, self.batch_axes)
            if axis >= 0
        }
        if len(sizes) > 1 or -1 in sizes:
            raise invalid(f"the arguments must have one size along their {ops.BATCH_AXES}, {self.batch_axes}")
        return sizes.pop() if sizes else 0

    def split(self, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
        """Returns the arguments of a graph from `data_parallel.distribute` for `count` replicas."""
        parts: list[Tensor] = []
        for position, tensor in enumerate(tensors):
            axis = self.axis_of(position)
            parts += np.array_split(tensor, count, axis) if axis >= 0 else [tensor]
        rows, start = self.rows(tensors), 0
        for index in range(count):
            own = rows // count + (index < rows % count)
            parts.append(np.empty((rows, start, own, 0), bool))
            start += own
        return parts

    def as_compiled(self, args: Sequence[Arg]) -> list[Arg]:
        """Returns the arguments with a size on each batch axis, if the batch is fixed."""
        tensors = [arg for arg in args if arg.dtype != RESOURCE]
        for position, arg in enumerate(tensors if self.has_fixed_batch else ()):
            shape = arg.shape and tuple(
                1 if i == self.axis_of(position) else n for i, n in enumerate(arg.shape)
            )
            tensors[position] = replace(arg, shape=shape)
        return [*tensors, *(arg for arg in args if arg.dtype == RESOURCE)]


def from_attrs(given: Mapping[str, AttrValue]) -> Parallelism:
    values = (
        attr_values.decode(given[name], kind) if name in given else default
        for (name, kind), default in zip(ATTRS.items(), Parallelism())
    )
    wanted = Parallelism._make(values)
    if wanted.replicas < 1 or wanted.max_staleness < 0:
        raise invalid(f"{ops.REPLICAS} must be at least 1, and {ops.MAX_STALENESS} at least 0")
    if wanted.replicas > 1 and wanted.max_staleness:
        raise invalid("a step cannot be both split over replicas and asynchronous; ask for one of the two")
    return wanted
