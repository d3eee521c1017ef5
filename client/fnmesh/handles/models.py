"""Handles on a loaded model and its signatures."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from grpc import StatusCode

from fnmesh.handles import requests
from fnmesh.handles.base import Handle
from fnmesh.reports.plans import Plan
from fnmesh.steps import Steps, waits
from fnmesh.transport.session import Finish
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Shape, Tensor, describe_shape
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import mesh_pb2 as pb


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


class Signature(Handle):
    """Takes its inputs as keywords, or as one mapping where a name is `timeout` or `call_id`.

    It runs whichever model has the name at the time of the call, so it outlives a replacement.
    """

    def __init__(self, mesh: Any, model: str, key: str, info: pb.SignatureInfo) -> None:
        super().__init__(mesh)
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

    @waits
    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Steps[Any]:
        """Runs the signature as one transaction. `timeout` and `call_id` are as for `Mesh.call`."""
        return (yield self._transport.call(*self._call(inputs, named)))

    def submit(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        return self._transport.submit(*self._call(inputs, named))

    @waits
    def explain(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Steps[Plan]:
        """Returns the plan for a call. Inputs may be left out, since they decide only its bytes."""
        given = {**dict.fromkeys(self.inputs), **(inputs or {}), **named}
        return requests.explain(self._transport, self._request(list(given)), list(given.values()))

    def _call(
        self, inputs: Mapping[str, Any] | None, named: dict[str, Any]
    ) -> tuple[pb.CallRequest, list[Any], Finish[dict[str, Tensor]], float | None]:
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
    """A model has no signature of a name that can be called.

    It is also a KeyError, as a mapping's failure should be.
    """


class Signatures(dict[str, Any]):
    def __init__(self, model: str, signatures: Mapping[str, Any], refused: Mapping[str, Error]) -> None:
        super().__init__(signatures)
        self._model = model
        self._refused = refused

    def __missing__(self, key: str) -> Any:
        if (reason := self._refused.get(key)) is not None:
            raise UnknownSignatureError(reason.code, reason.message, reason.function, reason.node)
        raise UnknownSignatureError(
            StatusCode.NOT_FOUND,
            f"the model {self._model!r} has no signature {key!r}; use one of {', '.join(map(repr, self))}",
        )


class Model(Handle):
    """A SavedModel on the mesh. The details are as of when the handle was made."""

    _signature_class = Signature

    def __init__(self, mesh: Any, info: pb.ModelInfo) -> None:
        super().__init__(mesh)
        self.info = info
        self.name: str = info.name
        self.version: int = info.version
        self.replicas: int = info.replicas
        # The signatures that cannot run here, each with the reason.
        self.refused_signatures = {key: rpc.from_failure(own) for key, own in info.refused_signatures.items()}
        found = {
            key: self._signature_class(mesh, info.name, key, info.signatures[key])
            for key in sorted(info.signatures)
        }
        self.signatures: Mapping[str, Signature] = MappingProxyType(
            Signatures(info.name, found, self.refused_signatures)
        )

    def __repr__(self) -> str:
        return f"<fnmesh.Model {self.name!r} version {self.version}: {', '.join(self.signatures)}>"

    @waits
    def unload(self) -> Steps[None]:
        """Frees the model's memory: at once, or when the calls that are running have finished."""
        yield self._transport.change("Unload", pb.UnloadRequest(name=self.name))
