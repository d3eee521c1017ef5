"""The asyncio client. It mirrors the blocking one, and cancelling a task cancels its call."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, TypeVar

from fnmesh import definitions, functions, mesh, models, variables
from fnmesh.calls import CallFuture, Order
from fnmesh.listings import Listing
from fnmesh.plans import Plan
from fnmesh.remote_tensors import RemoteTensor
from fnmesh.variables import VariableHandle
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import FunctionDef

T = TypeVar("T")


def wrap(call: CallFuture[T]) -> "asyncio.Future[T]":
    """Like `asyncio.wrap_future`, but without blocking the loop on the cancellation's round trip."""
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[T] = loop.create_future()

    def copy_outcome() -> None:
        if call.cancelled():
            waiter.cancel()
        elif not waiter.done():
            error = call.exception()
            waiter.set_result(call.result()) if error is None else waiter.set_exception(error)

    def cancel_call(_: object) -> None:
        if not call.done():
            threading.Thread(target=call.cancel, name="fnmesh-cancel", daemon=True).start()

    waiter.add_done_callback(cancel_call)
    call.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(copy_outcome))
    return waiter


def _run(blocking: mesh.Mesh, order: Order[T], timeout: float | None = None) -> "asyncio.Future[T]":
    return wrap(blocking._caller.start(*order, timeout))


class Variable(VariableHandle):
    async def read(self, *, timeout: float | None = None) -> Tensor:
        return await _run(self.mesh, self._read(), timeout)

    async def assign(self, value: Any, *, timeout: float | None = None) -> None:
        await _run(self.mesh, self._assign(value), timeout)

    async def delete(self, *, timeout: float | None = None) -> None:
        await _run(self.mesh, self._delete(), timeout)

    async def read_rows(self, rows: Any, *, timeout: float | None = None) -> Tensor:
        return await _run(self.mesh, self._read_rows(rows), timeout)

    async def assign_rows(self, rows: Any, values: Any, *, timeout: float | None = None) -> None:
        await _run(self.mesh, self._assign_rows(rows, values), timeout)


class Function:
    def __init__(self, blocking: functions.Function) -> None:
        self._blocking = blocking
        self.name = blocking.name
        self.signature = blocking.signature

    async def __call__(self, *args: Any, **options: Any) -> list[Tensor]:
        return await self.submit(*args, **options)

    def submit(self, *args: Any, **options: Any) -> "asyncio.Future[list[Tensor]]":
        return wrap(self._blocking.submit(*args, **options))

    async def explain(self, *args: Any, **options: Any) -> Plan:
        return await asyncio.to_thread(self._blocking.explain, *args, **options)

    async def definition(self) -> FunctionDef:
        return await asyncio.to_thread(self._blocking.definition)

    async def vjp(self) -> "Function":
        return Function(await asyncio.to_thread(self._blocking.vjp))

    async def jvp(self) -> "Function":
        return Function(await asyncio.to_thread(self._blocking.jvp))

    async def remove(self) -> None:
        await asyncio.to_thread(self._blocking.remove)


class Signature:
    def __init__(self, blocking: models.Signature) -> None:
        self._blocking = blocking
        self.key = blocking.key
        self.inputs = blocking.inputs
        self.outputs = blocking.outputs

    async def __call__(self, /, *inputs: Mapping[str, Any], **named: Any) -> dict[str, Tensor]:
        return await self.submit(*inputs, **named)

    def submit(self, /, *inputs: Mapping[str, Any], **named: Any) -> "asyncio.Future[dict[str, Tensor]]":
        return wrap(self._blocking.submit(*inputs, **named))

    async def explain(self, /, *inputs: Mapping[str, Any], **named: Any) -> Plan:
        return await asyncio.to_thread(lambda: self._blocking.explain(*inputs, **named))


class Model:
    def __init__(self, blocking: models.Model) -> None:
        self._blocking = blocking
        self.name = blocking.name
        self.version = blocking.version
        twins = {key: Signature(signature) for key, signature in blocking.signatures.items()}
        self.signatures: Mapping[str, Signature] = MappingProxyType(models.Signatures(self.name, twins))

    async def unload(self) -> None:
        await asyncio.to_thread(self._blocking.unload)


class Mesh:
    """Await it, or enter it with `async with`, before using it."""

    _blocking: mesh.Mesh

    def __init__(self, address: str, connect: Callable[[], mesh.Mesh]) -> None:
        self.address = address
        self._connect = connect

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not hasattr(self, "_blocking"):
            self._blocking = await asyncio.to_thread(self._connect)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._blocking.close)

    async def workers(self) -> list[mesh.Worker]:
        return await asyncio.to_thread(self._blocking.workers)

    @property
    def functions(self) -> Listing[Function]:
        return self._blocking.functions.wrapped(Function)

    @property
    def variables(self) -> Listing[Variable]:
        return self._blocking.variables.wrapped(lambda variable: Variable(self._blocking, variable.info))

    @property
    def models(self) -> Listing[Model]:
        return self._blocking.models.wrapped(Model)

    async def variable(
        self,
        name: str,
        value: Any,
        device: str | Sequence[str] | None = None,
        *,
        shards: int = 1,
        beside: Variable | str | None = None,
    ) -> Variable:
        new = variables.new_variable(name, device, shards, beside)
        return Variable(self._blocking, await _run(self._blocking, variables.creation(new, value)))

    async def drain(self, worker: str | mesh.Worker) -> mesh.Drained:
        return await asyncio.to_thread(self._blocking.drain, worker)

    async def register(self, source: definitions.Source, **options: Any) -> Function:
        return Function(await asyncio.to_thread(self._blocking.register, source, **options))

    async def register_graph(self, source: definitions.Source, **options: Any) -> Function:
        return Function(await asyncio.to_thread(self._blocking.register_graph, source, **options))

    async def load(self, path_or_url: str | os.PathLike[str], **options: Any) -> Model:
        return Model(await asyncio.to_thread(self._blocking.load, path_or_url, **options))

    async def save(self, prefix: str | os.PathLike[str]) -> list[str]:
        return await asyncio.to_thread(self._blocking.save, prefix)

    async def restore(self, prefix: str | os.PathLike[str]) -> list[str]:
        return await asyncio.to_thread(self._blocking.restore, prefix)

    async def call(self, name: str | Function, *args: Any, **options: Any) -> list[Tensor]:
        return await self.submit(name, *args, **options)

    def submit(self, name: str | Function, *args: Any, **options: Any) -> "asyncio.Future[list[Tensor]]":
        return wrap(self._blocking.submit(name if isinstance(name, str) else name.name, *args, **options))

    async def run_op(
        self,
        op: str,
        /,
        *args: Any,
        device: str = "",
        timeout: float | None = None,
        keep: bool = False,
        **attrs: Any,
    ) -> list[Any]:
        return await _run(self._blocking, self._blocking._op_call(op, args, attrs, device, keep), timeout)

    async def read(self, tensor: RemoteTensor, *, timeout: float | None = None) -> Tensor:
        return await wrap(tensor._start_read(timeout))


def connect(address: str, **options: Any) -> Mesh:
    """Takes the options of `fnmesh.connect`. Use it as `await connect(...)` or `async with connect(...)`."""
    return Mesh(address, functools.partial(mesh.connect, address, **options))
