"""The ports of the tasks, each with TensorFlow's EagerService and a part of its WorkerService."""

import contextlib
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from fnmesh_graph import devices
from fnmesh_protos import dtypes, fields
from fnmesh_protos.errors import exhausted, failed_precondition, invalid
from fnmesh_protos.settings import ServerSettings, task_jobs
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.transport import link, rpc
from fnmesh_server import listening
from fnmesh_server.api.handlers import parse
from fnmesh_server.eager.client import CONTENT_PATH, EAGER_SERVICE, WORKER_SERVICE
from fnmesh_server.eager.cluster import task_name
from fnmesh_server.eager.contexts import Contexts
from fnmesh_server.eager.order import Use, ids_in
from fnmesh_server.eager.streams import Stream
from fnmesh_server.failures import as_error

_FLAG = "--tensorflow"
_OPTIONS = {
    # A client that is suspended, as in a debugger, answers no ping. Its keep-alive decides instead.
    **{name: value for name, value in listening.GRPC_OPTIONS.items() if "keepalive_time" not in name},
    "grpc.http2.max_ping_strikes": 0,
    # Each small op is several messages, and these cost a tenth of them. A fixed window needs no pings.
    "grpc.enable_channelz": 0,
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 16 << 20,
}
_TENSOR, _CONTENT = CONTENT_PATH
_HEADER_BYTES = 1 << 10


def check_address(settings: ServerSettings) -> None:
    # TensorFlow's client can show neither a token nor a certificate.
    if settings.tensorflow and not (settings.allow_anonymous or listening.is_loopback(settings.tensorflow)):
        raise failed_precondition(
            f"anyone who can reach {settings.tensorflow} could compute on the workers, since TensorFlow's "
            "protocol has no token; listen on loopback, or pass --allow-anonymous"
        )


def announcement(cluster: dict[str, list[str]]) -> str:
    """Returns the line that tells a client of the tasks, in a form that a shell takes."""
    if not cluster:
        return ""
    # TensorFlow's resolver cannot connect without a master, which becomes the program's default device.
    config = {"cluster": cluster, "session_master": next(iter(cluster.values()))[0]}
    return f"TF_CONFIG='{json.dumps(config)}'\n"


@contextlib.asynccontextmanager
async def serving(settings: ServerSettings, contexts: Contexts) -> AsyncIterator[dict[str, list[str]]]:
    """Serves in the block whatever tasks the settings ask for. Yields the addresses of each job."""
    cluster: dict[str, list[str]] = {}
    async with contextlib.AsyncExitStack() as stack:
        jobs = task_jobs(settings.tensorflow_jobs, settings.workers) if settings.tensorflow else []
        for number, job in enumerate(jobs):
            host, first = link.split_address(settings.tensorflow)
            if first + number > 0xFFFF:
                raise invalid(f"{len(jobs)} ports from {first} upward do not exist; give {_FLAG} a lower one")
            addresses = cluster.setdefault(job, [])
            task = Task(contexts, devices.worker_name(number), task_name(job, len(addresses)))
            server = grpc.aio.server(handlers=task.handlers(), options=list(_OPTIONS.items()))
            bound = listening.bind(server, link.join_address(host, first and first + number), None, _FLAG)
            addresses.append(link.dialable(bound, socket.gethostname()))
            await server.start()
            stack.push_async_callback(server.stop, 0)
        yield cluster


