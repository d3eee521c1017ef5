"""The asyncio client's transport, on `grpc.aio`. One belongs to one event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

import grpc

from fnmesh.steps import Asynchronous, Steps, run_async
from fnmesh.transport.base import CANCEL_PATIENCE_SECONDS, Transport
from fnmesh.transport.connection import Connection
from fnmesh.transport.session import DEADLINE_GRACE_SECONDS, Finish, PendingCall, unanswered
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.mesh_pb2 import CallRequest


class AsyncTransport(Asynchronous, Transport):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, grpc.aio)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def close(self) -> None:
        self.endpoints.leave_coordinator()
        await run_async(self.channels.close())
        if others := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=CANCEL_PATIENCE_SECONDS)

    async def call(
        self, request: CallRequest, args: Sequence[Any], finish: Finish[Any], timeout: float | None
    ) -> Any:
        future = self._start(request, args, finish, timeout, is_submitted=False)
        try:
            return await future
        except asyncio.CancelledError:
            # Whatever the task does next finds the call either committed or undone.
            await self.cancel(request.call_id)
            raise

    def submit(
        self, request: CallRequest, args: Sequence[Any], finish: Finish[Any], timeout: float | None
    ) -> "asyncio.Future[Any]":
        future = self._start(request, args, finish, timeout, is_submitted=True)
        future.add_done_callback(
            lambda done: done.cancelled() and self._in_background(self.cancel(request.call_id))
        )
        return future

    def new_outbox(self, reads_files: bool = False) -> tuple[Callable[[Any], None], Any]:
        outbox: asyncio.Queue[Any] = asyncio.Queue()

        async def messages() -> AsyncIterator[Any]:
            while (batch := await outbox.get()) is not None:
                rest = iter(batch)
                while (
                    message := await asyncio.to_thread(next, rest, None) if reads_files else next(rest, None)
                ) is not None:
                    yield message

        return outbox.put_nowait, messages()

    async def receive(self, stream: Any) -> Any:
        message = await self.wait(stream.read())
        return None if message is grpc.aio.EOF else message

    async def wait(self, answer: Awaitable[Any]) -> Any:
        try:
            return await answer
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            # Nobody cancelled the task, so the RPC was cancelled because its channel is being closed.
            empty = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(
                grpc.StatusCode.CANCELLED, empty, empty, "Locally cancelled", ""
            ) from None

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    def compute(self, work: Callable[[], Any]) -> Any:
        return asyncio.to_thread(work)

    def spawn(self, steps: Steps[None]) -> Callable[..., Any]:
        task = self._in_background(run_async(steps))
        return lambda seconds=None: task if seconds is None else asyncio.wait([task], timeout=seconds)

    def _start(
        self,
        request: CallRequest,
        args: Sequence[Any],
        finish: Finish[Any],
        timeout: float | None,
        is_submitted: bool,
    ) -> "asyncio.Future[Any]":
        self.connection.check_open()
        future = self._loop.create_future()

        def on_answer(answer: Any) -> None:
            if not future.done():
                (future.set_exception if isinstance(answer, Error) else future.set_result)(answer)

        call = PendingCall(self.connection, request, args, finish, timeout, self.connection.shares_memory)
        call.on_answer, call.is_over = on_answer, future.done
        call.copy_arguments()
        if timeout is not None:
            timer = self._loop.call_later(timeout + DEADLINE_GRACE_SECONDS, lambda: on_answer(unanswered()))
            future.add_done_callback(lambda _: timer.cancel())
        self._send(call, is_submitted)
        return future

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
