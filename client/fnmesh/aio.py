"""The asyncio client. It has the blocking one's methods, and cancelling a task cancels its call."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterable
from typing import Any, Self, TypeVar

from fnmesh import mesh, parallel
from fnmesh.base_mesh import BaseMesh
from fnmesh.handles import functions, models, variables
from fnmesh.steps import Asynchronous
from fnmesh.transport.asynchronous import AsyncTransport
from fnmesh.transport.blocking import CallFuture
from fnmesh.transport.connection import FIRST_CONTACT_SECONDS, Connection
from fnmesh_protos.tensors import Tensor

T = TypeVar("T")


class Variable(Asynchronous, variables.VariableHandle):
    pass


class Function(Asynchronous, functions.Function):
    pass


class Signature(Asynchronous, models.Signature):
    pass


class Model(Asynchronous, models.Model):
    _signature_class = Signature


class ParallelDevice(Asynchronous, parallel.ParallelDevice):
    pass


class Mesh(Asynchronous, BaseMesh[Variable, Function, Model, ParallelDevice]):
    """The asyncio client of one namespace. Await it, or enter it with `async with`, before using it."""

    _variable, _function, _model, _parallel_device = Variable, Function, Model, ParallelDevice

    def __init__(self, connection: Connection) -> None:
        self.address, self.namespace = connection.address, connection.namespace
        # The same client, for what cannot be awaited. It connects only if it is used.
        self.blocking = mesh.Mesh(connection)
        self.scope = self.blocking.scope
        self._connection = connection
        self._transports: dict[asyncio.AbstractEventLoop, AsyncTransport] = {}

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self.transport.greet(FIRST_CONTACT_SECONDS)
        except BaseException:
            await self._transports.pop(asyncio.get_running_loop()).close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def transport(self) -> AsyncTransport:
        if (loop := asyncio.get_running_loop()) not in self._transports:
            in_use = {other: found for other, found in self._transports.items() if not other.is_closed()}
            self._transports = {**in_use, loop: AsyncTransport(self._connection)}
        return self._transports[loop]

    async def close(self) -> None:
        """Cancels the calls in progress."""
        await asyncio.to_thread(self.blocking.close)
        await self.transport.close()

    async def snapshot(self, which: Iterable[Variable]) -> AsyncIterator[tuple[str, int, Tensor]]:
        """Yields the blocks that the blocking `snapshot` does, for `async for`."""
        stream = self._open_snapshot(which)
        try:
            while (block := await self._next_block(stream)) is not None:
                yield block
        finally:
            stream.cancel()

    def function(self, function: Callable[..., Any]) -> Any:
        """Wraps a `tf.function`, so that it runs on the mesh. Its calls are awaited."""
        from fnmesh.tensorflow import MeshFunction

        return MeshFunction(self, function)


def connect(address: str, **options: Any) -> Mesh:
    """Takes the options of `fnmesh.connect`. Use it as `await connect(...)` or `async with connect(...)`."""
    return Mesh(Connection(address, **options))


def wrap(call: CallFuture[T]) -> "asyncio.Future[T]":
    """Makes a blocking client's future awaitable. Cancelling the result cancels the call, on a thread."""
    loop = asyncio.get_running_loop()

    async def wait() -> T:
        answer = asyncio.wrap_future(call)
        try:
            return await asyncio.shield(answer)
        except asyncio.CancelledError:
            # Or asyncio would log an error that comes after all, and that nobody has asked for.
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())
            loop.run_in_executor(None, call.cancel)
            raise

    return loop.create_task(wait())
