"""A client that speaks TensorFlow's protocol by hand, and so can also misuse it."""

import contextlib
import itertools
import secrets

import grpc
import numpy as np
import pytest

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import signatures
from fnmesh_protos import tensors
from fnmesh_protos.tf import eager_pb2 as pb
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.transport import rpc

CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"
FLOAT = np.dtype(np.float32)


@contextlib.contextmanager
def fails(code, match=""):
    with pytest.raises(grpc.RpcError, match=match) as caught:
        yield
    assert caught.value.code().name == code, caught.value


def device(task):
    return f"/job:worker/replica:0/task:{task}/device:CPU:0"


class RawClient(contextlib.ExitStack):
    def __init__(self, addresses, keep_alive=600, own_address="", others=None):
        """`others` are the addresses of further jobs in its cluster, by name."""
        super().__init__()
        self.id, self._ids = secrets.randbits(63), itertools.count(1)
        self._channels = [self.enter_context(rpc.open_channel(address, None)) for address in addresses]
        tasks = range(len(addresses))
        self.devices = [self.call(task, pb.GetStatusRequest()).device_attributes[0] for task in tasks]
        jobs = {"worker": addresses, "localhost": [own_address], **(others or {})}
        cluster = {"job": [{"name": name, "tasks": dict(enumerate(own))} for name, own in jobs.items()]}
        for task in tasks:
            request = pb.CreateContextRequest(
                context_id=self.id,
                keep_alive_secs=keep_alive,
                server_def={"cluster": cluster, "job_name": "worker", "task_index": task},
                cluster_device_attributes=[*self.devices, {"name": CLIENT}],
            )
            self.call(task, request)

    def method(self, task, name):
        service = "WorkerService" if name in ("GetStatus", "RecvTensor") else "eager.EagerService"
        return self._channels[task].unary_unary(f"/tensorflow.{service}/{name}")

    def call(self, task, request, timeout=60):
        name = type(request).__name__.removesuffix("Request")
        raw = self.method(task, name)(request.SerializeToString(), timeout=timeout)
        return getattr(pb, f"{name}Response").FromString(raw)

    def enqueue(self, task, **item):
        return self.call(task, pb.EnqueueRequest(context_id=self.id, queue=[item])).queue_response[0]

    def operation(self, task, op, *inputs, **attrs):
        """An input is an array, or the id of an earlier operation."""
        declared = signatures.signature(op.lstrip("_")).attr if attrs else ()
        kinds = {attr.name: attr.type for attr in declared}
        return pb.Operation(
            id=next(self._ids),
            name=op,
            device=device(task),
            attrs={name: attr_values.encode(value, kinds[name]) for name, value in attrs.items()},
            op_inputs=[
                {"remote_handle": {"op_id": x}} if isinstance(x, int) else {"tensor": tensors.to_proto(x)}
                for x in inputs
            ],
        )

    def run(self, task, op, *inputs, **attrs):
        self.enqueue(task, operation=(operation := self.operation(task, op, *inputs, **attrs)))
        return operation.id

    def fetch(self, task, id):
        operation = self.operation(task, "Identity", id, T=FLOAT)
        operation.id = -1
        return tensors.from_proto(self.enqueue(task, operation=operation).tensor[0])

    def variable(self, task, value, name="v"):
        handle = self.run(task, "VarHandleOp", dtype=FLOAT, shape=value.shape, shared_name=name)
        self.run(task, "AssignVariableOp", handle, value, dtype=FLOAT)
        return handle

    def read(self, task, handle):
        return self.fetch(task, self.run(task, "ReadVariableOp", handle, dtype=FLOAT))

    def receive(self, task, source):
        operation = self.operation(task, "_Recv", tensor_type=FLOAT, send_device=source, tensor_name="x")
        operation.attrs["recv_device"].CopyFrom(AttrValue(s=device(task).encode()))
        return pb.EnqueueRequest(context_id=self.id, queue=[{"operation": operation}])

    def leave(self):
        for task in range(len(self._channels)):
            self.call(task, pb.CloseContextRequest(context_id=self.id))
