"""Several devices that act as one."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from grpc import StatusCode

from fnmesh import definitions
from fnmesh.handles import requests, single_ops
from fnmesh.handles.base import Handle
from fnmesh.handles.functions import Function
from fnmesh.handles.remote_tensors import RemoteTensor
from fnmesh.handles.variables import VariableHandle
from fnmesh.parallel.values import PackedTensor, PackedValue, PackedVariable
from fnmesh.reports.plans import Plan
from fnmesh.steps import Steps, run_blocking, waits
from fnmesh.tracing import TracedFunction, structures
from fnmesh.tracing.functions import prepare
from fnmesh.transport.arguments import Remote
from fnmesh.transport.session import Finish
from fnmesh_graph import attrs as attr_values
from fnmesh_graph import devices, ops
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1 import mesh_pb2 as pb

AnyFunction: TypeAlias = str | Function | TracedFunction
_Call: TypeAlias = tuple[pb.CallRequest, Sequence[Any], Finish[Any]]


class ParallelDevice(Handle):
    """A call on it runs on every component at once, as one transaction, and gives packed tensors.

    A member is a device, or another parallel device. `devices` lists the components, nested ones spread out.
    """

    def __init__(
        self, mesh: Any, members: Sequence["str | ParallelDevice"], workers: Sequence[Any] = ()
    ) -> None:
        if isinstance(members, str) or not members:
            raise invalid("a parallel device needs a list of one or more devices")
        if any(isinstance(member, ParallelDevice) and member.mesh is not mesh for member in members):
            raise invalid("a nested parallel device belongs to another mesh; make it from this one")
        available = [device for worker in workers or mesh.blocking.workers() for device in worker.devices]
        super().__init__(mesh)
        self.members = tuple(
            devices.matching(member, available, strict=True)[0] if isinstance(member, str) else member
            for member in members
        )
        self.devices: tuple[str, ...] = tuple(
            device
            for member in self.members
            for device in ([member] if isinstance(member, str) else member.devices)
        )

    def __repr__(self) -> str:
        return f"<fnmesh.ParallelDevice of {', '.join(map(str, self.members))}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParallelDevice) and other.mesh is self.mesh and other.members == self.members

    def __hash__(self) -> int:
        return hash(self.members)

    @waits
    def pack(self, values: Sequence[Any]) -> Steps[Any]:
        """Packs a value for each member. Tensors are copied to their devices; variables must be there."""
        if isinstance(values, PackedValue) or len(values) != len(self.members):
            raise invalid(
                f"pack needs a list of {len(self.members)} values, one for each member of the device"
            )
        parts = [part for member, value in zip(self.members, values) for part in self._parts(member, value)]
        if any(isinstance(part, VariableHandle) for part in parts):
            return self._pack_variables(parts)
        typed = {dtype: part for part in parts if (dtype := single_ops.own_dtype(part)) is not None}
        _require_one(typed)
        if all(
            isinstance(part, RemoteTensor) and part.device == home for part, home in zip(parts, self.devices)
        ):
            return PackedTensor(self, parts)
        # Python numbers take the dtype of the arrays among them.
        identity, _ = single_ops.wrap("Identity", [next(iter(typed.values()), parts[0])], {}, "")
        request = requests.call_request(self._transport, identity, keep=True)
        self._mark(request, [0])
        return (yield self._transport.call(request, parts, self._results, None))[0]

    @waits
    def replicate(self, value: Any) -> Steps[Any]:
        """Returns a packed tensor whose components all have one value."""
        if isinstance(value, PackedValue):
            raise invalid("the value is already packed")
        return (yield self._transport.call(*self._op_call("Identity", [value], {}), None))[0]

    def unpack(self, packed: Any) -> list[Any]:
        """Returns each member's `RemoteTensor` or `Variable`, or a nested device's own packed value."""
        if not isinstance(packed, PackedValue) or packed.device != self:
            raise invalid(f"unpack needs a value that is packed on this device, not {_describe(packed)}")
        parts = iter(packed.components)
        return [
            next(parts)
            if isinstance(member, str)
            else type(packed)(member, list(itertools.islice(parts, len(member.devices))))
            for member in self.members
        ]

    @waits
    def variable(self, name: str, value: Any) -> Steps[PackedVariable]:
        """Creates `name/0`, `name/1` and so on, with one value or with the components of a packed tensor."""
        values = (
            (yield self._own(value).read()) if isinstance(value, PackedValue) else [value] * len(self.devices)
        )
        made: list[Any] = []
        try:
            for index, (device, part) in enumerate(zip(self.devices, values)):
                made.append((yield self.mesh.variable(f"{name}/{index}", part, device)))
        except (Exception, KeyboardInterrupt, asyncio.CancelledError):
            for variable in made:
                yield variable.delete()
            raise
        return PackedVariable(self, made)

    def register(self, source: definitions.Source, **options: Any) -> Any:
        """Registers with the mesh. With `call`, it lets `traced.on(device)` work like `traced.on(mesh)`."""
        return self.mesh.register(source, **options)

    @waits
    def call(
        self, /, function: AnyFunction, *args: Any, timeout: float | None = None, **options: Any
    ) -> Steps[Any]:
        """Takes the options of `Mesh.call` but `keep`. A traced function's results stay nested."""
        call = yield from self._call(self.mesh, function, args, keep=True, **options)
        return (yield self._transport.call(*call, timeout))

    def submit(self, function: AnyFunction, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        """Starts a call, and returns a future whose `cancel()` stops every component."""
        call = run_blocking(self._call(self.mesh.blocking, function, args, keep=True, **options))
        return self._transport.submit(*call, timeout)

    @waits
    def run_op(self, op: str, /, *args: Any, timeout: float | None = None, **attrs: Any) -> Steps[Any]:
        _refuse_plain_tensors(args)
        return (yield self._transport.call(*self._op_call(op, args, attrs), timeout))

    def submit_op(self, op: str, /, *args: Any, timeout: float | None = None, **attrs: Any) -> Any:
        _refuse_plain_tensors(args)
        return self._transport.submit(*self._op_call(op, args, attrs), timeout)

    @waits
    def explain(self, function: AnyFunction, *args: Any, **options: Any) -> Steps[Plan]:
        """Returns the plan that `call` would follow."""
        request, values, _ = yield from self._call(self.mesh, function, args, keep=False, **options)
        return (yield from requests.explain(self._transport, request, values))

    def _call(self, mesh: Any, function: Any, args: Sequence[Any], /, **options: Any) -> Steps[_Call]:
        _refuse_plain_tensors(args)
        arrange: Callable[[list[PackedTensor]], Any] = list
        if isinstance(function, TracedFunction):
            function, args, outline = yield from prepare(function, mesh, args)
            arrange = functools.partial(structures.refill, outline)
        request = requests.call_request(self._transport, function, **options)
        return request, self._spread(request, args), lambda *answer: arrange(self._results(*answer))

    def _op_call(self, op: str, args: Sequence[Any], attrs: Mapping[str, Any]) -> _Call:
        definition, values = single_ops.wrap(op, args, attrs, "")
        request = requests.call_request(self._transport, definition, keep=True)
        return request, self._spread(request, values), self._results

    def _spread(self, request: pb.CallRequest, args: Sequence[Any]) -> list[Any]:
        self._mark(request, [position for position, arg in enumerate(args) if isinstance(arg, PackedValue)])
        return [
            part
            for arg in args
            for part in (self._own(arg).components if isinstance(arg, PackedValue) else [arg])
        ]

    def _mark(self, request: pb.CallRequest, packed: Sequence[int]) -> None:
        request.attrs[ops.PARALLEL_DEVICES].CopyFrom(attr_values.encode(self.devices, "list(string)"))
        request.attrs[ops.PACKED_ARGS].CopyFrom(attr_values.encode(packed, "list(int)"))

    def _results(self, response: pb.CallResponse, _: list[Tensor]) -> list[PackedTensor]:
        tensors = [RemoteTensor(self.mesh, value.remote) for value in response.results]
        size = len(self.devices)
        return [PackedTensor(self, tensors[start : start + size]) for start in range(0, len(tensors), size)]

    def _own(self, packed: PackedValue) -> Any:
        if packed.device != self:
            raise invalid(f"{_describe(packed)} cannot be used on {self!r}; unpack it and pack it here")
        return packed

    def _parts(self, member: "str | ParallelDevice", value: Any) -> Sequence[Any]:
        if not isinstance(value, PackedValue):
            if isinstance(member, str):
                return [value]
            raise unimplemented(
                "a plain value cannot be copied onto a nested parallel device; pack it there first"
            )
        if value.device != member:
            raise invalid(f"{_describe(value)} cannot be the component for {member}; unpack it first")
        return value.components

    def _pack_variables(self, parts: Sequence[Any]) -> PackedVariable:
        for part, device in zip(parts, self.devices):
            if not isinstance(part, VariableHandle) or part.device != device:
                raise invalid(
                    f"the component for {device} must be a variable on that device, not {_describe(part)}"
                )
        _require_one({part.dtype for part in parts})
        return PackedVariable(self, parts)


def _require_one(found: Collection[dtypes.DType]) -> None:
    if len(found) > 1:
        names = " and ".join(sorted(map(dtypes.name, found)))
        raise Error(StatusCode.INTERNAL, f"the components must have one dtype, but have {names}; cast them")


def _refuse_plain_tensors(args: Sequence[Any]) -> None:
    """Scalars and Python lists are constants, which every component gets. A plain variable is shared."""
    for arg in args:
        if isinstance(arg, list | tuple):
            _refuse_plain_tensors(arg)
        elif isinstance(arg, RemoteTensor) or (
            not isinstance(arg, PackedValue | Remote) and len(getattr(arg, "shape", ()))
        ):
            raise invalid(f"{_describe(arg)} is not on the parallel device; use its pack or replicate")


def _describe(value: Any) -> str:
    if isinstance(value, PackedValue):
        return f"a value that is packed on {value.device!r}"
    return repr(value) if isinstance(value, Remote) else f"a plain {type(value).__name__}"
