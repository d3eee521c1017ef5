"""The calls with which loads and checkpoints fill and read variables, a block of rows at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fnmesh_graph import block_ops
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.calls import Call
from fnmesh_server.catalog import Variable
from fnmesh_server.planner import Source

_INDEX = np.dtype(np.int64)


@dataclass(eq=False, kw_only=True)
class SetUpCall(Call):
    """Makes its variables and tables on `device`."""

    device: str

    def check(self) -> None:
        """Its variable need not exist yet."""

    def new_home(self, variable: Variable, request: str) -> str:
        return self.device


class ReservedRead(Call):
    """Reads a variable, or one shard, whose lock a reservation holds."""

    takes_locks = False

    def as_sharded(self, variable: Variable) -> VariableInfo | None:
        return None


@functools.cache
def fill_rows(dtype: DType) -> Source:
    return _block_op(block_ops.FILL_ROWS, dtype, (_INDEX, _INDEX, dtype), ())


@functools.cache
def read_rows(dtype: DType) -> Source:
    return _block_op(block_ops.READ_ROWS, dtype, (_INDEX, _INDEX), (dtype,))


def _block_op(op: str, dtype: DType, takes: Sequence[DType], gives: tuple[DType, ...]) -> Source:
    args = tuple(Arg(f"arg{i}", taken) for i, taken in enumerate([dtypes.RESOURCE, *takes]))
    node = Node(op, op, tuple(Ref(arg.name) for arg in args), gives, {"dtype": dtype})
    graph = Graph(args, (node,), node.outputs, (node.name,))
    return Source("", op, dtype, lambda: lambda: graph)
