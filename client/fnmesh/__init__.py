"""Runs TensorFlow functions across worker processes, each call as a transaction."""

from fnmesh import aio
from fnmesh.calls import CallFuture
from fnmesh.functions import Function
from fnmesh.local_mesh import local
from fnmesh.mesh import Mesh, Worker, connect
from fnmesh.models import Model, Signature, TensorSpec
from fnmesh.parallel import PackedTensor, PackedVariable, ParallelDevice, all_gather, all_reduce, broadcast
from fnmesh.plans import Plan
from fnmesh.remote_tensors import RemoteTensor
from fnmesh.tracing import cond, device, op, trace, while_loop
from fnmesh.variables import Variable
from fnmesh_protos.errors import Error
from fnmesh_protos.transport.tls import TLS

__version__ = "0.1.0"

__all__ = [
    "TLS",
    "CallFuture",
    "Error",
    "Function",
    "Mesh",
    "Model",
    "PackedTensor",
    "PackedVariable",
    "ParallelDevice",
    "Plan",
    "RemoteTensor",
    "Signature",
    "TensorSpec",
    "Variable",
    "Worker",
    "aio",
    "all_gather",
    "all_reduce",
    "broadcast",
    "cond",
    "connect",
    "device",
    "local",
    "op",
    "trace",
    "while_loop",
]
