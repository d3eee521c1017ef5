"""Lets a task's function use the client's own variables, by copying them in and out."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import ResourceHandleProto
from fnmesh_server.eager.alternation import ClientOp, Sides
from fnmesh_server.eager.executable import Executable
from fnmesh_server.eager.values import Handle, Resources, Value
from fnmesh_server.state.resources import ResourceKey


class Lender(Sides, Protocol):
    async def call_op(
        self, op: str, attrs: dict[str, AttrValue], label: str, inputs: Sequence[Value]
    ) -> list[Value]: ...


class _Loan(NamedTuple):
    original: Handle
    copy: Handle
    value: Tensor  # which both had at first


class Loans:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._one_at_a_time = asyncio.Lock()  # or two tasks could each undo the other's update

    async def call(
        self, executable: Executable, inputs: Sequence[Value], lent: Sequence[Handle], sides: Lender
    ) -> list[Value]:
        """Calls a function with copies of the inputs that are `lent`, and writes back what it changes."""
        key_of = self._resources.key_of
        async with self._one_at_a_time:
            loans: dict[ResourceKey, _Loan] = {}
            for key, handle in {key_of(handle): handle for handle in lent}.items():
                loans[key] = await self._copy_in(handle, executable.label, sides)
            copies = {id(handle): loans[key_of(handle)].copy for handle in lent}
            outputs = await sides.call(executable, [copies.get(id(value), value) for value in inputs])
            for loan in loans.values():
                await _copy_out(loan, executable.label, sides)
        originals = {id(loan.copy): loan.original for loan in loans.values()}
        return [originals.get(id(value), value) for value in outputs]

    async def _copy_in(self, handle: Handle, label: str, sides: Lender) -> _Loan:
        attrs = {"dtype": AttrValue(type=handle.proto.dtypes_and_shapes[0].dtype)}
        (value,) = await sides.call_client(ClientOp("ReadVariableOp", attrs, False), [handle])
        copy = Handle(ResourceHandleProto(device=label, name=self._resources.new_name()))
        self._resources.owning(copy, self._resources.key_of(copy))
        await sides.call_op("AssignVariableOp", attrs, label, [copy, value])
        return _Loan(handle, copy, await sides.fetch(value))


async def _copy_out(loan: _Loan, label: str, sides: Lender) -> None:
    attrs = {"dtype": AttrValue(type=dtypes.to_enum(loan.value.dtype))}
    value = await sides.fetch((await sides.call_op("ReadVariableOp", attrs, label, [loan.copy]))[0])
    if tensors.to_proto(value) != tensors.to_proto(loan.value):
        await sides.call_client(ClientOp("AssignVariableOp", attrs, False), [loan.original, value])
