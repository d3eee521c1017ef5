"""TensorFlow Serving's gRPC services, so that its clients work unchanged. Front ends serve them too."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, TypeAlias

import grpc

from fnmesh_protos.errors import exhausted, invalid
from fnmesh_protos.v1 import serving_pb2 as pb
from fnmesh_protos.v1.serving_config_pb2 import ModelConfig
from fnmesh_server import limits
from fnmesh_server.api import predict_messages
from fnmesh_server.api.handlers import service_handler, takes_bytes
from fnmesh_server.api.requests import permitted_namespace
from fnmesh_server.serving import methods
from fnmesh_server.serving.inference import Inference, ModelRequest
from fnmesh_server.serving.routes import Version
from fnmesh_server.state.outcomes import result_bytes
from fnmesh_server.tasks import on_thread_if_large

SERVICES = tuple(pb.DESCRIPTOR.services_by_name.values())
NAMESPACE_HEADER = "fnmesh-namespace"
ORIGINAL_PACKAGE = "tensorflow.serving"
_SIGNATURES = "signature_def"

# Holds a place in a namespace for a request of so many bytes, or refuses it.
Admit: TypeAlias = Callable[[str, int], AbstractContextManager[None]]
# Takes a namespace, its new models, and the request's authorization header.
Reload: TypeAlias = Callable[[str, Sequence[ModelConfig], str], Awaitable[None]]


class ServingApi:
    def __init__(self, inference: Inference, admit: Admit, reload: Reload) -> None:
        self._inference = inference
        self._admit = admit
        self._reload = reload

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        own = [service_handler(descriptor, self) for descriptor in SERVICES]
        return [_UnderOriginalName(own), *own]

    @takes_bytes
    async def Predict(self, raw: bytes, context: Any) -> bytes:
        namespace = _namespace(context, "Predict")
        with self._admit(namespace, len(raw)):
            request, inputs = await predict_messages.unpack(raw)
            spec = request.model_spec
            routed = _routed(namespace, spec, "Predict", context)

            async def work(version: Version) -> bytes:
                call = methods.predict(version, spec.signature_name, inputs, request.output_filter)
                outputs = await self._inference.run(call, routed.deadline)
                if (size := result_bytes(outputs.values())) > limits.MAX_UNARY_RESULT_BYTES:
                    raise exhausted(
                        "the call ran, but its outputs are too large for one message; send fewer rows"
                    )
                return await on_thread_if_large(
                    size, predict_messages.pack, version.spec(call.signature), outputs
                )

            return await self._inference.answer(routed, work)

    async def Classify(self, request: pb.ClassificationRequest, context: Any) -> pb.ClassificationResponse:
        task = pb.MultiInferenceRequest.Task(model_spec=request.model_spec, method_name=methods.CLASSIFY)
        (result,) = await self._infer([task], request.input, "Classify", context)
        return pb.ClassificationResponse(result=result.classification_result, model_spec=result.model_spec)

    async def Regress(self, request: pb.RegressionRequest, context: Any) -> pb.RegressionResponse:
        task = pb.MultiInferenceRequest.Task(model_spec=request.model_spec, method_name=methods.REGRESS)
        (result,) = await self._infer([task], request.input, "Regress", context)
        return pb.RegressionResponse(result=result.regression_result, model_spec=result.model_spec)

    async def MultiInference(
        self, request: pb.MultiInferenceRequest, context: Any
    ) -> pb.MultiInferenceResponse:
        methods.check_tasks(request.tasks)
        results = await self._infer(request.tasks, request.input, "MultiInference", context)
        return pb.MultiInferenceResponse(results=results)

    async def GetModelMetadata(
        self, request: pb.GetModelMetadataRequest, context: Any
    ) -> pb.GetModelMetadataResponse:
        if not request.metadata_field:
            raise invalid(
                f"GetModelMetadataRequest must specify at least one metadata_field; give {_SIGNATURES}"
            )
        if others := set(request.metadata_field) - {_SIGNATURES}:
            raise invalid(f"Metadata field {min(others)} is not supported; give {_SIGNATURES}")
        version = self._inference.routes.find(_namespace(context, "GetModelMetadata"), request.model_spec)
        response = pb.GetModelMetadataResponse(model_spec=version.spec())
        packed = response.metadata[_SIGNATURES]
        packed.type_url = f"type.googleapis.com/{ORIGINAL_PACKAGE}.SignatureDefMap"
        packed.value = version.definitions().SerializeToString()
        return response

    async def GetModelStatus(
        self, request: pb.GetModelStatusRequest, context: Any
    ) -> pb.GetModelStatusResponse:
        return self._inference.routes.status(_namespace(context, "GetModelStatus"), request.model_spec)

    async def HandleReloadConfigRequest(
        self, request: pb.ReloadConfigRequest, context: Any
    ) -> pb.ReloadConfigResponse:
        if not request.config.HasField("model_config_list"):
            raise invalid(
                "ServerModelConfig type not supported by HandleReloadConfigRequest; give a model_config_list"
            )
        namespace = _namespace(context, "HandleReloadConfigRequest")
        await self._reload(
            namespace, request.config.model_config_list.config, _header(context, "authorization")
        )
        return pb.ReloadConfigResponse(status={})

    async def _infer(
        self, tasks: Sequence[pb.MultiInferenceRequest.Task], given: pb.Input, api: str, context: Any
    ) -> list[pb.MultiInferenceResponse.Result]:
        routed = _routed(_namespace(context, api), tasks[0].model_spec, api, context)
        with self._admit(routed.namespace, given.ByteSize()):
            return await self._inference.answer(
                routed, lambda version: self._inference.on_examples(version, tasks, given, routed.deadline)
            )


class _UnderOriginalName(grpc.GenericRpcHandler):
    """Answers on TensorFlow Serving's paths. Its package name is not taken, so both can share a process."""

    def __init__(self, handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        self._methods: dict[str, Any] = {}
        for service, handler in zip(SERVICES, handlers):
            for method in service.methods:
                own: Any = SimpleNamespace(method=f"/{service.full_name}/{method.name}")
                self._methods[f"/{ORIGINAL_PACKAGE}.{service.name}/{method.name}"] = handler.service(own)

    def service(self, handler_call_details: Any) -> Any:
        return self._methods.get(handler_call_details.method)


def service_names() -> list[str]:
    """Returns every name under which a health check may ask for these services."""
    return [name for own in SERVICES for name in (own.name, own.full_name, f"{ORIGINAL_PACKAGE}.{own.name}")]


def _header(context: Any, name: str) -> str:
    return str(dict(context.invocation_metadata() or ()).get(name, ""))


def _namespace(context: Any, action: str) -> str:
    return permitted_namespace(_header(context, NAMESPACE_HEADER), action)


def _routed(namespace: str, spec: pb.ModelSpec, api: str, context: Any) -> ModelRequest:
    left = context.time_remaining()
    return ModelRequest(
        namespace, spec, api, "GRPC", math.inf if left is None else time.perf_counter() + left
    )
