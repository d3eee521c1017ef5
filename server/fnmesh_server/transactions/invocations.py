"""Lowers each operation to an invocation: a graph, its arguments, and where its new resources go."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from fnmesh_graph.graph import Arg
from fnmesh_graph.library import check_name
from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.planning import sources
from fnmesh_server.planning.capacity import Capacity
from fnmesh_server.planning.sources import GraphSource
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.model import Model
from fnmesh_server.state.resources import Reference, Resource, ResourceKey, ResourceKind, Scope
from fnmesh_server.transactions import arguments, operations
from fnmesh_server.transactions.arguments import Argument, Literal


class Invocation(NamedTuple):
    source: GraphSource
    arguments: Sequence[Argument]
    scope: Scope  # where the graph finds the resources that it names
    strict: bool = False
    needs_check: bool = False  # whether the arguments come from a client, and must still be checked
    by_shard: bool = False  # whether a reference means one shard, and not its whole variable
    home: str = ""  # the device for new resources, in place of what the graph asks for
    worker: str = ""  # where a model that uses no resources runs
    new_variable: VariableInfo | None = None  # the variable that it creates, with one shard at least


def of_graph_call(call: operations.GraphCall) -> Invocation:
    match call:
        case operations.CallFunction():
            return Invocation(call.source, call.arguments, call.scope, call.strict, needs_check=True)
        case operations.CallSignature(model, (scope, worker), signature):
            source = sources.signature(model, signature, call.outputs)
            return Invocation(source, call.arguments, scope, call.strict, home=call.home, worker=worker)
        case operations.FillScope():
            return Invocation(call.source, call.arguments, call.scope, by_shard=True, home=call.home)
        case operations.ReadReserved():
            return Invocation(call.source, call.arguments, call.scope, by_shard=True)


def of_variable_call(call: operations.VariableCall, catalog: Catalog, capacity: Capacity) -> Invocation:
    """Lowers a call on a variable.

    The graph works on the shards, so that no worker sees a sharded variable whole.
    """
    if isinstance(call, operations.CreateVariable):
        return _creation(call, catalog, capacity)
    if isinstance(call, operations.MoveResource):
        key, now = call.resource.key, catalog.get(call.resource.key)
        if now is None or now.info.device != call.resource.info.device:
            raise not_found(f"the variable {key.name!r} has gone meanwhile")
        given = [Reference(key), Reference(key._replace(kind=ResourceKind.DESTINATION))]
        return Invocation(sources.MOVE, given, key.scope, by_shard=True, home=call.destination)
    first = find(call.variable, catalog)
    shards = [Reference(shard.key) for shard in catalog.shards(first)]
    if isinstance(call, operations.DeleteVariable):
        return Invocation(sources.destroy(len(shards)), shards, first.key.scope, by_shard=True)
    if isinstance(call, operations.ReadVariable):
        return Invocation(
            sources.read(_dtype(first.info), len(shards)), shards, first.key.scope, by_shard=True
        )
    return _assignment(first.key, first.info, call.arguments)


def find(reference: Reference, catalog: Catalog) -> Resource:
    """Returns what a client's reference stands for, or raises NOT_FOUND."""
    resource = catalog.get(reference.key)
    if resource is not None and reference.id in (0, resource.info.id):
        return resource
    if reference.key.kind is ResourceKind.REMOTE_TENSOR:
        raise not_found("a remote tensor is gone: it was freed, or the coordinator restarted")
    fate = "was deleted" if reference.id else "does not exist; create it first"
    raise not_found(f"the variable {reference.key.name!r} {fate}")


