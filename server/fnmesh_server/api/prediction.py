"""TensorFlow Serving's Predict and GetModelMetadata, so that its clients work unchanged."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import grpc
import numpy as np

from fnmesh_protos import fields, tensors
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1 import mesh_pb2
from fnmesh_protos.v1 import serving_pb2 as pb
from fnmesh_server.api import values
from fnmesh_server.api.admission import Admission, Ticket, fit_one_message
from fnmesh_server.api.handlers import parse, takes_bytes
from fnmesh_server.api.requests import namespace_of
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.model import Model
from fnmesh_server.state.outcomes import CallKey, result_bytes
from fnmesh_server.tasks import on_thread
from fnmesh_server.transactions.invocations import call_signature
from fnmesh_server.transactions.operations import Request

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PredictionService"]

_ORIGINAL_PACKAGE = "tensorflow.serving"
_NAMESPACE_HEADER = "fnmesh-namespace"
_SIGNATURES = "signature_def"
# Packing this much takes about as long as the trip to a thread and back.
_LARGE_BYTES = 1 << 20

T = TypeVar("T")


class PredictionService:
    def __init__(self, coordinator: Coordinator, catalog: Catalog, admission: Admission) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._admission = admission

    @takes_bytes
    async def Predict(self, raw: bytes, context: Any) -> bytes:
        request, inputs = await _off_the_loop_if_large(len(raw), _unpack, raw)
        await self._admission.check_open(context)
        # Nothing is awaited until the call is queued, so the version in the answer is the one that ran.
        model = self._find(request.model_spec, context)
        signature = model.signature(request.model_spec.signature_name)
        if unknown := [name for name in request.output_filter if name not in signature.outputs]:
            raise invalid(
                f"the signature {signature.key!r} of {model.name!r} has no output {unknown[0]!r}; "
                f"choose among {', '.join(map(repr, signature.outputs))}"
            )
        key = CallKey(model.record.namespace)
        try:
            # TensorFlow Serving checks no shapes, and its clients send batches to inputs of a fixed size.
            call = call_signature(model, signature.key, list(inputs), list(inputs.values()), any_shape=True)
            ticket = self._admission.open(Ticket(key, result_bytes(inputs.values())))
        except Error as error:
            called = mesh_pb2.SignatureCall(model=model.name, signature=signature.key)
            self._admission.on_refusal(mesh_pb2.CallRequest(namespace=key.namespace, signature=called), error)
            raise
        try:
            reply = fit_one_message(await self._coordinator.run(Request(call, key)))
        finally:
            self._admission.close(ticket)
        wanted = request.output_filter or signature.outputs
        results = (result for result in reply.results if isinstance(result, np.ndarray))
        outputs = {name: result for name, result in zip(signature.outputs, results) if name in wanted}
        size = sum(result.nbytes for result in outputs.values())
        return await _off_the_loop_if_large(size, _pack, _spec(model, signature.key), outputs)

    async def GetModelMetadata(
        self, request: pb.GetModelMetadataRequest, context: Any
    ) -> pb.GetModelMetadataResponse:
        model = self._find(request.model_spec, context)
        if set(request.metadata_field) != {_SIGNATURES}:
            raise invalid(f"a model has one kind of metadata; set metadata_field to {_SIGNATURES!r}")
        response = pb.GetModelMetadataResponse(model_spec=_spec(model))
        packed = response.metadata[_SIGNATURES]
        packed.type_url = f"type.googleapis.com/{_ORIGINAL_PACKAGE}.SignatureDefMap"
        packed.value = pb.SignatureDefMap(signature_def=model.record.signatures).SerializeToString()
        return response

    def _find(self, spec: pb.ModelSpec, context: Any) -> Model:
        if not spec.name:
            raise invalid("the request names no model; set model_spec.name")
        namespace = dict(context.invocation_metadata() or ()).get(_NAMESPACE_HEADER, "")
        model = self._catalog.model(namespace_of(namespace), spec.name)
        if spec.version_label:
            raise invalid(f"no model has the version label {spec.version_label!r}; leave it out")
        if spec.HasField("version") and spec.version.value != model.record.version:
            raise not_found(
                f"version {model.record.version} of {model.name!r} is loaded, not {spec.version.value}; "
                "leave the version out"
            )
        return model


class UnderOriginalName(grpc.GenericRpcHandler):
    """Answers on TensorFlow Serving's paths. Its package name is not taken, so both can share a process."""

    def __init__(self, handler: grpc.GenericRpcHandler) -> None:
        self._handler = handler

    def service(self, handler_call_details: Any) -> Any:
        service, _, method = handler_call_details.method.rpartition("/")
        if service != f"/{_ORIGINAL_PACKAGE}.{DESCRIPTOR.name}":
            return None
        renamed: Any = SimpleNamespace(method=f"/{DESCRIPTOR.full_name}/{method}")
        return self._handler.service(renamed)


def _spec(model: Model, signature: str = "") -> pb.ModelSpec:
    spec = pb.ModelSpec(name=model.name, signature_name=signature)
    spec.version.value = model.record.version
    return spec


async def _off_the_loop_if_large(size: int, work: Callable[..., T], *args: object) -> T:
    return await on_thread(work, *args) if size > _LARGE_BYTES else work(*args)


def _unpack(raw: bytes) -> tuple[pb.PredictRequest, dict[str, Tensor]]:
    request = parse(pb.PredictRequest, raw)
    values.check_repeats(request.inputs.values())
    return request, {name: tensors.from_proto(tensor) for name, tensor in request.inputs.items()}


def _pack(spec: pb.ModelSpec, outputs: Mapping[str, Tensor]) -> bytes:
    """Returns a PredictResponse whose tensors list their values, as TensorFlow Serving's do."""
    parts: list[fields.Buffer] = [pb.PredictResponse(model_spec=spec).SerializeToString()]
    for name, tensor in outputs.items():
        entry = [
            *fields.delimited(1, [name.encode()]),
            *fields.delimited(2, tensors.serialize_listed(tensor)),
        ]
        parts += fields.delimited(pb.PredictResponse.OUTPUTS_FIELD_NUMBER, entry)
    return b"".join(parts)
