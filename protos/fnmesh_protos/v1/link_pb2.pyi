from fnmesh_protos.tf import graph_pb2 as _graph_pb2
from fnmesh_protos.tf import tensor_pb2 as _tensor_pb2
from fnmesh_protos.v1 import mesh_pb2 as _mesh_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Message(_message.Message):
    __slots__ = ("hello", "join", "done", "failed", "heartbeat", "restored", "spans", "lacking", "later_epoch", "welcome", "install", "forget", "run", "commit", "abort", "oldest_attempt", "restore", "peers", "refusal", "keep", "lease_renewed", "retire", "pin", "turn", "expect", "discard", "transfer")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    LACKING_FIELD_NUMBER: _ClassVar[int]
    LATER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    INSTALL_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    OLDEST_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    LEASE_RENEWED_FIELD_NUMBER: _ClassVar[int]
    RETIRE_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    EXPECT_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    join: Join
    done: Done
    failed: Failed
    heartbeat: Counters
    restored: int
    spans: Spans
    lacking: Lacking
    later_epoch: int
    welcome: Welcome
    install: Install
    forget: int
    run: Run
    commit: int
    abort: int
    oldest_attempt: int
    restore: Restore
    peers: Peers
    refusal: _mesh_pb2.Failure
    keep: Keep
    lease_renewed: bool
    retire: bool
    pin: Pin
    turn: int
    expect: Expect
    discard: bytes
    transfer: Transfer
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., failed: _Optional[_Union[Failed, _Mapping]] = ..., heartbeat: _Optional[_Union[Counters, _Mapping]] = ..., restored: _Optional[int] = ..., spans: _Optional[_Union[Spans, _Mapping]] = ..., lacking: _Optional[_Union[Lacking, _Mapping]] = ..., later_epoch: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., install: _Optional[_Union[Install, _Mapping]] = ..., forget: _Optional[int] = ..., run: _Optional[_Union[Run, _Mapping]] = ..., commit: _Optional[int] = ..., abort: _Optional[int] = ..., oldest_attempt: _Optional[int] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ..., peers: _Optional[_Union[Peers, _Mapping]] = ..., refusal: _Optional[_Union[_mesh_pb2.Failure, _Mapping]] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ..., lease_renewed: bool = ..., retire: bool = ..., pin: _Optional[_Union[Pin, _Mapping]] = ..., turn: _Optional[int] = ..., expect: _Optional[_Union[Expect, _Mapping]] = ..., discard: _Optional[bytes] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("secret", "probe")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    probe: bytes
    def __init__(self, secret: _Optional[bytes] = ..., probe: _Optional[bytes] = ...) -> None: ...

class LinkVersion(_message.Message):
    __slots__ = ("number", "oldest_peer")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OLDEST_PEER_FIELD_NUMBER: _ClassVar[int]
    number: int
    oldest_peer: int
    def __init__(self, number: _Optional[int] = ..., oldest_peer: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("version", "link", "name", "pid", "address", "devices", "memory_limit", "kernels", "plugins", "tensor_port")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    PLUGINS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PORT_FIELD_NUMBER: _ClassVar[int]
    version: str
    link: LinkVersion
    name: str
    pid: int
    address: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    memory_limit: int
    kernels: _containers.RepeatedCompositeFieldContainer[Kernel]
    plugins: _containers.RepeatedScalarFieldContainer[str]
    tensor_port: int
    def __init__(self, version: _Optional[str] = ..., link: _Optional[_Union[LinkVersion, _Mapping]] = ..., name: _Optional[str] = ..., pid: _Optional[int] = ..., address: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., memory_limit: _Optional[int] = ..., kernels: _Optional[_Iterable[_Union[Kernel, _Mapping]]] = ..., plugins: _Optional[_Iterable[str]] = ..., tensor_port: _Optional[int] = ...) -> None: ...

class Kernel(_message.Message):
    __slots__ = ("op", "writes", "static_inputs", "follows_data", "fixed_attrs")
    OP_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    STATIC_INPUTS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_DATA_FIELD_NUMBER: _ClassVar[int]
    FIXED_ATTRS_FIELD_NUMBER: _ClassVar[int]
    op: str
    writes: _containers.RepeatedScalarFieldContainer[str]
    static_inputs: _containers.RepeatedScalarFieldContainer[str]
    follows_data: bool
    fixed_attrs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, op: _Optional[str] = ..., writes: _Optional[_Iterable[str]] = ..., static_inputs: _Optional[_Iterable[str]] = ..., follows_data: bool = ..., fixed_attrs: _Optional[_Iterable[str]] = ...) -> None: ...

