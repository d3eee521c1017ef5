"""Turns a request into the call that it asks for."""

from collections.abc import Mapping
from typing import Any

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import CallRequest
from fnmesh_server import arguments, limits, sources
from fnmesh_server.arguments import Handle
from fnmesh_server.calls import Call, KeepingCall
from fnmesh_server.catalog import namespace_of, tensor_name
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.leases import Leases
from fnmesh_server.models.calls import call_signature
from fnmesh_server.outcomes import Key
from fnmesh_server.variables.calls import AssignVariable, CreateVariable, DeleteVariable, ReadVariable

_VARIABLE_CALLS = {
    "read_variable": ReadVariable,
    "assign_variable": AssignVariable,
    "delete_variable": DeleteVariable,
}


def key_of(request: Any) -> Key:
    if len(request.call_id) > limits.MAX_CALL_ID_LENGTH:
        raise invalid(f"a call id may have at most {limits.MAX_CALL_ID_LENGTH} characters")
    return namespace_of(request.namespace), request.call_id


def to_call(
    coordinator: Coordinator,
    leases: Leases,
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
        library = coordinator.catalog.view(namespace).library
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
        call.answer.add_done_callback(lambda _: leases.grant(client, namespace, kept.values()))
        return call
    if action == "signature":
        if request.keep_results:
            raise invalid("a signature's results cannot be kept on the workers; leave out keep_results")
        wanted = request.signature
        model = coordinator.catalog.model(namespace, wanted.model)
        return call_signature(model, wanted.signature, wanted.inputs, given, wanted.any_shape, **common)
    if action == "read_tensor":
        return ReadVariable(arguments=[Handle(tensor_name(request.read_tensor), is_tensor=True)], **common)
    if action == "create_variable":
        new = request.create_variable
        catalog, rooms = coordinator.catalog, coordinator.rooms
        return CreateVariable(
            arguments=[Handle(new.name), *given], new=new, catalog=catalog, rooms=rooms, **common
        )
    if action is None:
        raise invalid("the request names no function, signature or variable")
    handle = arguments.handle_of(getattr(request, action))
    return _VARIABLE_CALLS[action](arguments=[handle, *given], **common)
