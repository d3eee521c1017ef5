"""The calls that go from the mesh to a client, which is itself a server in its cluster."""

import asyncio
import contextlib
import hashlib
import itertools
import secrets
import urllib.parse
import weakref
from collections.abc import Sequence
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from fnmesh_graph import devices
from fnmesh_protos import dtypes, fields, tensors
from fnmesh_protos.errors import Error, invalid, unavailable
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.transport import link, rpc
from fnmesh_server.eager.cluster import task_name
from fnmesh_server.eager.values import OnClient

EAGER_SERVICE, WORKER_SERVICE = "tensorflow.eager.EagerService", "tensorflow.WorkerService"
# The id of an operation whose outputs are returned, and not kept.
RETURN_OUTPUTS = -1
# The numbers of the fields that lead to a tensor's bytes in a RecvTensorResponse.
CONTENT_PATH = (pb.RecvTensorResponse.TENSOR_FIELD_NUMBER, TensorProto.TENSOR_CONTENT_FIELD_NUMBER)
_UNCOPIED_BYTES = 1 << 20
_PROBE_SECONDS = 2
# A client's server ends a connection that pings it.
_OPTIONS = [option for option in rpc.OPTIONS if option[0].endswith("_message_length")] + [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Client:
    def __init__(self, request: pb.CreateContextRequest, peer: str) -> None:
        """`peer` is where the request came from, as gRPC names it.

        Only that host is ever dialled, whichever one the request names for the client.
        """
        listed = request.cluster_device_attributes
        self.task = devices.worker_of(listed[-1].name) if listed else ""
        self._context_id = request.context_id
        addresses = (
            address
            for job in request.server_def.cluster.job
            for index, address in job.tasks.items()
            if task_name(job.name, index) == self.task
        )
        port = next(addresses, "").rpartition(":")[2]
        self._host = link.split_address(urllib.parse.unquote(peer).partition(":")[2])[0]
        self._port = int(port) if port.isdecimal() and len(port) <= 5 and int(port) <= 0xFFFF else 0
        self._channel: Any = None
        self._has_listened = False
        self._registered: set[str] = set()
        self._device = f"{self.task}/device:CPU:0"
        self._ids = itertools.count(RETURN_OUTPUTS - 1, -1)  # the client's own are positive
        self._garbage: list[pb.QueueItem] = []  # any thread may add to it

    @property
    def holds_garbage(self) -> bool:
        return bool(self._garbage)

    async def has_ended(self) -> bool:
        """Returns whether the client's port was open once, and is refused now. Silence proves nothing."""
        if not self._port:
            return False
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                _, writer = await asyncio.open_connection(self._host, self._port)
        except OSError as error:
            return self._has_listened and isinstance(error, ConnectionRefusedError)
        writer.close()
        self._has_listened = True
        return False

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()

    async def receive(self, step: int, key: str) -> TensorProto | Tensor | None:
        """Returns a tensor that the client sends, or None if it is dead. A large one comes decoded."""
        request = pb.RecvTensorRequest(step_id=step, rendezvous_key=key, request_id=secrets.randbits(62) + 1)
        raw = await self._call(f"/{WORKER_SERVICE}/RecvTensor", request)
        cut = fields.cut_out(memoryview(raw), CONTENT_PATH) if len(raw) > _UNCOPIED_BYTES else None
        if cut is not None:
            dtype, shape = tensors.declared(pb.RecvTensorResponse.FromString(cut[0]).tensor)
            if dtypes.is_numeric(dtype):
                return tensors.from_bytes(cut[1], dtype, shape)
        response = pb.RecvTensorResponse.FromString(raw)
        return None if response.is_dead else response.tensor

    async def run(
        self,
        function: FunctionDef,
        callees: Sequence[FunctionDef],
        inputs: Sequence[pb.Operation.Input],
        keeps_outputs: bool,
    ) -> Sequence[TensorProto | OnClient]:
        """Runs a function on the client, as a component: an op could queue behind what it waits for."""
        digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
        name = function.signature.name = f"fnmesh_{digest[:32]}"
        if name not in self._registered:
            registering = pb.EnqueueRequest(context_id=self._context_id)
            given = {
                "function_def": function,
                "library": {"function": callees},
                "is_component_function": True,
            }
            registering.queue.add(register_function=given)
            await self._call(f"/{EAGER_SERVICE}/Enqueue", registering)
            self._registered.add(name)
        id, outputs = next(self._ids) if keeps_outputs else RETURN_OUTPUTS, function.signature.output_arg
        step = -1 - secrets.randbits(62)  # its own, since an error aborts all transfers of its step
        operation = pb.Operation(
            id=id,
            name=name,
            device=self._device,
            op_inputs=inputs,
            is_function=True,
            is_component_function=True,
            func_step_id=step,
        )
        request = pb.RunComponentFunctionRequest(
            context_id=self._context_id, operation=operation, output_num=range(len(outputs))
        )
        method = f"/{EAGER_SERVICE}/RunComponentFunction"
        try:
            response = pb.RunComponentFunctionResponse.FromString(await self._call(method, request))
        finally:
            self._garbage.append(pb.QueueItem(cleanup_function={"step_id": step}))
        if len(response.shape if keeps_outputs else response.tensor) != len(outputs):
            raise invalid("the client has answered with the wrong number of outputs")
        if not keeps_outputs:
            return response.tensor
        held = []
        for number, (output, shape) in enumerate(zip(outputs, response.shape)):
            handle = pb.RemoteTensorHandle(
                op_id=id, output_num=number, dtype=output.type, device=self._device
            )
            held.append(OnClient(handle, tuple(dim.size for dim in shape.dim)))
            weakref.finalize(
                held[-1], self._garbage.append, pb.QueueItem(handle_to_decref=handle)
            ).atexit = False
        return held

    async def collect_garbage(self) -> None:
        """Tells the client which of the values and steps that it holds for the mesh are no longer needed."""
        if queue := [self._garbage.pop() for _ in range(len(self._garbage))]:
            request = pb.EnqueueRequest(context_id=self._context_id, queue=queue)
            with contextlib.suppress(Error, TimeoutError):  # it has gone, and they with it
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self._call(f"/{EAGER_SERVICE}/Enqueue", request)

    async def _call(self, method: str, request: Message) -> bytes:
        if not self._port:
            raise unavailable("the mesh needs a tensor from the client, whose cluster gives it no address")
        address = link.join_address(self._host, self._port)
        self._channel = self._channel or grpc.aio.insecure_channel(address, _OPTIONS)
        call = self._channel.unary_unary(method)(request.SerializeToString())
        try:
            return cast(bytes, await call)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                cause = f"cannot reach the client at {address}: {error.details()}"
                raise unavailable(f"{cause}; open that port to the coordinator") from None
            raise Error(error.code(), error.details() or "") from None
        finally:
            call.cancel()
