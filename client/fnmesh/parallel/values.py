"""The tensors and variables of a parallel device."""

from collections.abc import Sequence
from typing import Any, NoReturn

from fnmesh import tracing
from fnmesh.steps import Steps, waits
from fnmesh.transport.arguments import Packed
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import unimplemented


class PackedValue(Packed):
    def __init__(self, device: Any, components: Sequence[Any]) -> None:
        self.device = device
        self.mesh = device.mesh
        self.is_async: bool = device.is_async
        self.components = tuple(components)
        self.dtype: DType = components[0].dtype

    def __repr__(self) -> str:
        return f"<fnmesh.{type(self).__name__} {dtypes.name(self.dtype)} on {len(self.components)} devices>"

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None for a dimension in which the components differ."""
        shapes = [component.shape for component in self.components]
        if len(set(map(len, shapes))) > 1:
            raise unimplemented("the components differ in rank, so they have no one shape; unpack them")
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise unimplemented("a packed value cannot be copied off its device as one array; use read or unpack")


class PackedTensor(PackedValue):
    """A `RemoteTensor` on each component of a parallel device."""

    def read(self, *, timeout: float | None = None) -> Any:
        """Returns a list with the value of each component."""
        return self.mesh.run_op("IdentityN", self.components, timeout=timeout)


class PackedVariable(tracing.VariableOps, PackedValue):
    """A `Variable` on each component of a parallel device. A node uses the one on its own device."""

    is_variable = True

    def read(self, *, timeout: float | None = None) -> Any:
        """Returns the value of each component, all as of one moment."""
        return super().read() if tracing.is_tracing() else self._read(timeout)

    def assign(self, value: Any, *, timeout: float | None = None) -> Any:
        """Gives each component its part of a packed tensor, or all of them one value."""
        return super().assign(value) if tracing.is_tracing() else self._assign(value, timeout)

    @waits
    def delete(self, *, timeout: float | None = None) -> Steps[None]:
        for variable in dict.fromkeys(self.components):
            yield variable.delete(timeout=timeout)

    @waits
    def _read(self, timeout: float | None) -> Steps[Any]:
        (packed,) = yield self.device.run_op("ReadVariableOp", self, timeout=timeout)
        return (yield packed.read(timeout=timeout))

    @waits
    def _assign(self, value: Any, timeout: float | None) -> Steps[Any]:
        runner = self.device if isinstance(value, Packed) else self.mesh
        yield runner.run_op("AssignVariableOp", self, value, validate_shape=True, timeout=timeout)