class Counters(_message.Message):
    __slots__ = ("compiles", "compile_seconds", "compiles_from_disk", "sent_bytes", "resident_bytes", "gpu_bytes", "sessions", "recompiles")
    class RecompilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COMPILES_FIELD_NUMBER: _ClassVar[int]
    COMPILE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPILES_FROM_DISK_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    RECOMPILES_FIELD_NUMBER: _ClassVar[int]
    compiles: int
    compile_seconds: float
    compiles_from_disk: int
    sent_bytes: int
    resident_bytes: int
    gpu_bytes: int
    sessions: int
    recompiles: _containers.ScalarMap[str, int]
    def __init__(self, compiles: _Optional[int] = ..., compile_seconds: _Optional[float] = ..., compiles_from_disk: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., gpu_bytes: _Optional[int] = ..., sessions: _Optional[int] = ..., recompiles: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Spans(_message.Message):
    __slots__ = ("attempt", "spans")
    class Span(_message.Message):
        __slots__ = ("name", "category", "start_seconds", "seconds", "device", "bytes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        CATEGORY_FIELD_NUMBER: _ClassVar[int]
        START_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        name: str
        category: str
        start_seconds: float
        seconds: float
        device: str
        bytes: int
        def __init__(self, name: _Optional[str] = ..., category: _Optional[str] = ..., start_seconds: _Optional[float] = ..., seconds: _Optional[float] = ..., device: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    spans: _containers.RepeatedCompositeFieldContainer[Spans.Span]
    def __init__(self, attempt: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Spans.Span, _Mapping]]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("name", "link")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    name: str
    link: LinkVersion
    def __init__(self, name: _Optional[str] = ..., link: _Optional[_Union[LinkVersion, _Mapping]] = ...) -> None: ...

class Keep(_message.Message):
    __slots__ = ("stamps",)
    class StampsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    stamps: _containers.ScalarMap[int, int]
    def __init__(self, stamps: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Lacking(_message.Message):
    __slots__ = ("resources",)
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    resources: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, resources: _Optional[_Iterable[int]] = ...) -> None: ...

class Peers(_message.Message):
    __slots__ = ("addresses",)
    class AddressesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.ScalarMap[str, str]
    def __init__(self, addresses: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("args", "nodes", "results")
    class Node(_message.Message):
        __slots__ = ("name", "op", "inputs", "dtypes", "attrs", "after", "bodies", "function", "node", "must_compile", "shapes", "varying")
        class AttrsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: _graph_pb2.AttrValue
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_graph_pb2.AttrValue, _Mapping]] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        OP_FIELD_NUMBER: _ClassVar[int]
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        DTYPES_FIELD_NUMBER: _ClassVar[int]
        ATTRS_FIELD_NUMBER: _ClassVar[int]
        AFTER_FIELD_NUMBER: _ClassVar[int]
        BODIES_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        MUST_COMPILE_FIELD_NUMBER: _ClassVar[int]
        SHAPES_FIELD_NUMBER: _ClassVar[int]
        VARYING_FIELD_NUMBER: _ClassVar[int]
        name: str
        op: str
        inputs: _containers.RepeatedScalarFieldContainer[int]
        dtypes: _containers.RepeatedScalarFieldContainer[_tensor_pb2.DataType]
        attrs: _containers.MessageMap[str, _graph_pb2.AttrValue]
        after: _containers.RepeatedScalarFieldContainer[str]
        bodies: _containers.RepeatedScalarFieldContainer[int]
        function: str
        node: str
        must_compile: bool
        shapes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorShapeProto]
        varying: int
        def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., inputs: _Optional[_Iterable[int]] = ..., dtypes: _Optional[_Iterable[_Union[_tensor_pb2.DataType, str]]] = ..., attrs: _Optional[_Mapping[str, _graph_pb2.AttrValue]] = ..., after: _Optional[_Iterable[str]] = ..., bodies: _Optional[_Iterable[int]] = ..., function: _Optional[str] = ..., node: _Optional[str] = ..., must_compile: bool = ..., shapes: _Optional[_Iterable[_Union[_tensor_pb2.TensorShapeProto, _Mapping]]] = ..., varying: _Optional[int] = ...) -> None: ...
    class Arg(_message.Message):
        __slots__ = ("dtype", "shape", "resizes", "is_constant", "may_pack")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        RESIZES_FIELD_NUMBER: _ClassVar[int]
        IS_CONSTANT_FIELD_NUMBER: _ClassVar[int]
        MAY_PACK_FIELD_NUMBER: _ClassVar[int]
        dtype: _tensor_pb2.DataType
        shape: _tensor_pb2.TensorShapeProto
        resizes: bool
        is_constant: bool
        may_pack: bool
        def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., resizes: bool = ..., is_constant: bool = ..., may_pack: bool = ...) -> None: ...
    ARGS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    args: _containers.RepeatedCompositeFieldContainer[Graph.Arg]
    nodes: _containers.RepeatedCompositeFieldContainer[Graph.Node]
    results: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, args: _Optional[_Iterable[_Union[Graph.Arg, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Graph.Node, _Mapping]]] = ..., results: _Optional[_Iterable[int]] = ...) -> None: ...

