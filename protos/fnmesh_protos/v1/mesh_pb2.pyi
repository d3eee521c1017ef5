from fnmesh_protos.tf import graph_pb2 as _graph_pb2
from fnmesh_protos.tf import tensor_pb2 as _tensor_pb2
from fnmesh_protos.v1 import serving_config_pb2 as _serving_config_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Value(_message.Message):
    __slots__ = ("tensor", "json", "variable", "chunked", "remote", "outline", "convertible")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    CONVERTIBLE_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorProto
    json: _struct_pb2.Value
    variable: VariableRef
    chunked: ChunkedTensor
    remote: RemoteTensor
    outline: Outline
    convertible: bool
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., json: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., variable: _Optional[_Union[VariableRef, _Mapping]] = ..., chunked: _Optional[_Union[ChunkedTensor, _Mapping]] = ..., remote: _Optional[_Union[RemoteTensor, _Mapping]] = ..., outline: _Optional[_Union[Outline, _Mapping]] = ..., convertible: bool = ...) -> None: ...

class ChunkedTensor(_message.Message):
    __slots__ = ("dtype", "shape", "size", "shared_memory")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    size: int
    shared_memory: bytes
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., shared_memory: _Optional[bytes] = ...) -> None: ...

class Outline(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class RemoteTensor(_message.Message):
    __slots__ = ("id", "dtype", "shape", "device")
    ID_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    id: int
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    device: str
    def __init__(self, id: _Optional[int] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ...) -> None: ...

class VariableRef(_message.Message):
    __slots__ = ("name", "id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class NewVariable(_message.Message):
    __slots__ = ("name", "device", "shards", "beside", "initializer", "outline")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    BESIDE_FIELD_NUMBER: _ClassVar[int]
    INITIALIZER_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    name: str
    device: str
    shards: int
    beside: str
    initializer: _graph_pb2.FunctionDefLibrary
    outline: Outline
    def __init__(self, name: _Optional[str] = ..., device: _Optional[str] = ..., shards: _Optional[int] = ..., beside: _Optional[str] = ..., initializer: _Optional[_Union[_graph_pb2.FunctionDefLibrary, _Mapping]] = ..., outline: _Optional[_Union[Outline, _Mapping]] = ...) -> None: ...

class PlaceRequest(_message.Message):
    __slots__ = ("namespace", "variables", "function", "args")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    variables: _containers.RepeatedCompositeFieldContainer[NewVariable]
    function: str
    args: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, namespace: _Optional[str] = ..., variables: _Optional[_Iterable[_Union[NewVariable, _Mapping]]] = ..., function: _Optional[str] = ..., args: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class PlaceResponse(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, devices: _Optional[_Iterable[str]] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("namespace", "variables")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    variables: _containers.RepeatedCompositeFieldContainer[VariableRef]
    def __init__(self, namespace: _Optional[str] = ..., variables: _Optional[_Iterable[_Union[VariableRef, _Mapping]]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("variable", "start", "rows")
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    variable: str
    start: int
    rows: _tensor_pb2.TensorProto
    def __init__(self, variable: _Optional[str] = ..., start: _Optional[int] = ..., rows: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("namespace",)
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    def __init__(self, namespace: _Optional[str] = ...) -> None: ...

class ProfileEvents(_message.Message):
    __slots__ = ("spans", "dropped_spans")
    class Span(_message.Message):
        __slots__ = ("name", "category", "process", "start_seconds", "seconds", "call_id", "function", "device", "bytes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        CATEGORY_FIELD_NUMBER: _ClassVar[int]
        PROCESS_FIELD_NUMBER: _ClassVar[int]
        START_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        CALL_ID_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        category: str
        process: str
        start_seconds: float
        seconds: float
        call_id: str
        function: str
        device: str
        bytes: int
        def __init__(self, name: _Optional[str] = ..., category: _Optional[str] = ..., process: _Optional[str] = ..., start_seconds: _Optional[float] = ..., seconds: _Optional[float] = ..., call_id: _Optional[str] = ..., function: _Optional[str] = ..., device: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...
    SPANS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_SPANS_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedCompositeFieldContainer[ProfileEvents.Span]
    dropped_spans: int
    def __init__(self, spans: _Optional[_Iterable[_Union[ProfileEvents.Span, _Mapping]]] = ..., dropped_spans: _Optional[int] = ...) -> None: ...

class CallRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "timeout_seconds", "function", "create_variable", "read_variable", "assign_variable", "delete_variable", "definition", "read_tensor", "signature", "args", "raw_results", "attrs", "strict_placement", "keep_results", "client_id")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _graph_pb2.AttrValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_graph_pb2.AttrValue, _Mapping]] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    CREATE_VARIABLE_FIELD_NUMBER: _ClassVar[int]
    READ_VARIABLE_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_VARIABLE_FIELD_NUMBER: _ClassVar[int]
    DELETE_VARIABLE_FIELD_NUMBER: _ClassVar[int]
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    READ_TENSOR_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    RAW_RESULTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    STRICT_PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    KEEP_RESULTS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    timeout_seconds: float
    function: str
    create_variable: NewVariable
    read_variable: VariableRef
    assign_variable: VariableRef
    delete_variable: VariableRef
    definition: _graph_pb2.FunctionDef
    read_tensor: int
    signature: SignatureCall
    args: _containers.RepeatedCompositeFieldContainer[Value]
    raw_results: bool
    attrs: _containers.MessageMap[str, _graph_pb2.AttrValue]
    strict_placement: bool
    keep_results: bool
    client_id: str
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., function: _Optional[str] = ..., create_variable: _Optional[_Union[NewVariable, _Mapping]] = ..., read_variable: _Optional[_Union[VariableRef, _Mapping]] = ..., assign_variable: _Optional[_Union[VariableRef, _Mapping]] = ..., delete_variable: _Optional[_Union[VariableRef, _Mapping]] = ..., definition: _Optional[_Union[_graph_pb2.FunctionDef, _Mapping]] = ..., read_tensor: _Optional[int] = ..., signature: _Optional[_Union[SignatureCall, _Mapping]] = ..., args: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., raw_results: bool = ..., attrs: _Optional[_Mapping[str, _graph_pb2.AttrValue]] = ..., strict_placement: bool = ..., keep_results: bool = ..., client_id: _Optional[str] = ...) -> None: ...

class CallResponse(_message.Message):
    __slots__ = ("results", "created", "result_names")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    RESULT_NAMES_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[Value]
    created: VariableInfo
    result_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, results: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., created: _Optional[_Union[VariableInfo, _Mapping]] = ..., result_names: _Optional[_Iterable[str]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "function", "node", "worker", "source")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    function: str
    node: str
    worker: str
    source: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., function: _Optional[str] = ..., node: _Optional[str] = ..., worker: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class ClientFrame(_message.Message):
    __slots__ = ("tag", "call", "chunk", "is_staged", "relay_to", "notice", "after_call_id", "may_stage", "keeps_order", "keeps_answer")
    TAG_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    IS_STAGED_FIELD_NUMBER: _ClassVar[int]
    RELAY_TO_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    AFTER_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    MAY_STAGE_FIELD_NUMBER: _ClassVar[int]
    KEEPS_ORDER_FIELD_NUMBER: _ClassVar[int]
    KEEPS_ANSWER_FIELD_NUMBER: _ClassVar[int]
    tag: int
    call: CallRequest
    chunk: bytes
    is_staged: bool
    relay_to: str
    notice: Notice
    after_call_id: str
    may_stage: bool
    keeps_order: bool
    keeps_answer: bool
    def __init__(self, tag: _Optional[int] = ..., call: _Optional[_Union[CallRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ..., is_staged: bool = ..., relay_to: _Optional[str] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., after_call_id: _Optional[str] = ..., may_stage: bool = ..., keeps_order: bool = ..., keeps_answer: bool = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("namespace", "client_id", "settled_call_ids", "dropped_tensors", "wants_heartbeats", "wants_staging")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    SETTLED_CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_TENSORS_FIELD_NUMBER: _ClassVar[int]
    WANTS_HEARTBEATS_FIELD_NUMBER: _ClassVar[int]
    WANTS_STAGING_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    client_id: str
    settled_call_ids: _containers.RepeatedScalarFieldContainer[str]
    dropped_tensors: _containers.RepeatedScalarFieldContainer[int]
    wants_heartbeats: bool
    wants_staging: bool
    def __init__(self, namespace: _Optional[str] = ..., client_id: _Optional[str] = ..., settled_call_ids: _Optional[_Iterable[str]] = ..., dropped_tensors: _Optional[_Iterable[int]] = ..., wants_heartbeats: bool = ..., wants_staging: bool = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("has_read_all",)
    HAS_READ_ALL_FIELD_NUMBER: _ClassVar[int]
    has_read_all: bool
    def __init__(self, has_read_all: bool = ...) -> None: ...

class ServerFrame(_message.Message):
    __slots__ = ("tag", "response", "chunk", "failure", "heartbeat", "wants_chunks", "places")
    TAG_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    WANTS_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    tag: int
    response: CallResponse
    chunk: bytes
    failure: Failure
    heartbeat: Heartbeat
    wants_chunks: bool
    places: _containers.RepeatedCompositeFieldContainer[StagingPlace]
    def __init__(self, tag: _Optional[int] = ..., response: _Optional[_Union[CallResponse, _Mapping]] = ..., chunk: _Optional[bytes] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., wants_chunks: bool = ..., places: _Optional[_Iterable[_Union[StagingPlace, _Mapping]]] = ...) -> None: ...

class StagingPlace(_message.Message):
    __slots__ = ("worker", "address", "key", "positions", "starts", "sizes")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    worker: str
    address: str
    key: bytes
    positions: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, worker: _Optional[str] = ..., address: _Optional[str] = ..., key: _Optional[bytes] = ..., positions: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class OpenShortcutRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Shortcut(_message.Message):
    __slots__ = ("name", "secret", "port", "call_port", "carries_streams", "stages_on_streams")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    CALL_PORT_FIELD_NUMBER: _ClassVar[int]
    CARRIES_STREAMS_FIELD_NUMBER: _ClassVar[int]
    STAGES_ON_STREAMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    secret: bytes
    port: int
    call_port: int
    carries_streams: bool
    stages_on_streams: bool
    def __init__(self, name: _Optional[str] = ..., secret: _Optional[bytes] = ..., port: _Optional[int] = ..., call_port: _Optional[int] = ..., carries_streams: bool = ..., stages_on_streams: bool = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("namespace", "call_id")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ...) -> None: ...

class CancelResponse(_message.Message):
    __slots__ = ("cancelled",)
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    cancelled: bool
    def __init__(self, cancelled: bool = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("function", "nodes", "transfers", "pieces")
    class Node(_message.Message):
        __slots__ = ("name", "op", "device", "reason", "inputs", "input_bytes", "input_outputs")
        NAME_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        INPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
        INPUT_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
        name: str
        op: str
        device: str
        reason: str
        inputs: _containers.RepeatedScalarFieldContainer[str]
        input_bytes: _containers.RepeatedScalarFieldContainer[int]
        input_outputs: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., device: _Optional[str] = ..., reason: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., input_bytes: _Optional[_Iterable[int]] = ..., input_outputs: _Optional[_Iterable[int]] = ...) -> None: ...
    class Transfer(_message.Message):
        __slots__ = ("tensor", "source", "destination", "bytes")
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        DESTINATION_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        tensor: str
        source: str
        destination: str
        bytes: int
        def __init__(self, tensor: _Optional[str] = ..., source: _Optional[str] = ..., destination: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...
    class Piece(_message.Message):
        __slots__ = ("device", "engine", "reason", "nodes")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        ENGINE_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        NODES_FIELD_NUMBER: _ClassVar[int]
        device: str
        engine: str
        reason: str
        nodes: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, device: _Optional[str] = ..., engine: _Optional[str] = ..., reason: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ...) -> None: ...
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    function: str
    nodes: _containers.RepeatedCompositeFieldContainer[Plan.Node]
    transfers: _containers.RepeatedCompositeFieldContainer[Plan.Transfer]
    pieces: _containers.RepeatedCompositeFieldContainer[Plan.Piece]
    def __init__(self, function: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[Plan.Node, _Mapping]]] = ..., transfers: _Optional[_Iterable[_Union[Plan.Transfer, _Mapping]]] = ..., pieces: _Optional[_Iterable[_Union[Plan.Piece, _Mapping]]] = ...) -> None: ...

class RegisterRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "library", "debug_info")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    DEBUG_INFO_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    library: _graph_pb2.FunctionDefLibrary
    debug_info: _graph_pb2.GraphDebugInfo
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., library: _Optional[_Union[_graph_pb2.FunctionDefLibrary, _Mapping]] = ..., debug_info: _Optional[_Union[_graph_pb2.GraphDebugInfo, _Mapping]] = ...) -> None: ...

class RegisterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RemoveFunctionRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "name")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    name: str
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class RemoveFunctionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetFunctionRequest(_message.Message):
    __slots__ = ("namespace", "name")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    name: str
    def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class GetFunctionResponse(_message.Message):
    __slots__ = ("definition", "debug_info", "gradient")
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    DEBUG_INFO_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    definition: _graph_pb2.FunctionDef
    debug_info: _graph_pb2.GraphDebugInfo
    gradient: str
    def __init__(self, definition: _Optional[_Union[_graph_pb2.FunctionDef, _Mapping]] = ..., debug_info: _Optional[_Union[_graph_pb2.GraphDebugInfo, _Mapping]] = ..., gradient: _Optional[str] = ...) -> None: ...

class FunctionEvent(_message.Message):
    __slots__ = ("removed",)
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    removed: bool
    def __init__(self, removed: bool = ...) -> None: ...

class DifferentiateRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "function", "mode", "wrt")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VJP: _ClassVar[DifferentiateRequest.Mode]
        JVP: _ClassVar[DifferentiateRequest.Mode]
        VALUE_AND_GRADIENT: _ClassVar[DifferentiateRequest.Mode]
    VJP: DifferentiateRequest.Mode
    JVP: DifferentiateRequest.Mode
    VALUE_AND_GRADIENT: DifferentiateRequest.Mode
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    WRT_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    function: str
    mode: DifferentiateRequest.Mode
    wrt: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., function: _Optional[str] = ..., mode: _Optional[_Union[DifferentiateRequest.Mode, str]] = ..., wrt: _Optional[_Iterable[int]] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("namespace", "name")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    name: str
    def __init__(self, namespace: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class FunctionInfo(_message.Message):
    __slots__ = ("signature", "registrations")
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    REGISTRATIONS_FIELD_NUMBER: _ClassVar[int]
    signature: _graph_pb2.OpDef
    registrations: int
    def __init__(self, signature: _Optional[_Union[_graph_pb2.OpDef, _Mapping]] = ..., registrations: _Optional[int] = ...) -> None: ...

class ListFunctionsResponse(_message.Message):
    __slots__ = ("functions",)
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    functions: _containers.RepeatedCompositeFieldContainer[FunctionInfo]
    def __init__(self, functions: _Optional[_Iterable[_Union[FunctionInfo, _Mapping]]] = ...) -> None: ...

class VariableInfo(_message.Message):
    __slots__ = ("name", "id", "device", "dtype", "shape", "size", "lost", "shards", "copies")
    class Shard(_message.Message):
        __slots__ = ("rows", "device")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        rows: int
        device: str
        def __init__(self, rows: _Optional[int] = ..., device: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    device: str
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    size: int
    lost: bool
    shards: _containers.RepeatedCompositeFieldContainer[VariableInfo.Shard]
    copies: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., lost: bool = ..., shards: _Optional[_Iterable[_Union[VariableInfo.Shard, _Mapping]]] = ..., copies: _Optional[_Iterable[str]] = ...) -> None: ...

class ListVariablesResponse(_message.Message):
    __slots__ = ("variables",)
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedCompositeFieldContainer[VariableInfo]
    def __init__(self, variables: _Optional[_Iterable[_Union[VariableInfo, _Mapping]]] = ...) -> None: ...

class ListWorkersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("name", "pid", "alive", "devices", "memory_used", "memory_limit", "draining")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    name: str
    pid: int
    alive: bool
    devices: _containers.RepeatedScalarFieldContainer[str]
    memory_used: int
    memory_limit: int
    draining: bool
    def __init__(self, name: _Optional[str] = ..., pid: _Optional[int] = ..., alive: bool = ..., devices: _Optional[_Iterable[str]] = ..., memory_used: _Optional[int] = ..., memory_limit: _Optional[int] = ..., draining: bool = ...) -> None: ...

class ListWorkersResponse(_message.Message):
    __slots__ = ("workers", "jobs")
    class Job(_message.Message):
        __slots__ = ("name", "addresses")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        name: str
        addresses: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, name: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerInfo]
    jobs: _containers.RepeatedCompositeFieldContainer[ListWorkersResponse.Job]
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerInfo, _Mapping]]] = ..., jobs: _Optional[_Iterable[_Union[ListWorkersResponse.Job, _Mapping]]] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ("link_port", "secret", "epoch")
    LINK_PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    link_port: int
    secret: bytes
    epoch: int
    def __init__(self, link_port: _Optional[int] = ..., secret: _Optional[bytes] = ..., epoch: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("call_id", "worker")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    call_id: str
    worker: str
    def __init__(self, call_id: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("worker", "heir", "variables", "bytes")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    HEIR_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    worker: str
    heir: str
    variables: int
    bytes: int
    def __init__(self, worker: _Optional[str] = ..., heir: _Optional[str] = ..., variables: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class BackupRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BackupFrame(_message.Message):
    __slots__ = ("key", "data", "summary")
    class Summary(_message.Message):
        __slots__ = ("format", "functions", "models", "variables", "bytes", "workers", "lost", "delayed")
        FORMAT_FIELD_NUMBER: _ClassVar[int]
        FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
        MODELS_FIELD_NUMBER: _ClassVar[int]
        VARIABLES_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        WORKERS_FIELD_NUMBER: _ClassVar[int]
        LOST_FIELD_NUMBER: _ClassVar[int]
        DELAYED_FIELD_NUMBER: _ClassVar[int]
        format: int
        functions: int
        models: int
        variables: int
        bytes: int
        workers: _containers.RepeatedScalarFieldContainer[str]
        lost: _containers.RepeatedScalarFieldContainer[str]
        delayed: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, format: _Optional[int] = ..., functions: _Optional[int] = ..., models: _Optional[int] = ..., variables: _Optional[int] = ..., bytes: _Optional[int] = ..., workers: _Optional[_Iterable[str]] = ..., lost: _Optional[_Iterable[str]] = ..., delayed: _Optional[_Iterable[str]] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    key: str
    data: bytes
    summary: BackupFrame.Summary
    def __init__(self, key: _Optional[str] = ..., data: _Optional[bytes] = ..., summary: _Optional[_Union[BackupFrame.Summary, _Mapping]] = ...) -> None: ...

class SignatureCall(_message.Message):
    __slots__ = ("model", "signature", "inputs", "any_shape")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ANY_SHAPE_FIELD_NUMBER: _ClassVar[int]
    model: str
    signature: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    any_shape: bool
    def __init__(self, model: _Optional[str] = ..., signature: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., any_shape: bool = ...) -> None: ...

class LoadFrame(_message.Message):
    __slots__ = ("request", "chunk", "shared_chunk", "heartbeat")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARED_CHUNK_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    request: LoadRequest
    chunk: bytes
    shared_chunk: bytes
    heartbeat: Heartbeat
    def __init__(self, request: _Optional[_Union[LoadRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ..., shared_chunk: _Optional[bytes] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "name", "source", "files", "replace", "warm_up", "probe", "wants_heartbeats", "replicas", "batching", "watch")
    class WarmUp(_message.Message):
        __slots__ = ("signature", "inputs")
        class InputsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Value
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
        SIGNATURE_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        signature: str
        inputs: _containers.MessageMap[str, Value]
        def __init__(self, signature: _Optional[str] = ..., inputs: _Optional[_Mapping[str, Value]] = ...) -> None: ...
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    WARM_UP_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    WANTS_HEARTBEATS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    WATCH_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    name: str
    source: str
    files: _containers.ScalarMap[str, int]
    replace: bool
    warm_up: _containers.RepeatedCompositeFieldContainer[LoadRequest.WarmUp]
    probe: bytes
    wants_heartbeats: bool
    replicas: int
    batching: _serving_config_pb2.BatchingParameters
    watch: bool
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., name: _Optional[str] = ..., source: _Optional[str] = ..., files: _Optional[_Mapping[str, int]] = ..., replace: bool = ..., warm_up: _Optional[_Iterable[_Union[LoadRequest.WarmUp, _Mapping]]] = ..., probe: _Optional[bytes] = ..., wants_heartbeats: bool = ..., replicas: _Optional[int] = ..., batching: _Optional[_Union[_serving_config_pb2.BatchingParameters, _Mapping]] = ..., watch: bool = ...) -> None: ...

class LoadEvent(_message.Message):
    __slots__ = ("read", "progress", "loaded", "heartbeat")
    class Read(_message.Message):
        __slots__ = ("file", "offset", "size", "may_share")
        FILE_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        MAY_SHARE_FIELD_NUMBER: _ClassVar[int]
        file: str
        offset: int
        size: int
        may_share: bool
        def __init__(self, file: _Optional[str] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., may_share: bool = ...) -> None: ...
    class Progress(_message.Message):
        __slots__ = ("done_bytes", "total_bytes")
        DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
        TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
        done_bytes: int
        total_bytes: int
        def __init__(self, done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...
    READ_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    read: LoadEvent.Read
    progress: LoadEvent.Progress
    loaded: ModelInfo
    heartbeat: Heartbeat
    def __init__(self, read: _Optional[_Union[LoadEvent.Read, _Mapping]] = ..., progress: _Optional[_Union[LoadEvent.Progress, _Mapping]] = ..., loaded: _Optional[_Union[ModelInfo, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "dtype", "shape", "has_default")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    HAS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.DataType
    shape: _tensor_pb2.TensorShapeProto
    has_default: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., has_default: bool = ...) -> None: ...

class SignatureInfo(_message.Message):
    __slots__ = ("inputs", "outputs")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, inputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "version", "source", "signatures", "size", "devices", "lost", "replicas", "versions", "refused_signatures")
    class SignaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: SignatureInfo
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[SignatureInfo, _Mapping]] = ...) -> None: ...
    class RefusedSignaturesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Failure
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    source: str
    signatures: _containers.MessageMap[str, SignatureInfo]
    size: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    lost: bool
    replicas: int
    versions: _containers.RepeatedScalarFieldContainer[int]
    refused_signatures: _containers.MessageMap[str, Failure]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., source: _Optional[str] = ..., signatures: _Optional[_Mapping[str, SignatureInfo]] = ..., size: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., lost: bool = ..., replicas: _Optional[int] = ..., versions: _Optional[_Iterable[int]] = ..., refused_signatures: _Optional[_Mapping[str, Failure]] = ...) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ...) -> None: ...

class UnloadRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "name")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    name: str
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class UnloadResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CheckpointRequest(_message.Message):
    __slots__ = ("namespace", "call_id", "prefix")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    namespace: str
    call_id: str
    prefix: str
    def __init__(self, namespace: _Optional[str] = ..., call_id: _Optional[str] = ..., prefix: _Optional[str] = ...) -> None: ...

class CheckpointResponse(_message.Message):
    __slots__ = ("variables", "skipped")
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedScalarFieldContainer[str]
    skipped: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, variables: _Optional[_Iterable[str]] = ..., skipped: _Optional[_Iterable[str]] = ...) -> None: ...