def call_signature(
    model: Model, key: str, names: Sequence[str], given: Sequence[Argument], any_shape: bool = False
) -> operations.CallSignature:
    """Puts named arguments in a signature's order and dtypes. Its errors use the signature's names."""
    signature = model.signature(key)
    by_name = dict(zip(names, given))
    if not len(names) == len(by_name) == len(given):
        raise invalid(f"the call has {len(given)} arguments; give each a name of its own in `inputs`")
    by_name = {**signature.defaults, **by_name}
    if by_name.keys() != signature.inputs.keys():
        problems = [f"has no input {name!r}" for name in by_name if name not in signature.inputs]
        problems += [f"needs the input {name!r}" for name in signature.inputs if name not in by_name]
        wanted = ", ".join(f"{name}: {dtypes.name(arg.dtype)}" for name, arg in signature.inputs.items())
        raise invalid(
            f"the signature {signature.key!r} of {model.name!r} {', and '.join(problems)}; "
            f"give {wanted or 'no inputs'}"
        )
    ordered = [by_name[name] for name in signature.inputs]
    if any(isinstance(item, Reference) for item in ordered):
        raise invalid("a signature takes tensors, not variables or remote tensors; read them first")
    args = [Arg(arg.name, arg.dtype) if any_shape else arg for arg in signature.inputs.values()]
    fitted = iter(arguments.fit(ordered, args, explaining=True))
    return operations.CallSignature(
        model, model.replicas[0], signature, [None if item is None else next(fitted) for item in ordered]
    )


def _dtype(info: VariableInfo) -> DType:
    dtype = dtypes.from_enum(info.dtype)
    if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        raise invalid(f"{info.name!r} is a table or a list, not a tensor; use it through a function")
    return dtype


def _assignment(key: ResourceKey, info: VariableInfo, given: Sequence[Argument]) -> Invocation:
    dtype, rows = _dtype(info), [shard.rows for shard in info.shards]
    if given and isinstance(given[0], Reference):
        source = sources.with_remote_tensors(sources.assign(dtype), (1,), keep=False)
        return Invocation(source, [Reference(key), *given], key.scope, needs_check=True)
    shape = (sum(rows), *info.shape[1:]) if len(rows) > 1 else None
    (value,) = arguments.fit(
        [Reference(key), *given], [Arg("variable", dtypes.RESOURCE), Arg("value", dtype, shape)]
    )
    parts = _split(value, rows) if len(rows) > 1 else [value]
    paired: list[Argument] = []
    for index, part in enumerate(parts):
        paired += Reference(key._replace(shard=index)), part
    return Invocation(sources.assign(dtype, len(parts)), paired, key.scope, by_shard=True)


def _split(value: Tensor | Staged, rows: Sequence[int]) -> Sequence[Tensor | Staged]:
    """Splits a value, so that each worker is sent only its own rows."""
    if isinstance(value, Staged):
        return value.split(rows)
    return np.split(value, list(itertools.accumulate(rows[:-1])))


def _creation(call: operations.CreateVariable, catalog: Catalog, capacity: Capacity) -> Invocation:
    key, new = call.variable.key, call.new
    check_name("variable", key.name)
    value = None
    if new.HasField("initializer"):
        if call.arguments or not new.initializer.function:
            raise invalid("an initializer must hold a function, and comes in place of the variable's value")
        dtype, shape = dtypes.from_enum(new.outline.dtype), tuple(new.outline.shape)
        tensors.count_elements(shape)
    elif len(call.arguments) == 1 and isinstance(given := call.arguments[0], Literal | Staged | np.ndarray):
        value = literals.with_default_dtype(given.array) if isinstance(given, Literal) else given
        dtype, shape = value.dtype, value.shape
    else:
        raise invalid("a new variable needs one tensor, its value")
    if catalog.get(key) is not None:
        raise Error(
            StatusCode.ALREADY_EXISTS,
            f"a variable is already named {key.name!r}; use it, delete it, or choose another name",
        )
    leader = catalog.describe(key._replace(name=new.beside)) if new.beside else None
    shards = capacity.shards(new, shape, math.prod(shape) * dtype.itemsize, leader, capacity.free())
    info = VariableInfo(name=key.name, dtype=dtypes.to_enum(dtype), shape=shape, shards=shards)
    if value is not None:
        return _assignment(key, info, [value])._replace(new_variable=info)
    source = sources.initialize(new.initializer, _dtype(info), shape)
    return Invocation(source, [Reference(key)], key.scope, new_variable=info)
