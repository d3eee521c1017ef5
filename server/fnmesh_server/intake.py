"""Turns requests into calls, within the limits on what may be in progress."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any

import grpc

from fnmesh_protos import rpc
from fnmesh_protos.errors import Error, exhausted, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import CallRequest, Notice
from fnmesh_server import arguments, limits, sources
from fnmesh_server.arguments import Handle
from fnmesh_server.calls import Call, KeepingCall, Reply
from fnmesh_server.catalog import DEFAULT_NAMESPACE, namespace_of, tensor_name
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.leases import Leases
from fnmesh_server.models.calls import call_signature
from fnmesh_server.outcomes import Key, result_bytes
from fnmesh_server.variable_calls import AssignVariable, CreateVariable, DeleteVariable, ReadVariable

_VARIABLE_CALLS = {
    "read_variable": ReadVariable,
    "assign_variable": AssignVariable,
    "delete_variable": DeleteVariable,
}
_FOR_EVER_SECONDS = 1e9
# Listed values can take several times the bytes of raw ones.
_MAX_UNARY_RESULT_BYTES = rpc.MAX_MESSAGE_BYTES // 8


def key_of(request: Any) -> Key:
    if len(request.call_id) > limits.MAX_CALL_ID_LENGTH:
        raise invalid(f"a call id may have at most {limits.MAX_CALL_ID_LENGTH} characters")
    return namespace_of(request.namespace), request.call_id


class Intake:
    def __init__(self, coordinator: Coordinator) -> None:
        self.closing = asyncio.Event()  # set when the server takes no more calls
        self.calls = 0  # in progress
        self.admitted = 0  # ever
        self.leases = Leases(coordinator)
        # Each is told of every request that is refused before it has become a call.
        self.refusal_observers: list[Callable[[CallRequest, Error], None]] = []
        self._bytes = 0
        self._coordinator = coordinator
        self._loop = asyncio.get_running_loop()

    def admit(self, request: CallRequest) -> "Ticket":
        try:
            return self._admit(request)
        except Error as error:
            raise self.refused(request, error) from None

    def refused(self, request: CallRequest, error: Error) -> Error:
        for observe in self.refusal_observers:
            observe(request, error)
        return error

    def _admit(self, request: CallRequest) -> "Ticket":
        size = arguments.declared_bytes(request.args)
        if self.calls >= limits.MAX_CALLS:
            raise exhausted(
                f"{limits.MAX_CALLS} calls are already in progress; wait for some of them, and try again"
            )
        if self._bytes + size > limits.MAX_CALL_BYTES:
            raise exhausted(
                f"the arguments take {size:,} bytes and those of other calls {self._bytes:,}, "
                f"but the limit is {limits.MAX_CALL_BYTES:,} in all; send less at once"
            )
        seconds = request.timeout_seconds
        if seconds < 0 or math.isnan(seconds):
            raise invalid("the timeout must be a number of seconds, or 0 for none")
        self.calls += 1
        self.admitted += 1
        self._bytes += size
        # The loop's clock counts in milliseconds, and a call that has no time left must not start.
        deadline = self._loop.time() + seconds // 0.001 / 1000 if 0 < seconds < _FOR_EVER_SECONDS else None
        return Ticket(self, request, size, deadline)

    def settle(self, notice: Notice) -> None:
        """Forgets the outcomes of calls that will not be sent again."""
        for call_id in notice.settled_call_ids:
            self._coordinator.outcomes.drop((notice.namespace or DEFAULT_NAMESPACE, call_id))

    async def check_open(self, context: Any) -> None:
        """With no failure in its trailers, the refusal tells a client to try again."""
        if self.closing.is_set():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the coordinator is shutting down")

    async def answer(self, request: CallRequest, context: Any) -> Reply:
        """Runs a call whose arguments and results each take one message."""
        await self.check_open(context)
        answered: asyncio.Future[Reply | Error] = asyncio.Future()
        ticket = self.admit(request)
        try:
            ticket.start({}, answered.set_result)
            answer = await asyncio.shield(answered)
        finally:
            ticket.close()
        if isinstance(answer, Error):
            raise answer
        if result_bytes(answer.results) > _MAX_UNARY_RESULT_BYTES:
            raise exhausted(
                "the call took effect, but its results are too large for one message; use CallStream"
            )
        return answer

    def to_call(
        self,
        request: CallRequest,
        chunked: Mapping[int, Tensor],
        deadline: float | None = None,
        explaining: bool = False,
    ) -> Call:
        namespace, call_id = key_of(request)
        given = arguments.decode(request.args, chunked, explaining)
        common: dict[str, Any] = {
            "namespace": namespace,
            "call_id": call_id,
            "deadline": deadline,
            "strict": request.strict_placement,
        }
        action = request.WhichOneof("action")
        if action in ("function", "definition"):
            library = self._coordinator.catalog.view(namespace).library
            source = (
                sources.function(library, request.function, request.attrs)
                if action == "function"
                else sources.definition(request.definition, request.attrs)
            )
            remote = tuple([i for i, item in enumerate(given) if isinstance(item, Handle) and item.is_tensor])
            if remote or request.keep_results:
                source = sources.with_remote_tensors(source, remote, request.keep_results)
            if not request.keep_results:
                return Call(arguments=given, function=source, **common)
            call = KeepingCall(arguments=given, function=source, **common)
            kept, client = call.kept, request.client_id
            call.answer.add_done_callback(lambda _: self.leases.grant(client, namespace, kept.values()))
            return call
        if action == "signature":
            if request.keep_results:
                raise invalid("a signature's results cannot be kept on the workers; leave out keep_results")
            wanted = request.signature
            model = self._coordinator.catalog.model(namespace, wanted.model)
            return call_signature(model, wanted.signature, wanted.inputs, given, wanted.any_shape, **common)
        if action == "read_tensor":
            return ReadVariable(
                arguments=[Handle(tensor_name(request.read_tensor), is_tensor=True)], **common
            )
        if action == "create_variable":
            new = request.create_variable
            catalog, rooms = self._coordinator.catalog, self._coordinator.rooms
            return CreateVariable(
                arguments=[Handle(new.name), *given], new=new, catalog=catalog, rooms=rooms, **common
            )
        if action is None:
            raise invalid("the request names no function, signature or variable")
        handle = arguments.handle_of(getattr(request, action))
        return _VARIABLE_CALLS[action](arguments=[handle, *given], **common)


class Ticket:
    """One request's place in the server, from its first frame until its answer has left."""

    def __init__(self, intake: Intake, request: CallRequest, size: int, deadline: float | None) -> None:
        self.request = request
        self._intake = intake
        self._size: int | None = size
        self._deadline = deadline
        self._call: Call | None = None

    def start(self, chunked: Mapping[int, Tensor], on_answer: Callable[[Reply | Error], None]) -> None:
        coordinator = self._intake._coordinator
        try:
            found = coordinator.find(key_of(self.request))
            if found is None:
                found = self._intake.to_call(self.request, chunked, self._deadline)
                coordinator.submit(found)
        except Error as error:
            raise self._intake.refused(self.request, error) from None
        if isinstance(found, Call):
            self._call = found
            found.answer.add_done_callback(lambda answer: on_answer(answer.result()))
        else:
            on_answer(found)

    def close(self) -> None:
        if self._size is None:
            return
        self._intake.calls -= 1
        self._intake._bytes -= self._size
        call, self._call, self._size = self._call, None, None
        if call is not None and not call.answer.done():
            self._intake._coordinator.abandon(call)
