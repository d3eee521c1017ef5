import datetime

from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("version", "uptime_seconds", "ready", "durable", "epoch", "standing_by", "journal_bytes", "workers", "functions", "models", "variables", "lost", "calls_in_progress", "calls", "recent_calls", "recent_errors")
    class Worker(_message.Message):
        __slots__ = ("name", "state", "pid", "devices", "memory_used", "memory_limit", "resident_bytes", "gpu_bytes", "restarts", "compiles")
        NAME_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        PID_FIELD_NUMBER: _ClassVar[int]
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        MEMORY_USED_FIELD_NUMBER: _ClassVar[int]
        MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
        RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
        GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
        RESTARTS_FIELD_NUMBER: _ClassVar[int]
        COMPILES_FIELD_NUMBER: _ClassVar[int]
        name: str
        state: str
        pid: int
        devices: _containers.RepeatedScalarFieldContainer[str]
        memory_used: int
        memory_limit: int
        resident_bytes: int
        gpu_bytes: int
        restarts: int
        compiles: int
        def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., memory_used: _Optional[int] = ..., memory_limit: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., gpu_bytes: _Optional[int] = ..., restarts: _Optional[int] = ..., compiles: _Optional[int] = ...) -> None: ...
    class Call(_message.Message):
        __slots__ = ("ended", "call_id", "namespace", "kind", "name", "code", "seconds", "message", "node", "worker")
        ENDED_FIELD_NUMBER: _ClassVar[int]
        CALL_ID_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        CODE_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        WORKER_FIELD_NUMBER: _ClassVar[int]
        ended: _timestamp_pb2.Timestamp
        call_id: str
        namespace: str
        kind: str
        name: str
        code: str
        seconds: float
        message: str
        node: str
        worker: str
        def __init__(self, ended: _Optional[_Union[datetime.datetime, _timestamp_pb2.Timestamp, _Mapping]] = ..., call_id: _Optional[str] = ..., namespace: _Optional[str] = ..., kind: _Optional[str] = ..., name: _Optional[str] = ..., code: _Optional[str] = ..., seconds: _Optional[float] = ..., message: _Optional[str] = ..., node: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...
    class CallsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STANDING_BY_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    CALLS_IN_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    RECENT_CALLS_FIELD_NUMBER: _ClassVar[int]
    RECENT_ERRORS_FIELD_NUMBER: _ClassVar[int]
    version: str
    uptime_seconds: float
    ready: bool
    durable: bool
    epoch: int
    standing_by: bool
    journal_bytes: int
    workers: _containers.RepeatedCompositeFieldContainer[Status.Worker]
    functions: int
    models: int
    variables: int
    lost: int
    calls_in_progress: int
    calls: _containers.ScalarMap[str, int]
    recent_calls: _containers.RepeatedCompositeFieldContainer[Status.Call]
    recent_errors: _containers.RepeatedCompositeFieldContainer[Status.Call]
    def __init__(self, version: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., ready: bool = ..., durable: bool = ..., epoch: _Optional[int] = ..., standing_by: bool = ..., journal_bytes: _Optional[int] = ..., workers: _Optional[_Iterable[_Union[Status.Worker, _Mapping]]] = ..., functions: _Optional[int] = ..., models: _Optional[int] = ..., variables: _Optional[int] = ..., lost: _Optional[int] = ..., calls_in_progress: _Optional[int] = ..., calls: _Optional[_Mapping[str, int]] = ..., recent_calls: _Optional[_Iterable[_Union[Status.Call, _Mapping]]] = ..., recent_errors: _Optional[_Iterable[_Union[Status.Call, _Mapping]]] = ...) -> None: ...
