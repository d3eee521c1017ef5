"""One client's state on the mesh, and what each of its operations does to that."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
from google.protobuf.message import DecodeError
from grpc import StatusCode

from fnmesh_graph import devices
from fnmesh_graph.components.private_ops import public_name
from fnmesh_graph.passes.remote import DECODE_VARIANT, ENCODE_VARIANT
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error, exhausted, invalid, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE, DT_VARIANT, ResourceHandleProto, TensorProto
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator, clock
from fnmesh_server.eager.alternation import ClientOp
from fnmesh_server.eager.client import RETURN_OUTPUTS, Client
from fnmesh_server.eager.cluster import Cluster, foreign_device
from fnmesh_server.eager.executable import Executable, is_small
from fnmesh_server.eager.functions import Component, Functions, Program, op_function
from fnmesh_server.eager.lending import Loans
from fnmesh_server.eager.order import Order
from fnmesh_server.eager.rendezvous import Edge, Rendezvous, Sent
from fnmesh_server.eager.values import Handle, OnClient, Packed, Resources, Stored, Value, dtype_of, shape_of
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Reference
from fnmesh_server.transactions.operations import ReadVariable, Request

_BYTE = np.dtype(np.uint8)


class Context:
    """All the tasks of a cluster share it, so a value that goes from one to another only changes its name."""

    def __init__(self, id: int, client: Client, coordinator: Coordinator, catalog: Catalog) -> None:
        self.id = id
        self.client = client
        self.views: dict[str, int] = {}  # of the cluster, for each worker that takes part
        self.keep_alive = 0  # seconds, or 0 for no limit
        self.used_at = clock()
        self.functions = Functions(coordinator, Cluster(client.task))
        self.rendezvous = Rendezvous()
        self.order = Order(client.task)
        self._coordinator = coordinator
        self._resources = Resources(coordinator, catalog)
        self._values: dict[tuple[int, int], tuple[Value, str]] = {}  # each with its device
        self._working: set[asyncio.Task[object]] = set()
        self._loans = Loans(self._resources)
        self._is_closed = False
        # Eager copies use the context's id as their step, which is a signed number.
        self._own_step = id - (id >> 63 << 64)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Opens a block that ends with an error if the context is closed meanwhile."""
        task = asyncio.current_task()
        assert task is not None
        self.used_at = clock()
        self._working.add(task)
        try:
            yield
        except asyncio.CancelledError:
            if not self._is_closed or task.uncancel():
                raise
            raise Error(StatusCode.ABORTED, "the context was closed during the call") from None
        finally:
            self._working.discard(task)

    def leave(self, worker: str) -> None:
        """Frees what belongs to one task."""
        own = {
            label for label, name in self.functions.cluster.devices.items() if name.startswith(f"{worker}/")
        }
        self._values = {id: held for id, held in self._values.items() if held[1] not in own}
        for task in set(map(devices.worker_of, own)):
            self._resources.free_all(task)
        self.functions.leave(worker)
        del self.views[worker]

    async def close(self) -> None:
        self._is_closed = True
        for task in self._working:
            task.cancel()
        while self._working:
            await asyncio.sleep(0.01)
        for worker in list(self.views):
            self.leave(worker)
        self.rendezvous = Rendezvous()
        self._resources.free_all()
        await self.client.close()

    async def enqueue(self, worker: str, item: pb.QueueItem, response: pb.QueueResponse) -> None:
        match item.WhichOneof("item"):
            case "operation":
                await self._run(item.operation, response)
            case "handle_to_decref":
                self._values.pop((item.handle_to_decref.op_id, item.handle_to_decref.output_num), None)
            case "send_tensor":
                label = self.functions.cluster.label(item.send_tensor.device_name)
                for number, proto in enumerate(item.send_tensor.tensors):
                    value = await self._place(await self._decode(proto, label), label)
                    self._values[item.send_tensor.op_id, number] = value, label
            case "send_packed_handle":
                self._values[item.send_packed_handle.op_id, 0] = await self._pack(item.send_packed_handle), ""
            case "register_function":
                self.functions.register(worker, item.register_function)
            case "remove_function":
                self.functions.remove(worker, item.remove_function.function_name)
            case "cleanup_function":
                self.rendezvous.clean_up(item.cleanup_function.step_id)
            case None:
                raise unimplemented(
                    "the queue holds a kind of item that is newer than this version of fnmesh"
                )

    async def run_component(self, request: pb.RunComponentFunctionRequest) -> pb.RunComponentFunctionResponse:
        operation, response = request.operation, pb.RunComponentFunctionResponse()
        label = self.functions.cluster.label(operation.device)
        inputs = await self._inputs(operation, label)
        component = await self.functions.component(operation)
        outputs = await component.flow(inputs, _Step(self, component, operation.func_step_id))
        if operation.id != RETURN_OUTPUTS and len(request.output_num) != len(outputs):
            raise invalid(f"the function has {len(outputs)} outputs, and {len(request.output_num)} are named")
        for number, value in zip(request.output_num, outputs) if operation.id != RETURN_OUTPUTS else ():
            self._values[operation.id, number] = value, label
        await self._describe(operation, outputs, response)
        return response

    async def call(self, executable: Executable, inputs: Sequence[Value]) -> list[Value]:
        if not executable.is_idle and (lent := [*filter(self._is_clients_handle, inputs)]):
            return await self._loans.call(executable, inputs, lent, self)
        inputs = [await self._take(v) if isinstance(v, OnClient) else v for v in inputs]
        return await executable(inputs, self._resources, self._coordinator)

    async def call_op(
        self, op: str, attrs: dict[str, AttrValue], label: str, inputs: Sequence[Value]
    ) -> list[Value]:
        program = await self.functions.program(pb.Operation(name=op, device=label, attrs=attrs), ())
        return await self.call_program(program, inputs)

    async def call_program(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        if isinstance(program, Executable):
            return await self.call(program, inputs)
        return await program(inputs, self)

    async def call_client(self, op: ClientOp, inputs: Sequence[Value]) -> list[Value]:
        if any(isinstance(value, Handle) and not self._is_clients_handle(value) for value in inputs):
            raise unimplemented(
                f"{op.op} runs on the client, and cannot use a variable or a table that is on a task; "
                "use that outside the dataset, and loop over an iterator"
            )
        with self.order.blocked():
            outputs = await self._run_on_client(op, inputs)
        return [out if isinstance(out, OnClient) else await self._decode(out, "") for out in outputs]

    def on_client(self, inputs: Sequence[Value]) -> tuple[int, ...]:
        """Returns the positions of the inputs that only the client can use. It can lend its variables."""
        return tuple(
            position
            for position, value in enumerate(inputs)
            if isinstance(value, OnClient)
            or (self._is_clients_handle(value) and "::Var" not in value.proto.maybe_type_name)
        )

    async def receive(self, step: int, edge: Edge, key: str) -> Value | None:
        cluster = self.functions.cluster
        if edge.source in cluster.devices:
            return (await self.rendezvous.receive(step, key)).value
        if not cluster.is_client(edge.source):
            raise foreign_device(edge.source)
        sent = await self.client.receive(step, key)
        return await self._decode(sent, edge.destination) if isinstance(sent, TensorProto) else sent

    async def encode(self, value: Value, proto: TensorProto) -> Tensor | None:
        """Writes a value for the client. A large array is returned, for the caller to add as the content."""
        if isinstance(value, Packed):
            raise invalid("a packed handle cannot be copied to the client")
        value = await self._take(value) if isinstance(value, OnClient) else value
        if isinstance(value, Handle):
            proto.MergeFrom(
                TensorProto(dtype=DT_RESOURCE, tensor_shape={}, resource_handle_val=[value.proto])
            )
            return None
        if dtype_of(value) == dtypes.VARIANT:
            data = await self._convert(ENCODE_VARIANT, value, _BYTE, self._label_of(value))
            proto.MergeFrom(TensorProto(dtype=DT_VARIANT, tensor_shape={}))
            proto.variant_val.add().MergeFromString((await self.fetch(data)).tobytes())
            return None
        array = await self.fetch(value)
        if array.dtype == dtypes.STRING or is_small(array):
            tensors.fill_proto(proto, array)
            return None
        proto.MergeFrom(TensorProto(dtype=dtypes.to_enum(array.dtype)))
        proto.tensor_shape.CopyFrom(tensors.shape_to_proto(array.shape))
        return array

    async def _run(self, operation: pb.Operation, response: pb.QueueResponse) -> None:
        label = self.functions.cluster.label(operation.device)
        inputs = await self._inputs(operation, label)
        name, outputs, labels = public_name(operation.name), list[Value](), [label]
        if name == "Send":
            if len(inputs) != 1:
                raise invalid(f"_Send takes one input, but is given {len(inputs)}")
            sent = Sent(inputs[0], operation.attrs.get("T", AttrValue()).type)
            self.rendezvous.send(self._own_step, Edge.of(operation.attrs).key(), sent)
        elif name == "Recv":
            edge = Edge.of(operation.attrs)
            if (value := await self.receive(self._own_step, edge, edge.key())) is not None:
                outputs = [await self._place(value, label)]
        else:
            program = await self.functions.program(operation, self.on_client(inputs))
            outputs = await self.call_program(program, inputs)
            labels = program.labels if isinstance(program, Executable) else [label] * len(outputs)
        for number, held in enumerate(zip(outputs, labels)) if operation.id != RETURN_OUTPUTS else ():
            self._values[operation.id, number] = held
        if operation.is_function:
            response.device.extend(labels)
        await self._describe(operation, outputs, response)

    async def _describe(
        self,
        operation: pb.Operation,
        outputs: Sequence[Value],
        response: pb.QueueResponse | pb.RunComponentFunctionResponse,
    ) -> None:
        for value in outputs:
            if operation.id != RETURN_OUTPUTS:
                response.shape.append(tensors.shape_to_proto(shape_of(value)))
            else:
                await self._encode_whole(value, response.tensor.add())

    async def _encode_whole(self, value: Value, proto: TensorProto) -> None:
        if (content := await self.encode(value, proto)) is not None:
            proto.tensor_content = content.tobytes()

    async def _run_on_client(self, op: ClientOp, inputs: Sequence[Value]) -> Sequence[TensorProto | OnClient]:
        given = [pb.Operation.Input() for _ in inputs]
        for value, item in zip(inputs, given):
            if isinstance(value, OnClient):
                item.remote_handle.CopyFrom(value.handle)
            else:
                await self._encode_whole(value, item.tensor)
        function = op_function(op.op, op.attrs)
        return await self.client.run(function, self.functions.callees(function), given, op.keeps_outputs)

    async def _take(self, value: OnClient) -> Value:
        """Returns a copy of what the client holds for the mesh."""
        identity = ClientOp("Identity", {"T": AttrValue(type=value.handle.dtype)}, keeps_outputs=False)
        return (await self.call_client(identity, [value]))[0]

    def _is_clients_handle(self, value: Value) -> TypeGuard[Handle]:
        return isinstance(value, Handle) and self.functions.cluster.is_client(value.proto.device)

    async def _inputs(self, operation: pb.Operation, label: str) -> list[Value]:
        return [
            await self._decode(given.tensor, label)
            if given.HasField("tensor")
            else self._find(given.remote_handle)
            for given in operation.op_inputs
        ]

    def _find(self, handle: pb.RemoteTensorHandle) -> Value:
        if (held := self._values.get((handle.op_id, handle.output_num))) is None:
            raise invalid(
                f"output {handle.output_num} of operation {handle.op_id} is not on the task: "
                "the operation failed, or its task has left the cluster"
            )
        return held[0]

    async def _pack(self, given: pb.SendPackedHandleOp) -> Value:
        parts = [
            await self._decode(part.local_handle.tensor, "")
            if part.HasField("local_handle")
            else self._find(part.remote_handle)
            for part in given.handles
        ]
        if len(parts) == 1:
            return parts[0]
        if not parts or not all(isinstance(part, Handle) for part in parts):
            raise unimplemented("only variables can be packed; pass each tensor as an argument of its own")
        return Packed(tuple(part for part in parts if isinstance(part, Handle)))

    async def _decode(self, proto: TensorProto, label: str) -> Value:
        if proto.dtype == DT_VARIANT:
            data = np.frombuffer(tensors.only_message(proto), _BYTE)
            return await self._convert(DECODE_VARIANT, data, dtypes.VARIANT, label)
        if proto.dtype != DT_RESOURCE:
            array = tensors.from_proto(proto)
            if not array.flags.c_contiguous and array.nbytes > limits.MAX_REPEATED_BYTES:
                raise exhausted(f"a tensor repeats one value over {array.nbytes:,} bytes; use a Fill op")
            return array
        try:
            return Handle(ResourceHandleProto.FromString(tensors.only_message(proto)))
        except DecodeError:
            raise invalid("the bytes of a resource handle are damaged") from None

    async def _place(self, value: Value, label: str) -> Value:
        """Brings a large tensor to a device, so that it need not travel there for every use."""
        is_elsewhere = isinstance(value, Stored) and self._label_of(value) != label
        if is_elsewhere or (isinstance(value, np.ndarray) and not is_small(value, limits.SENT_TENSOR_BYTES)):
            return await self._convert("Snapshot", value, dtype_of(value), label)
        return value

    def _label_of(self, value: Value) -> str:
        """Returns the device that holds a stored tensor, or any if that has left the cluster."""
        resource = self._resources.find(value.key) if isinstance(value, Stored) else None
        known = self.functions.cluster.devices
        return next((label for label in known if resource and known[label] == resource.info.device), "")

    async def _convert(self, op: str, value: Value, dtype: dtypes.DType, label: str) -> Value:
        label = self.functions.cluster.label(label)
        return (await self.call(await self.functions.conversion(op, dtype_of(value), dtype, label), [value]))[
            0
        ]

    async def fetch(self, value: Value) -> Tensor:
        if isinstance(value, Stored):
            reply = await self._coordinator.run(Request(ReadVariable(Reference(value.key))))
            (value,) = (result for result in reply.results if isinstance(result, np.ndarray))
        if not isinstance(value, np.ndarray):
            raise invalid("a handle or a dataset is given where a tensor is needed")
        return value


class _Step(NamedTuple):
    """One run of a component."""

    context: Context
    component: Component
    id: int

    async def run(self, segment: str, inputs: Sequence[Value]) -> Sequence[Value]:
        program = await self.context.functions.segment(
            self.component, segment, self.context.on_client(inputs)
        )
        return await self.context.call_program(program, inputs)

    def send(self, key: str, sent: Sent) -> None:
        self.context.rendezvous.send(self.id, key, sent)

    async def receive(self, edge: Edge, key: str) -> Value | None:
        return await self.context.receive(self.id, edge, key)
