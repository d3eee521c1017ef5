from fnmesh_protos.tf import saved_model_pb2 as _saved_model_pb2
from fnmesh_protos.tf import tensor_pb2 as _tensor_pb2
from fnmesh_protos.v1 import mesh_pb2 as _mesh_pb2
from fnmesh_protos.v1 import policy_pb2 as _policy_pb2
from fnmesh_protos.v1 import serving_pb2 as _serving_pb2
from fnmesh_protos.v1 import serving_config_pb2 as _serving_config_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Routes(_message.Message):
    __slots__ = ("generation", "models", "workers", "secret", "has_started", "is_ready", "policy")
    class Model(_message.Message):
        __slots__ = ("namespace", "name", "versions", "labels", "statuses")
        class LabelsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        VERSIONS_FIELD_NUMBER: _ClassVar[int]
        LABELS_FIELD_NUMBER: _ClassVar[int]
        STATUSES_FIELD_NUMBER: _ClassVar[int]
        namespace: str
        name: str
        versions: _containers.RepeatedCompositeFieldContainer[Routes.Version]
        labels: _containers.ScalarMap[str, int]
        statuses: _containers.RepeatedCompositeFieldContainer[_serving_pb2.ModelVersionStatus]
        def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[Routes.Version, _Mapping]]] = ..., labels: _Optional[_Mapping[str, int]] = ..., statuses: _Optional[_Iterable[_Union[_serving_pb2.ModelVersionStatus, _Mapping]]] = ...) -> None: ...
    class Version(_message.Message):
        __slots__ = ("id", "number", "signatures", "other_signatures", "refusals", "batching", "targets", "only_reads")
        class SignaturesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _saved_model_pb2.SignatureDef
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_saved_model_pb2.SignatureDef, _Mapping]] = ...) -> None: ...
        class OtherSignaturesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _saved_model_pb2.SignatureDef
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_saved_model_pb2.SignatureDef, _Mapping]] = ...) -> None: ...
        class RefusalsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _mesh_pb2.Failure
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_mesh_pb2.Failure, _Mapping]] = ...) -> None: ...
        ID_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        SIGNATURES_FIELD_NUMBER: _ClassVar[int]
        OTHER_SIGNATURES_FIELD_NUMBER: _ClassVar[int]
        REFUSALS_FIELD_NUMBER: _ClassVar[int]
        BATCHING_FIELD_NUMBER: _ClassVar[int]
        TARGETS_FIELD_NUMBER: _ClassVar[int]
        ONLY_READS_FIELD_NUMBER: _ClassVar[int]
        id: str
        number: int
        signatures: _containers.MessageMap[str, _saved_model_pb2.SignatureDef]
        other_signatures: _containers.MessageMap[str, _saved_model_pb2.SignatureDef]
        refusals: _containers.MessageMap[str, _mesh_pb2.Failure]
        batching: _serving_config_pb2.BatchingParameters
        targets: _containers.RepeatedCompositeFieldContainer[Routes.Target]
        only_reads: bool
        def __init__(self, id: _Optional[str] = ..., number: _Optional[int] = ..., signatures: _Optional[_Mapping[str, _saved_model_pb2.SignatureDef]] = ..., other_signatures: _Optional[_Mapping[str, _saved_model_pb2.SignatureDef]] = ..., refusals: _Optional[_Mapping[str, _mesh_pb2.Failure]] = ..., batching: _Optional[_Union[_serving_config_pb2.BatchingParameters, _Mapping]] = ..., targets: _Optional[_Iterable[_Union[Routes.Target, _Mapping]]] = ..., only_reads: bool = ...) -> None: ...
    class Target(_message.Message):
        __slots__ = ("signature", "outputs", "worker", "plan", "resources", "tensors")
        SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        WORKER_FIELD_NUMBER: _ClassVar[int]
        PLAN_FIELD_NUMBER: _ClassVar[int]
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        signature: str
        outputs: _containers.RepeatedScalarFieldContainer[str]
        worker: str
        plan: int
        resources: _containers.RepeatedScalarFieldContainer[int]
        tensors: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, signature: _Optional[str] = ..., outputs: _Optional[_Iterable[str]] = ..., worker: _Optional[str] = ..., plan: _Optional[int] = ..., resources: _Optional[_Iterable[int]] = ..., tensors: _Optional[_Iterable[int]] = ...) -> None: ...
    class WorkersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    HAS_STARTED_FIELD_NUMBER: _ClassVar[int]
    IS_READY_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    generation: int
    models: _containers.RepeatedCompositeFieldContainer[Routes.Model]
    workers: _containers.ScalarMap[str, str]
    secret: bytes
    has_started: bool
    is_ready: bool
    policy: _policy_pb2.Policy
    def __init__(self, generation: _Optional[int] = ..., models: _Optional[_Iterable[_Union[Routes.Model, _Mapping]]] = ..., workers: _Optional[_Mapping[str, str]] = ..., secret: _Optional[bytes] = ..., has_started: bool = ..., is_ready: bool = ..., policy: _Optional[_Union[_policy_pb2.Policy, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("generation", "requests", "batches", "busy_workers")
    class Request(_message.Message):
        __slots__ = ("namespace", "model", "signature", "api", "entrypoint", "call_id", "seconds", "failure")
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        API_FIELD_NUMBER: _ClassVar[int]
        ENTRYPOINT_FIELD_NUMBER: _ClassVar[int]
        CALL_ID_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        FAILURE_FIELD_NUMBER: _ClassVar[int]
        namespace: str
        model: str
        signature: str
        api: str
        entrypoint: str
        call_id: str
        seconds: float
        failure: _mesh_pb2.Failure
        def __init__(self, namespace: _Optional[str] = ..., model: _Optional[str] = ..., signature: _Optional[str] = ..., api: _Optional[str] = ..., entrypoint: _Optional[str] = ..., call_id: _Optional[str] = ..., seconds: _Optional[float] = ..., failure: _Optional[_Union[_mesh_pb2.Failure, _Mapping]] = ...) -> None: ...
    class Batch(_message.Message):
        __slots__ = ("namespace", "model", "rows")
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        namespace: str
        model: str
        rows: int
        def __init__(self, namespace: _Optional[str] = ..., model: _Optional[str] = ..., rows: _Optional[int] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    BUSY_WORKERS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    requests: _containers.RepeatedCompositeFieldContainer[Report.Request]
    batches: _containers.RepeatedCompositeFieldContainer[Report.Batch]
    busy_workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, generation: _Optional[int] = ..., requests: _Optional[_Iterable[_Union[Report.Request, _Mapping]]] = ..., batches: _Optional[_Iterable[_Union[Report.Batch, _Mapping]]] = ..., busy_workers: _Optional[_Iterable[str]] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("namespace", "model", "version", "id", "signature", "outputs", "inputs", "caller")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    model: str
    version: int
    id: str
    signature: str
    outputs: _containers.RepeatedScalarFieldContainer[str]
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorProto]
    caller: str
    def __init__(self, namespace: _Optional[str] = ..., model: _Optional[str] = ..., version: _Optional[int] = ..., id: _Optional[str] = ..., signature: _Optional[str] = ..., outputs: _Optional[_Iterable[str]] = ..., inputs: _Optional[_Iterable[_Union[_tensor_pb2.TensorProto, _Mapping]]] = ..., caller: _Optional[str] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("outputs", "is_gone")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    IS_GONE_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorProto]
    is_gone: bool
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.TensorProto, _Mapping]]] = ..., is_gone: bool = ...) -> None: ...

class GetMetricsRequest(_message.Message):
    __slots__ = ("report",)
    REPORT_FIELD_NUMBER: _ClassVar[int]
    report: Report
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class GetMetricsResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    def __init__(self, text: _Optional[bytes] = ...) -> None: ...
