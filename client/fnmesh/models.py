"""Handles on a loaded model and its signatures."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from grpc import StatusCode

from fnmesh.calls import CallFuture, Finisher
from fnmesh.connection import MESH
from fnmesh.functions import explain
from fnmesh.plans import Plan
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_protos.v1 import mesh_pb2 as pb

if TYPE_CHECKING:
    from fnmesh.mesh import Mesh


class TensorSpec(NamedTuple):
    dtype: DType
    shape: Shape  # None for an unknown rank, and -1 for an unknown size
    has_default: bool = False

    def __repr__(self) -> str:
        optional = " (optional)" if self.has_default else ""
        return dtypes.name(self.dtype) + describe_shape(self.shape) + optional


def read_specs(specs: Any) -> Mapping[str, TensorSpec]:
    return {
        spec.name: TensorSpec(
            dtypes.from_enum(spec.dtype), tensors.shape_from_proto(spec.shape), spec.has_default
        )
        for spec in specs
    }


class Signature:
    """Takes its inputs as keywords, or as one mapping where a name is `timeout` or `call_id`.

    It runs whichever model has the name at the time of the call, so it outlives a replacement.
    """

    def __init__(self, mesh: "Mesh", model: str, key: str, info: pb.SignatureInfo) -> None:
        self.mesh = mesh
        self.model = model
        self.key = key
        self.inputs = read_specs(info.inputs)
        self.outputs = read_specs(info.outputs)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {spec}" for name, spec in specs.items())
            for specs in (self.inputs, self.outputs)
        )
        return f"<fnmesh.Signature {self.key}({inputs}) -> ({outputs})>"

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Tensor]:
        """Runs the signature as one transaction. `timeout` and `call_id` are as for `Mesh.call`."""
        return self.mesh._caller.run(*self._call(inputs, named))

    def submit(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> CallFuture[dict[str, Tensor]]:
        return self.mesh._caller.start(*self._call(inputs, named), copy=True)

    def explain(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Plan:
        """The plan for a call. Inputs may be left out, since they decide only the bytes on its edges."""
        given = {**dict.fromkeys(self.inputs), **(inputs or {}), **named}
        return explain(self.mesh, self._request(list(given)), list(given.values()))

    def _call(
        self, inputs: Mapping[str, Any] | None, named: dict[str, Any]
    ) -> tuple[pb.CallRequest, list[Any], Finisher[dict[str, Tensor]], float | None]:
        if inputs is not None and not isinstance(inputs, Mapping):
            example = ", ".join(f"{name}=..." for name in self.inputs) or "no arguments"
            raise invalid(f"the signature {self.key!r} takes its inputs by name; call it with {example}")
        timeout, call_id = (
            None if inputs is None and option in self.inputs else named.pop(option, None)
            for option in ("timeout", "call_id")
        )
        given = {**(inputs or {}), **named}
        request = self._request(list(given), call_id)
        return request, list(given.values()), _named, timeout

    def _request(self, names: list[str], call_id: str | None = None) -> pb.CallRequest:
        action = pb.SignatureCall(model=self.model, signature=self.key, inputs=names)
        return pb.CallRequest(signature=action, call_id=call_id)


def _named(response: pb.CallResponse, results: list[Tensor]) -> dict[str, Tensor]:
    return dict(zip(response.result_names, results))


class UnknownSignatureError(Error, KeyError):
    """Also a KeyError, as a mapping's failure should be."""


class Signatures(dict[str, Any]):
    def __init__(self, model: str, signatures: Mapping[str, Any]) -> None:
        super().__init__(signatures)
        self._model = model

    def __missing__(self, key: str) -> Any:
        raise UnknownSignatureError(
            StatusCode.NOT_FOUND,
            f"the model {self._model!r} has no signature {key!r}; use one of {', '.join(map(repr, self))}",
        )


class Model:
    """A SavedModel on the mesh. The details are as of when the handle was made."""

    def __init__(self, mesh: "Mesh", info: pb.ModelInfo) -> None:
        self.mesh = mesh
        self.info = info
        self.name: str = info.name
        self.version: int = info.version
        found = {
            key: Signature(mesh, info.name, key, info.signatures[key]) for key in sorted(info.signatures)
        }
        self.signatures: Mapping[str, Signature] = MappingProxyType(Signatures(info.name, found))

    def __repr__(self) -> str:
        return f"<fnmesh.Model {self.name!r} version {self.version}: {', '.join(self.signatures)}>"

    def unload(self) -> None:
        """Frees the model's memory: at once, or when the calls that are running have finished."""
        connection = self.mesh._connection
        request = pb.UnloadRequest(
            namespace=connection.namespace, call_id=connection.new_call_id(), name=self.name
        )
        self.mesh._caller.change(MESH["Unload"], request)
