"""The calls that go from the mesh to a client, which is itself a server in its cluster."""

import asyncio
import secrets
import urllib.parse
from collections.abc import Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from fnmesh_graph import devices
from fnmesh_protos.errors import Error, unavailable
from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.transport import link, rpc
from fnmesh_server.eager.cluster import task_name
from fnmesh_server.eager.functions import op_function

M = TypeVar("M", bound=Message)

EAGER_SERVICE, WORKER_SERVICE = "tensorflow.eager.EagerService", "tensorflow.WorkerService"
# The id of an operation whose outputs are returned, and not kept.
RETURN_OUTPUTS = -1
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

    async def receive(self, step: int, key: str) -> pb.RecvTensorResponse:
        request = pb.RecvTensorRequest(step_id=step, rendezvous_key=key, request_id=secrets.randbits(62) + 1)
        return await self._call(f"/{WORKER_SERVICE}/RecvTensor", request, pb.RecvTensorResponse)

    async def run(self, op: str, dtype: Any, device: str, *inputs: TensorProto) -> Sequence[TensorProto]:
        """Runs an op on one of the client's variables.

        It goes as a component, since a plain op would queue behind what the client is waiting for.
        """
        name = f"fnmesh_{op}_{dtype}"
        if name not in self._registered:
            function = op_function(op, {"dtype": AttrValue(type=dtype)}, name)
            function.signature.is_stateful = True
            registering = pb.EnqueueRequest(context_id=self._context_id)
            registering.queue.add(register_function={"function_def": function, "is_component_function": True})
            await self._call(f"/{EAGER_SERVICE}/Enqueue", registering, pb.EnqueueResponse)
            self._registered.add(name)
        operation = pb.Operation(
            id=RETURN_OUTPUTS,
            name=name,
            device=device,
            op_inputs=[{"tensor": tensor} for tensor in inputs],
            is_function=True,
            is_component_function=True,
            func_step_id=self._context_id - (self._context_id >> 63 << 64),
        )
        request = pb.RunComponentFunctionRequest(context_id=self._context_id, operation=operation)
        request.output_num.extend([0] if op == "ReadVariableOp" else [])
        method = f"/{EAGER_SERVICE}/RunComponentFunction"
        return (await self._call(method, request, pb.RunComponentFunctionResponse)).tensor

    async def _call(self, method: str, request: Message, kind: type[M]) -> M:
        if not self._port:
            raise unavailable("the mesh needs a tensor from the client, whose cluster gives it no address")
        address = link.join_address(self._host, self._port)
        self._channel = self._channel or grpc.aio.insecure_channel(address, _OPTIONS)
        call = self._channel.unary_unary(method)(request.SerializeToString())
        try:
            return kind.FromString(await call)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                cause = f"cannot reach the client at {address}: {error.details()}"
                raise unavailable(f"{cause}; open that port to the coordinator") from None
            raise Error(error.code(), error.details() or "") from None
        finally:
            call.cancel()
