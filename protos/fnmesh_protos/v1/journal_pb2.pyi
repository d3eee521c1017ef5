from fnmesh_protos.tf import graph_pb2 as _graph_pb2
from fnmesh_protos.tf import saved_model_pb2 as _saved_model_pb2
from fnmesh_protos.v1 import mesh_pb2 as _mesh_pb2
from fnmesh_protos.v1 import serving_config_pb2 as _serving_config_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Function(_message.Message):
    __slots__ = ("namespace", "definition", "registrations", "gradient", "debug_info")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    REGISTRATIONS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    DEBUG_INFO_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    definition: _graph_pb2.FunctionDef
    registrations: int
    gradient: str
    debug_info: _graph_pb2.GraphDebugInfo
    def __init__(self, namespace: _Optional[str] = ..., definition: _Optional[_Union[_graph_pb2.FunctionDef, _Mapping]] = ..., registrations: _Optional[int] = ..., gradient: _Optional[str] = ..., debug_info: _Optional[_Union[_graph_pb2.GraphDebugInfo, _Mapping]] = ...) -> None: ...

class Variable(_message.Message):
    __slots__ = ("namespace", "info", "resource", "edit_bytes")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    EDIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    info: _mesh_pb2.VariableInfo
    resource: int
    edit_bytes: int
    def __init__(self, namespace: _Optional[str] = ..., info: _Optional[_Union[_mesh_pb2.VariableInfo, _Mapping]] = ..., resource: _Optional[int] = ..., edit_bytes: _Optional[int] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("stamp",)
    STAMP_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    def __init__(self, stamp: _Optional[int] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("joined", "replacements")
    class ReplacementsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    JOINED_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    joined: _containers.RepeatedScalarFieldContainer[str]
    replacements: _containers.ScalarMap[int, int]
    def __init__(self, joined: _Optional[_Iterable[str]] = ..., replacements: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("namespace", "call_id", "response", "results_dropped", "owner")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    RESULTS_DROPPED_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    response: bytes
    results_dropped: bool
    owner: str
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., response: _Optional[bytes] = ..., results_dropped: bool = ..., owner: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("namespace", "name", "scope", "version", "source", "library", "signatures", "replicas", "wanted_replicas", "batching", "other_signatures", "refusals")
    class Replica(_message.Message):
        __slots__ = ("scope", "worker")
        SCOPE_FIELD_NUMBER: _ClassVar[int]
        WORKER_FIELD_NUMBER: _ClassVar[int]
        scope: str
        worker: str
        def __init__(self, scope: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...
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
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    WANTED_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    OTHER_SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    name: str
    scope: str
    version: int
    source: str
    library: _graph_pb2.FunctionDefLibrary
    signatures: _containers.MessageMap[str, _saved_model_pb2.SignatureDef]
    replicas: _containers.RepeatedCompositeFieldContainer[Model.Replica]
    wanted_replicas: int
    batching: _serving_config_pb2.BatchingParameters
    other_signatures: _containers.MessageMap[str, _saved_model_pb2.SignatureDef]
    refusals: _containers.MessageMap[str, _mesh_pb2.Failure]
    def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ..., scope: _Optional[str] = ..., version: _Optional[int] = ..., source: _Optional[str] = ..., library: _Optional[_Union[_graph_pb2.FunctionDefLibrary, _Mapping]] = ..., signatures: _Optional[_Mapping[str, _saved_model_pb2.SignatureDef]] = ..., replicas: _Optional[_Iterable[_Union[Model.Replica, _Mapping]]] = ..., wanted_replicas: _Optional[int] = ..., batching: _Optional[_Union[_serving_config_pb2.BatchingParameters, _Mapping]] = ..., other_signatures: _Optional[_Mapping[str, _saved_model_pb2.SignatureDef]] = ..., refusals: _Optional[_Mapping[str, _mesh_pb2.Failure]] = ...) -> None: ...

class Watch(_message.Message):
    __slots__ = ("namespace", "config", "replicas", "batching", "is_from_config")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_CONFIG_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    config: _serving_config_pb2.ModelConfig
    replicas: int
    batching: _serving_config_pb2.BatchingParameters
    is_from_config: bool
    def __init__(self, namespace: _Optional[str] = ..., config: _Optional[_Union[_serving_config_pb2.ModelConfig, _Mapping]] = ..., replicas: _Optional[int] = ..., batching: _Optional[_Union[_serving_config_pb2.BatchingParameters, _Mapping]] = ..., is_from_config: bool = ...) -> None: ...
