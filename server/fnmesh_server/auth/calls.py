"""The checks of a request that look at more than its RPC and its namespace."""

from fnmesh_protos.v1.mesh_pb2 import CallRequest
from fnmesh_server.auth.callers import Caller, Permission
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.resources import Scope, tensor_key
from fnmesh_storage.files import Access

_WRITES = {
    "create_variable": "CreateVariable",
    "assign_variable": "AssignVariable",
    "delete_variable": "DeleteVariable",
}


def check_call(caller: Caller, request: CallRequest, namespace: str, catalog: Catalog) -> None:
    """Refuses what the request shows. Whether a function writes is known only once it has been planned."""
    action = request.WhichOneof("action")
    if action in _WRITES:
        caller.require(Permission.WRITE, _WRITES[action], namespace)
    ids = [value.remote.id for value in request.args if value.HasField("remote")]
    for id in [request.read_tensor] if action == "read_tensor" else ids:
        held = catalog.get(tensor_key(Scope(namespace), id))
        if held is not None and not caller.owns_client(held.client_id):
            raise caller.refusal("Call", namespace, "did not make a remote tensor that the call uses")


def check_path(caller: Caller, access: Access, action: str, namespace: str, path: str) -> None:
    """Keeps a token that is for some namespaces out of the checkpoints and the models of the others."""
    if caller.namespaces is not None and not access.allows_below(namespace, path):
        problem = f"may use only the server's folders PREFIX/{namespace}, for a PREFIX of --allow, not {path}"
        raise caller.refusal(action, namespace, problem)
