"""Runs TensorFlow functions across worker processes, each call as a transaction."""

from fnmesh import aio
from fnmesh.base_mesh import Worker
from fnmesh.handles.functions import Function
from fnmesh.handles.models import Model, Signature, TensorSpec
from fnmesh.handles.remote_tensors import RemoteTensor
from fnmesh.handles.variables import Variable
from fnmesh.local_mesh import local
from fnmesh.mesh import Mesh, connect
from fnmesh.parallel import PackedTensor, PackedVariable, ParallelDevice, all_gather, all_reduce, broadcast
from fnmesh.reports.plans import Plan
from fnmesh.tracing import cond, device, op, trace, while_loop
from fnmesh.transport.blocking import CallFuture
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