class Component(_message.Message):
    __slots__ = ("device", "graphs", "args", "results")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    device: str
    graphs: _containers.RepeatedCompositeFieldContainer[Graph]
    args: _containers.RepeatedScalarFieldContainer[int]
    results: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, device: _Optional[str] = ..., graphs: _Optional[_Iterable[_Union[Graph, _Mapping]]] = ..., args: _Optional[_Iterable[int]] = ..., results: _Optional[_Iterable[int]] = ...) -> None: ...

class Measure(_message.Message):
    __slots__ = ("graphs", "args", "components")
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    graphs: _containers.RepeatedCompositeFieldContainer[Graph]
    args: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Value]
    components: _containers.RepeatedCompositeFieldContainer[Component]
    def __init__(self, graphs: _Optional[_Iterable[_Union[Graph, _Mapping]]] = ..., args: _Optional[_Iterable[_Union[_mesh_pb2.Value, _Mapping]]] = ..., components: _Optional[_Iterable[_Union[Component, _Mapping]]] = ...) -> None: ...

class Measurement(_message.Message):
    __slots__ = ("input_bytes", "pieces")
    INPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    input_bytes: _containers.RepeatedScalarFieldContainer[int]
    pieces: _containers.RepeatedCompositeFieldContainer[_mesh_pb2.Plan.Piece]
    def __init__(self, input_bytes: _Optional[_Iterable[int]] = ..., pieces: _Optional[_Iterable[_Union[_mesh_pb2.Plan.Piece, _Mapping]]] = ...) -> None: ...

class Install(_message.Message):
    __slots__ = ("plan", "components", "written", "deferred")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    DEFERRED_FIELD_NUMBER: _ClassVar[int]
    plan: int
    components: _containers.RepeatedCompositeFieldContainer[Component]
    written: _containers.RepeatedScalarFieldContainer[int]
    deferred: int
    def __init__(self, plan: _Optional[int] = ..., components: _Optional[_Iterable[_Union[Component, _Mapping]]] = ..., written: _Optional[_Iterable[int]] = ..., deferred: _Optional[int] = ...) -> None: ...

