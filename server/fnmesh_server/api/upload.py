"""A Load stream. The client's files are read on demand, so they are never copied to the server's disk."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

import grpc
import numpy as np
from grpc import StatusCode

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.transport import rpc, shared_memory
from fnmesh_protos.v1.mesh_pb2 import Heartbeat, LoadEvent, LoadFrame, LoadRequest
from fnmesh_server import limits
from fnmesh_server.api.handlers import parse
from fnmesh_server.tasks import on_thread
from fnmesh_storage.files import File, Folder
from fnmesh_storage.files.locations import OFFERED, Location

# Most of a model's variables are small and lie side by side, and each would cost a round trip.
_READ_AHEAD_BYTES = 1 << 17


class LoadStream:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._writing, self._reading = asyncio.Lock(), asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()  # those that end with the stream
        self._closed = self._shares_memory = False

    async def request(self) -> LoadRequest:
        frame = await self._receive()
        if not frame.HasField("request"):
            raise invalid("the first frame of a load must be its request")
        self._shares_memory = shared_memory.is_within_reach(frame.request.probe)
        if frame.request.wants_heartbeats:
            # The headers go now, or a heartbeat and a failure could both try to send them.
            await self._context.send_initial_metadata([rpc.OPENED_HEADER])
            self._tasks.add(asyncio.create_task(self._send_heartbeats()))
        return frame.request

    async def send(self, event: LoadEvent) -> None:
        async with self._writing:
            await self._context.write(event.SerializeToString())

    def folder(self, request: LoadRequest) -> Folder:
        files = _OfferedFiles(self, dict(request.files))
        return Folder(Location(OFFERED, "", ()), request.source, files, lambda _: True, None)

    def fetch(self, name: str, offset: int, buffer: memoryview) -> None:
        """Fills a buffer from one of the client's files. It blocks, so the event loop must not call it."""
        asyncio.run_coroutine_threadsafe(self._pull(name, offset, buffer), self._loop).result()

    def close(self) -> None:
        """Stops the heartbeats, and frees any thread that still waits for the client."""
        self._closed = True
        for task in self._tasks:
            task.cancel()

    async def _send_heartbeats(self) -> None:
        with contextlib.suppress(grpc.aio.BaseError):  # the client has gone, which ends the load anyway
            while True:
                await asyncio.sleep(limits.HEARTBEAT_SECONDS)
                await self.send(LoadEvent(heartbeat=Heartbeat()))

    async def _pull(self, name: str, offset: int, buffer: memoryview) -> None:
        if self._closed:
            raise Error(StatusCode.CANCELLED, "the load has ended")
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        async with self._reading:
            read = LoadEvent.Read(file=name, offset=offset, size=len(buffer), may_share=self._shares_memory)
            await self.send(LoadEvent(read=read))
            while buffer:
                frame = await self._receive()
                if self._shares_memory and frame.HasField("shared_chunk"):
                    await on_thread(_copy_shared, frame.shared_chunk, buffer)
                    return
                chunk = frame.chunk
                if not 0 < len(chunk) <= len(buffer):
                    raise invalid(
                        f"the client did not send what was asked of {name!r}; send just those bytes"
                    )
                buffer[: len(chunk)] = chunk
                buffer = buffer[len(chunk) :]

    async def _receive(self) -> LoadFrame:
        """Returns the next frame that is not a heartbeat."""
        while isinstance(raw := await self._context.read(), bytes):
            if not (frame := parse(LoadFrame, raw)).HasField("heartbeat"):
                return frame
        raise invalid("the client ended its stream early; keep it open until the model has loaded")


def _copy_shared(reference: bytes, buffer: memoryview) -> None:
    np.copyto(np.asarray(buffer), shared_memory.attach(reference, len(buffer)))


class _OfferedFile(File):
    def __init__(self, stream: LoadStream, name: str, label: str, size: int) -> None:
        super().__init__(label, size)
        self._stream = stream
        self._name = name
        self._ahead = (0, memoryview(b""))  # an offset, and the bytes from there

    def fetch(self, offset: int, buffer: memoryview) -> int:
        if len(buffer) >= _READ_AHEAD_BYTES:
            self._stream.fetch(self._name, offset, buffer)
            return len(buffer)
        start, content = self._ahead
        if not start <= offset <= start + len(content) - len(buffer):
            start, content = offset, memoryview(bytearray(min(_READ_AHEAD_BYTES, self.size - offset)))
            self._stream.fetch(self._name, start, content)
            self._ahead = start, content
        buffer[:] = content[offset - start :][: len(buffer)]
        return len(buffer)

    def close(self) -> None:
        """Does nothing, as the client closes its own files."""


class _OfferedFiles:
    """A file system that can only be read."""

    def __init__(self, stream: LoadStream, sizes: Mapping[str, int]) -> None:
        self._stream = stream
        self._sizes = sizes

    def open(self, location: Location, label: str) -> File:
        if (name := "/".join(location.parts)) not in self._sizes:
            raise FileNotFoundError(name)
        return _OfferedFile(self._stream, name, label, self._sizes[name])

    def probe(self, location: Location, label: str) -> None:
        self.open(location, label)

    def names(self, location: Location) -> list[str]:
        prefix = "".join(f"{part}/" for part in location.parts)
        return [
            name.removeprefix(prefix).partition("/")[0] for name in self._sizes if name.startswith(prefix)
        ]

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise NotImplementedError

    create = rename = remove = _refuse
