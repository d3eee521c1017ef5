"""Sends each call the quickest way: on a shortcut, on a stream, or on the stream for large arguments."""

import math
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from google.protobuf.descriptor import MethodDescriptor

from fnmesh import packing
from fnmesh.arguments import to_value
from fnmesh.calls import CallFuture, Finisher, Lane, results_of
from fnmesh.connection import Connection
from fnmesh.shortcut import Shortcuts
from fnmesh_protos.transport import rpc, shared_memory
from fnmesh_protos.transport.chunks import Packer
from fnmesh_protos.v1.mesh_pb2 import CallRequest, ClientFrame

T = TypeVar("T")


class Caller:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._small = Lane(connection, connection.channel)
        # On a connection of its own, so that small calls do not wait for large arguments.
        self._bulk = Lane(connection, connection.open_channel())
        self._shortcuts = Shortcuts(connection)
        self.hold, self.drop = self._small.hold, self._small.drop

    def close(self) -> None:
        self.connection.close()
        self._shortcuts.close()

    def start(
        self,
        request: CallRequest,
        args: Sequence[Any],
        finish: Finisher[T],
        timeout: float | None = None,
        *,
        copy: bool = False,
    ) -> CallFuture[T]:
        """With `copy`, the caller may change its arrays as soon as this returns."""
        self.connection.check_open()
        return self._send(self._future(request, self._spread(request, args), finish, timeout, copy))

    def run(
        self, request: CallRequest, args: Sequence[Any], finish: Finisher[T], timeout: float | None = None
    ) -> T:
        """Blocks for the result. It takes a shortcut only if that cannot overtake a call on a stream."""
        connection = self.connection
        connection.check_open()
        if not (self._small.is_idle and self._bulk.is_idle) or (shortcut := self._shortcuts.take()) is None:
            return self.start(request, args, finish, timeout).wait()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        args, packer = self._spread(request, args), Packer(shares_memory=True)
        frame = ClientFrame(call=request)
        frame.call.args.extend([to_value(arg, packer) for arg in args])
        if packer.following:
            self._shortcuts.give_back(shortcut)
            return self._send(self._future(request, args, finish, timeout)).wait()
        call_id = frame.call.call_id = request.call_id or connection.new_call_id()
        if timeout is not None:
            frame.call.timeout_seconds = max(1e-9, timeout)
        frame.notice.namespace = connection.namespace
        frame.notice.settled_call_ids.extend(self._small.take_settled())
        try:
            answer, download = shortcut.exchange(frame, deadline)
        except BaseException as interruption:
            request.call_id = call_id
            left = None if timeout is None else deadline - time.monotonic()
            try:
                return self._go_on(self._future(request, args, finish, left), interruption)
            finally:
                shortcut.close()  # only now, since the coordinator undoes a call that nobody waits for
        self._shortcuts.give_back(shortcut)
        if answer.HasField("failure"):
            raise rpc.from_failure(answer.failure)
        for segment in packer.segments:
            shared_memory.POOL.give_back(segment)
        if not request.call_id:
            self._small.settle(call_id, at_once=bool(download.unfilled))
        return finish(answer.response, results_of(answer.response, download))

    def change(self, method: MethodDescriptor, request: Any) -> Any:
        """A unary RPC with a call id. If one try was enough, the coordinator need not keep its outcome."""
        breaks = self.connection.breaks
        response = self.connection.request(method, request)
        if breaks == self.connection.breaks:
            self._small.settle(request.call_id)
        return response

    def _go_on(self, call: CallFuture[T], interruption: BaseException) -> T:
        """For a call that its shortcut did not answer. By its id, it joins itself or finds its outcome."""
        if not isinstance(interruption, OSError):  # such as Ctrl-C
            call.cancel()
            raise interruption
        if not isinstance(interruption, BlockingIOError):
            self._shortcuts.start_afresh()
        call.sends = 1
        return self._send(call).wait()

    def _spread(self, request: CallRequest, args: Sequence[Any]) -> Sequence[Any]:
        request.namespace, request.raw_results = self.connection.namespace, True
        return packing.spread(request, args)

    def _future(
        self,
        request: CallRequest,
        args: Sequence[Any],
        finish: Finisher[T],
        timeout: float | None,
        copy: bool = False,
    ) -> CallFuture[T]:
        packer = Packer(shares_memory=self.connection.shares_memory)
        request.args.extend([to_value(arg, packer) for arg in args])
        if copy:
            packer.following = [memoryview(raw.tobytes()) for raw in packer.following]
        call = CallFuture(self.connection, request, packer, finish, timeout)
        call.args = args
        return call

    def _send(self, call: CallFuture[T]) -> CallFuture[T]:
        (self._bulk if call.packer and call.packer.following else self._small).send(call)
        return call