class Task:
    """The RPCs of one port. A client may know the task by another name than the one that it is given here."""

    def __init__(self, contexts: Contexts, worker: str, name: str) -> None:
        self._contexts = contexts
        self._worker = worker
        self._name = name

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        eager = {
            "CreateContext": _unary(pb.CreateContextRequest, self._create_context),
            "UpdateContext": _unary(pb.UpdateContextRequest, self._update_context),
            "CloseContext": _unary(pb.CloseContextRequest, self._close_context),
            "KeepAlive": _unary(pb.KeepAliveRequest, self._keep_alive),
            "Enqueue": _unary(pb.EnqueueRequest, self._enqueue),
            "StreamingEnqueue": grpc.stream_stream_rpc_method_handler(_reporting(self._streaming_enqueue)),
            "WaitQueueDone": _unary(pb.WaitQueueDoneRequest, self._wait_queue_done),
            "RunComponentFunction": _unary(pb.RunComponentFunctionRequest, self._run_component_function),
        }
        worker = {
            "GetStatus": _unary(pb.GetStatusRequest, self._get_status),
            "RecvTensor": _unary(pb.RecvTensorRequest, self._recv_tensor),
        }
        services = {EAGER_SERVICE: eager, WORKER_SERVICE: worker}
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    async def _get_status(self, request: pb.GetStatusRequest, call: Any) -> bytes:
        response = pb.GetStatusResponse()
        for device in self._contexts.devices_of(self._worker):
            name, incarnation = f"{self._name}/{device}", secrets.randbits(63) + 1
            response.device_attributes.add(
                name=name, device_type="CPU", incarnation=incarnation, xla_global_id=-1
            )
        return response.SerializeToString()

    async def _create_context(self, request: pb.CreateContextRequest, call: Any) -> bytes:
        await self._contexts.create(self._worker, request, call.peer())
        return pb.CreateContextResponse(device_attributes=_own_devices(request)).SerializeToString()

    async def _update_context(self, request: pb.UpdateContextRequest, call: Any) -> bytes:
        self._contexts.update(self._worker, request)
        return pb.UpdateContextResponse(device_attributes=_own_devices(request)).SerializeToString()

    async def _close_context(self, request: pb.CloseContextRequest, call: Any) -> bytes:
        await self._contexts.leave(self._worker, request)
        return b""

    async def _keep_alive(self, request: pb.KeepAliveRequest, call: Any) -> bytes:
        context = self._contexts.find(self._worker, request.context_id)
        with context.in_use():
            return pb.KeepAliveResponse(context_view_id=context.views[self._worker]).SerializeToString()

    async def _wait_queue_done(self, request: pb.WaitQueueDoneRequest, call: Any) -> bytes:
        """Returns at once, since every request is answered only when it is done."""
        self._contexts.find(self._worker, request.context_id)
        return b""

    async def _enqueue(self, request: pb.EnqueueRequest, call: Any) -> bytes:
        use = Use.of(item.operation for item in request.queue)
        await self._await_turn(request.context_id, ids_in(request), use)
        return await self._answer(request)

    async def _await_turn(self, context_id: int, ids: list[int], use: Use) -> None:
        order = self._contexts.order_of(context_id)
        order.note_arrival(ids)
        await order.wait(use, use.id)

    async def _streaming_enqueue(self, requests: object, call: Any) -> None:
        await Stream(call, self._contexts.order_of, self._answer).serve()

    async def _answer(self, request: pb.EnqueueRequest) -> bytes:
        context, response = self._contexts.find(self._worker, request.context_id), pb.EnqueueResponse()
        with context.in_use():
            for item in request.queue:
                await context.enqueue(self._worker, item, response.queue_response.add())
        return response.SerializeToString()

    async def _run_component_function(self, request: pb.RunComponentFunctionRequest, call: Any) -> bytes:
        await self._await_turn(request.context_id, [request.operation.id], Use.of([request.operation]))
        context = self._contexts.find(self._worker, request.context_id)
        with context.in_use():
            return (await context.run_component(request)).SerializeToString()

    async def _recv_tensor(self, request: pb.RecvTensorRequest, call: Any) -> bytes:
        context, response = self._contexts.sender_of(request.rendezvous_key), pb.RecvTensorResponse()
        with context.in_use():
            value, dtype = await context.rendezvous.receive(request.step_id, request.rendezvous_key)
            if value is None:
                return pb.RecvTensorResponse(is_dead=True).SerializeToString()
            content = await context.encode(value, response.tensor)
        if dtypes.QUANTIZED.get(dtype) == response.tensor.dtype:
            response.tensor.MergeFrom(TensorProto(dtype=dtype))  # type: ignore[arg-type]
        return response.SerializeToString() if content is None else _with_content(response.tensor, content)


def _own_devices(request: pb.CreateContextRequest | pb.UpdateContextRequest) -> list[pb.DeviceAttributes]:
    task = task_name(request.server_def.job_name, request.server_def.task_index)
    return [device for device in request.cluster_device_attributes if devices.worker_of(device.name) == task]


def _with_content(tensor: TensorProto, content: Tensor) -> bytes:
    """Returns a RecvTensorResponse, and copies the content only once."""
    if content.nbytes > rpc.MAX_MESSAGE_BYTES - _HEADER_BYTES:
        raise exhausted(f"a tensor of {content.nbytes:,} bytes does not fit a message; fetch it in parts")
    parts = fields.delimited(_CONTENT, [content.ravel().view("u1").data])
    return b"".join(fields.delimited(_TENSOR, [tensor.SerializeToString(), *parts]))


def _unary(kind: type[Message], method: Callable[[Any, Any], Awaitable[bytes]]) -> Any:
    return grpc.unary_unary_rpc_method_handler(_reporting(lambda raw, call: method(parse(kind, raw), call)))


def _reporting(method: Callable[[Any, Any], Awaitable[Any]]) -> Callable[[Any, Any], Awaitable[Any]]:
    """Has an RPC end with the status of whatever its method raises."""

    async def handle(request: Any, call: Any) -> Any:
        try:
            return await method(request, call)
        except grpc.aio.BaseError:
            raise
        except Exception as exception:
            if not call.done():
                await call.abort(*rpc.to_status(as_error(exception))[:2])

    return handle
