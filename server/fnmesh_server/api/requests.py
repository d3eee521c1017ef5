"""Turns a client's request into the operation that it asks for."""

from collections.abc import Mapping
from typing import Any

from fnmesh_graph.library import check_name
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.transport.staging import Staged
from fnmesh_protos.v1.mesh_pb2 import CallRequest
from fnmesh_server import limits
from fnmesh_server.api import values
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.planning import sources
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.state.resources import (
    DEFAULT_NAMESPACE,
    Reference,
    ResourceKey,
    ResourceKind,
    Scope,
    tensor_key,
)
from fnmesh_server.transactions import invocations, operations


def namespace_of(given: str) -> str:
    check_name("namespace", given or DEFAULT_NAMESPACE)
    return given or DEFAULT_NAMESPACE


def permitted_namespace(given: str, action: str) -> str:
    """Returns the namespace of a request that no handler has parsed, if its token is for that one."""
    CALLER.get().require_namespace(namespace := namespace_of(given), action)
    return namespace


def key_of(request: Any) -> CallKey:
    if len(request.call_id) > limits.MAX_CALL_ID_LENGTH:
        raise invalid(f"a call id may have at most {limits.MAX_CALL_ID_LENGTH} characters")
    return CallKey(namespace_of(getattr(request, "namespace", "")), request.call_id, CALLER.get().name)


def to_operation(
    request: CallRequest,
    namespace: str,
    catalog: Catalog,
    chunked: Mapping[int, Tensor | Staged],
    explaining: bool = False,
) -> operations.Operation:
    scope = Scope(namespace)
    given = values.decode(request.args, scope, chunked, explaining)
    match request.WhichOneof("action"):
        case "function":
            source = sources.function(catalog.namespace(namespace).library, request.function, request.attrs)
        case "definition":
            source = sources.definition(request.definition, request.attrs)
        case "signature":
            if request.keep_results:
                raise invalid("a signature's results cannot be kept on the workers; leave out keep_results")
            wanted, model = request.signature, catalog.model(namespace, request.signature.model)
            call = invocations.call_signature(model, wanted.signature, wanted.inputs, given, wanted.any_shape)
            return call._replace(strict=True) if request.strict_placement else call
        case "create_variable":
            new = request.create_variable
            return operations.CreateVariable(Reference(ResourceKey(scope, new.name)), given, new)
        case "assign_variable":
            return operations.AssignVariable(values.reference_to(request.assign_variable, scope), given)
        case str(action) if given:
            raise invalid(f"{action} takes no arguments, but the call gives {len(given)}")
        case "read_variable":
            return operations.ReadVariable(values.reference_to(request.read_variable, scope))
        case "read_tensor":
            return operations.ReadVariable(Reference(tensor_key(scope, request.read_tensor)))
        case "delete_variable":
            return operations.DeleteVariable(values.reference_to(request.delete_variable, scope))
        case _:
            raise invalid("the request names no function, signature or variable")
    remote = [
        i
        for i, x in enumerate(given)
        if isinstance(x, Reference) and x.key.kind is ResourceKind.REMOTE_TENSOR
    ]
    if remote or request.keep_results:
        source = sources.with_remote_tensors(source, tuple(remote), request.keep_results)
    return operations.CallFunction(source, given, scope, request.strict_placement, request.client_id)
