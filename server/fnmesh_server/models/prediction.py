"""TensorFlow Serving's Predict and GetModelMetadata, so that its clients work unchanged."""

from types import SimpleNamespace
from typing import Any

import grpc

from fnmesh_protos import tensors
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.v1 import mesh_pb2
from fnmesh_protos.v1 import serving_pb2 as pb
from fnmesh_server.catalog import Catalog, namespace_of
from fnmesh_server.intake import Intake
from fnmesh_server.models.model import Model

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["PredictionService"]

_ORIGINAL_PACKAGE = "tensorflow.serving"
_NAMESPACE_HEADER = "fnmesh-namespace"
_SIGNATURES = "signature_def"


class PredictionService:
    def __init__(self, catalog: Catalog, intake: Intake) -> None:
        self._catalog = catalog
        self._intake = intake

    async def Predict(self, request: pb.PredictRequest, context: Any) -> pb.PredictResponse:
        # Nothing is awaited until the call holds the model, so the version in the answer is the one that ran.
        model = self._find(request.model_spec, context)
        signature = model.signature(request.model_spec.signature_name)
        outputs = list(mesh_pb2.CallResponse.FromString(signature.response).result_names)
        if unknown := [name for name in request.output_filter if name not in outputs]:
            raise invalid(
                f"the signature {signature.key!r} of {model.name!r} has no output {unknown[0]!r}; "
                f"choose among {', '.join(map(repr, outputs))}"
            )
        names = list(request.inputs)
        call = mesh_pb2.CallRequest(
            namespace=model.record.namespace,
            # TensorFlow Serving checks no shapes, and its clients send batches to inputs of a fixed size.
            signature=mesh_pb2.SignatureCall(
                model=model.name, signature=signature.key, inputs=names, any_shape=True
            ),
            args=[mesh_pb2.Value(tensor=request.inputs[name]) for name in names],
        )
        reply = await self._intake.answer(call, context)
        response = pb.PredictResponse(model_spec=_spec(model, signature.key))
        for name, result in zip(outputs, reply.results):
            if name in (request.output_filter or outputs):
                response.outputs[name].CopyFrom(tensors.to_proto(result, listed=True))
        return response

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