class Expect(_message.Message):
    __slots__ = ("key", "sizes")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, key: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("attempt", "plan", "resources", "send_writes", "send_whole", "profile", "stamp", "only_prepare", "copying", "is_pinned", "pins", "stages_results")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    SEND_WRITES_FIELD_NUMBER: _ClassVar[int]
    SEND_WHOLE_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    ONLY_PREPARE_FIELD_NUMBER: _ClassVar[int]
    COPYING_FIELD_NUMBER: _ClassVar[int]
    IS_PINNED_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    STAGES_RESULTS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    plan: int
    resources: _containers.RepeatedScalarFieldContainer[int]
    send_writes: bool
    send_whole: _containers.RepeatedScalarFieldContainer[int]
    profile: bool
    stamp: int
    only_prepare: bool
    copying: Copying
    is_pinned: bool
    pins: _containers.RepeatedScalarFieldContainer[int]
    stages_results: bool
    def __init__(self, attempt: _Optional[int] = ..., plan: _Optional[int] = ..., resources: _Optional[_Iterable[int]] = ..., send_writes: bool = ..., send_whole: _Optional[_Iterable[int]] = ..., profile: bool = ..., stamp: _Optional[int] = ..., only_prepare: bool = ..., copying: _Optional[_Union[Copying, _Mapping]] = ..., is_pinned: bool = ..., pins: _Optional[_Iterable[int]] = ..., stages_results: bool = ...) -> None: ...

class Copying(_message.Message):
    __slots__ = ("before", "after", "dropped", "unreported")
    class Delivery(_message.Message):
        __slots__ = ("resource", "source", "destination", "channel")
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        DESTINATION_FIELD_NUMBER: _ClassVar[int]
        CHANNEL_FIELD_NUMBER: _ClassVar[int]
        resource: int
        source: str
        destination: str
        channel: int
        def __init__(self, resource: _Optional[int] = ..., source: _Optional[str] = ..., destination: _Optional[str] = ..., channel: _Optional[int] = ...) -> None: ...
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    UNREPORTED_FIELD_NUMBER: _ClassVar[int]
    before: _containers.RepeatedCompositeFieldContainer[Copying.Delivery]
    after: _containers.RepeatedCompositeFieldContainer[Copying.Delivery]
    dropped: _containers.RepeatedScalarFieldContainer[int]
    unreported: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, before: _Optional[_Iterable[_Union[Copying.Delivery, _Mapping]]] = ..., after: _Optional[_Iterable[_Union[Copying.Delivery, _Mapping]]] = ..., dropped: _Optional[_Iterable[int]] = ..., unreported: _Optional[_Iterable[int]] = ...) -> None: ...

class Pin(_message.Message):
    __slots__ = ("attempt", "resources")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    resources: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: _Optional[int] = ..., resources: _Optional[_Iterable[int]] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("attempt", "writes", "awaits_commit", "other_calls")
    class Write(_message.Message):
        __slots__ = ("resource", "dtype", "shape", "size", "edits")
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        EDITS_FIELD_NUMBER: _ClassVar[int]
        resource: int
        dtype: _tensor_pb2.DataType
        shape: _containers.RepeatedScalarFieldContainer[int]
        size: int
        edits: bool
        def __init__(self, resource: _Optional[int] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., edits: bool = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    AWAITS_COMMIT_FIELD_NUMBER: _ClassVar[int]
    OTHER_CALLS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    writes: _containers.RepeatedCompositeFieldContainer[Done.Write]
    awaits_commit: bool
    other_calls: int
    def __init__(self, attempt: _Optional[int] = ..., writes: _Optional[_Iterable[_Union[Done.Write, _Mapping]]] = ..., awaits_commit: bool = ..., other_calls: _Optional[int] = ...) -> None: ...

class Failed(_message.Message):
    __slots__ = ("attempt", "failure", "retry")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    failure: _mesh_pb2.Failure
    retry: bool
    def __init__(self, attempt: _Optional[int] = ..., failure: _Optional[_Union[_mesh_pb2.Failure, _Mapping]] = ..., retry: bool = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("resource", "edits", "stamp")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    resource: int
    edits: bool
    stamp: int
    def __init__(self, resource: _Optional[int] = ..., edits: bool = ..., stamp: _Optional[int] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("attempt", "channels", "sequences")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    channels: _containers.RepeatedScalarFieldContainer[int]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: _Optional[int] = ..., channels: _Optional[_Iterable[int]] = ..., sequences: _Optional[_Iterable[int]] = ...) -> None: ...
