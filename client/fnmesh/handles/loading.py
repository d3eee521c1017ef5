"""The client's side of a load: it sends the parts of the model's files that the coordinator asks for."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import grpc
from google.protobuf import json_format

from fnmesh.steps import Steps
from fnmesh.transport.base import Transport
from fnmesh.transport.retries import PAUSE_SECONDS, Retries
from fnmesh_protos import literals, model_files, tensors
from fnmesh_protos.errors import Error, failed_precondition, invalid
from fnmesh_protos.transport import rpc, shared_memory
from fnmesh_protos.v1.mesh_pb2 import LoadEvent, LoadFrame, LoadRequest, ModelInfo, Value
from fnmesh_protos.v1.serving_config_pb2 import BatchingParameters

# Takes the bytes done and the bytes in all.
Progress: TypeAlias = Callable[[int, int], object]
# The inputs of one call for each signature.
WarmUp: TypeAlias = Mapping[str, Mapping[str, Any]]

_LEAST_SEGMENT_BYTES = 4 << 20


def locate(path_or_url: str | os.PathLike[str]) -> str:
    """Makes a relative path absolute, so that it means the same to the coordinator."""
    text = os.fspath(path_or_url)
    if not text or not text.isprintable():
        raise invalid(f"{text!r} is not a path or URL; give one that is made of printable characters")
    return text if model_files.is_url(text) else os.path.join(os.getcwd(), text)


def load_request(path_or_url: str | os.PathLike[str], warmup: WarmUp, watch: bool = False) -> LoadRequest:
    request = LoadRequest(source=locate(path_or_url), watch=watch)
    if not (watch or model_files.is_url(request.source)):
        path = Path(request.source)
        # A link such as `models/current` keeps its own name, which is the model's by default.
        request.source = str(path.resolve() if ".." in path.parts else path)
        if (probe := shared_memory.probe()) is not None:
            request.probe = probe.reference
        for name in model_files.files_to_upload(request.source):
            # No graph can name a file whose name is not text.
            if name.isprintable():
                request.files[name] = Path(request.source, name).stat().st_size
    for signature, inputs in warmup.items():
        if not isinstance(inputs, Mapping):
            raise invalid("warmup takes the inputs for each signature, as in {'serving_default': {'x': x}}")
        values = {
            name: Value(
                tensor=tensors.to_proto(literals.to_array(x)), convertible=not hasattr(x, "__array__")
            )
            for name, x in inputs.items()
        }
        request.warm_up.add(signature=signature, inputs=values)
    return request


def batching_parameters(given: Mapping[str, Any]) -> BatchingParameters:
    try:
        return json_format.ParseDict(dict(given), BatchingParameters())
    except (json_format.ParseError, TypeError, ValueError) as error:
        raise invalid(f"batching takes parameters such as {{'max_batch_size': 32}}: {error}") from None


def load(transport: Transport, request: LoadRequest, progress: Progress | None) -> Steps[ModelInfo]:
    """Starts again if the connection breaks. The call id keeps a load that did succeed from repeating."""
    connection, retries = transport.connection, Retries(transport.connection)
    request.namespace, request.call_id = connection.namespace, connection.new_call_id()
    request.wants_heartbeats = True
    while True:
        upload = _Upload(request)
        try:
            return (yield from upload.run(transport, progress))
        except (KeyboardInterrupt, asyncio.CancelledError):
            yield transport.cancel(request.call_id)
            raise
        except grpc.RpcError as failure:
            if error := upload.failure or retries.final_error(failure, upload.was_heard, upload.size):
                raise error from None
        yield transport.sleep(PAUSE_SECONDS)


class _Upload:
    def __init__(self, request: LoadRequest) -> None:
        self.was_heard = False
        self.size = request.ByteSize()  # with the chunks so far
        self.failure: Error | None = None  # to read a file
        self._request = request
        self._segment: shared_memory.Segment | None = None

    def run(self, transport: Transport, progress: Progress | None) -> Steps[ModelInfo]:
        put, frames = transport.new_outbox(reads_files=True)
        put([LoadFrame(request=self._request)])
        events = transport.open("Load", frames, "files")
        try:
            while (event := (yield transport.receive(events))) is not None:
                self.was_heard = True
                if event.HasField("loaded"):
                    loaded: ModelInfo = event.loaded
                    return loaded
                if event.HasField("read"):
                    put(self._answer(event.read))
                elif event.HasField("heartbeat"):
                    put([LoadFrame(heartbeat=event.heartbeat)])  # a proxy times each direction separately
                elif progress is not None:
                    progress(event.progress.done_bytes, event.progress.total_bytes)
        finally:
            put(None)
            events.cancel()
        raise Error(grpc.StatusCode.INTERNAL, "the coordinator ended the load without an answer; try again")

    def _answer(self, read: LoadEvent.Read) -> Iterator[LoadFrame]:
        try:
            yield from self._chunks(read)
        except Error as error:
            self.failure = error
            yield LoadFrame(chunk=b"")  # the coordinator refuses this, which fails the load

    def _chunks(self, read: LoadEvent.Read) -> Iterator[LoadFrame]:
        if read.file not in self._request.files:
            raise invalid(f"the coordinator asked for {read.file!r}, which is not a file of the model")
        path, left = Path(self._request.source, read.file), read.size
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(read.offset)
                if read.may_share and (segment := self._segment_for(left)) is not None:
                    if file.readinto(segment.bytes[:left].data) == left:
                        yield LoadFrame(shared_chunk=segment.reference)
                        return
                    file.seek(read.offset)
                while left and (chunk := file.read(min(left, rpc.CHUNK_BYTES))):
                    left, self.size = left - len(chunk), self.size + len(chunk)
                    yield LoadFrame(chunk=chunk)
        except OSError as error:
            raise failed_precondition(
                f"cannot read {path}: {error.strerror}; check it, and load again"
            ) from None
        if left:
            raise failed_precondition(f"{path} shrank during the load; load it once it is complete")

    def _segment_for(self, size: int) -> shared_memory.Segment | None:
        """Returns shared memory for a read, or None.

        One segment serves read after read, since fresh pages cost more than the copy.
        """
        if self._segment is None or len(self._segment.bytes) < size:
            self._segment = shared_memory.POOL.take(max(size, _LEAST_SEGMENT_BYTES))
        return self._segment
