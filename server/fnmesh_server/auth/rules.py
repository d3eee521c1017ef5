"""What each RPC and each HTTP route needs of a token. One that is not listed here is refused."""

from typing import NamedTuple

from fnmesh_server.auth.callers import ANYONE, EVERYTHING, Caller, Permission


class Rule(NamedTuple):
    needs: Permission  # any one of these
    is_for_whole_mesh: bool = False  # whether the token must be for every namespace


_CALL, _WRITE, _ADMIN = Rule(Permission.CALL), Rule(Permission.WRITE), Rule(Permission.ADMIN)
_OPERATOR, _WORKER = Rule(Permission.ADMIN, True), Rule(Permission.WORKER, True)

# A request that names a namespace must also have a token for that one. A call that may write needs more
# than its RPC does: the core judges it by its program.
_RULES = {
    "Call": _CALL,
    "CallStream": _CALL,
    "OpenShortcut": _CALL,
    "Cancel": _CALL,
    "Explain": _CALL,
    "Snapshot": _CALL,
    "GetFunction": _CALL,
    "WatchFunction": _CALL,
    "ListFunctions": _CALL,
    "ListVariables": _CALL,
    "ListModels": _CALL,
    "ListWorkers": _CALL,
    "Place": _WRITE,
    "Profile": _WRITE,
    "Register": _WRITE,
    "RemoveFunction": _WRITE,
    "Differentiate": _WRITE,
    "Load": _WRITE,
    "Unload": _WRITE,
    "Save": _WRITE,
    "Restore": _WRITE,
    "Drain": _OPERATOR,
    "Backup": _OPERATOR,
    "Join": _WORKER,
    # Front ends are given the secret of the workers' links, so they count as workers.
    "Attach": _WORKER,
    "Forward": _WORKER,
    "GetMetrics": _WORKER,
    # TensorFlow Serving's API. Its REST routes go by the names of their RPCs.
    "Predict": _CALL,
    "Classify": _CALL,
    "Regress": _CALL,
    "MultiInference": _CALL,
    "GetModelMetadata": _CALL,
    "GetModelStatus": _CALL,
    "HandleReloadConfigRequest": _ADMIN,
    # The status shows only the token's own namespaces. The metrics name the models of all.
    "GetStatus": _CALL,
    "/": _CALL,
    "/status.css": _CALL,
    "/plan.svg": _CALL,
    "/favicon.ico": _CALL,
    "/metrics": Rule(Permission.CALL, True),
    "ServerReflectionInfo": Rule(EVERYTHING),
}


def check(caller: Caller, action: str) -> None:
    """Refuses a caller whose role does not allow an RPC, given by its name, or a route, given by its path."""
    if caller is ANYONE:
        return
    if (rule := _RULES.get(action)) is None:
        raise caller.refusal(action, "", f"may not use {action!r}, which no role allows")
    caller.require(rule.needs, action)
    if rule.is_for_whole_mesh:
        caller.require_every_namespace(action)
