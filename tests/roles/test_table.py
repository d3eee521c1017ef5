"""Every RPC and every route, against every kind of token."""

import importlib
import pkgutil
from unittest import mock

import grpc
import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from fnmesh_protos import v1
from fnmesh_protos.settings import ServerSettings
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.mesh_pb2 import ServerFrame
from fnmesh_server.auth.guard import Guard
from fnmesh_server.front_end import rest
from fnmesh_server.monitoring import web
from tests.roles.support import ROOT_TOKEN, fetch
from tests.server.support import PATIENCE, eventually

# Every request is for the namespace "team". The first three tokens are for that one alone, `other` is an
# admin's for another, and `anywhere` is a caller's for all. FNMESH_TOKEN may do everything. With no token,
# or a wrong one, only what is `open` may be used.
TABLE = """
                                          call  write  admin  other  anywhere  operator  worker  open
Mesh/Call                                 yes   yes    yes    -      yes       yes       -       -
Mesh/CallStream                           yes   yes    yes    -      yes       yes       -       -
Mesh/OpenShortcut                         yes   yes    yes    yes    yes       yes       -       -
Mesh/Cancel                               yes   yes    yes    -      yes       yes       -       -
Mesh/Explain                              yes   yes    yes    -      yes       yes       -       -
Mesh/Place                                -     yes    yes    -      -         yes       -       -
Mesh/Snapshot                             yes   yes    yes    -      yes       yes       -       -
Mesh/Profile                              -     yes    yes    -      -         yes       -       -
Mesh/Register                             -     yes    yes    -      -         yes       -       -
Mesh/RemoveFunction                       -     yes    yes    -      -         yes       -       -
Mesh/GetFunction                          yes   yes    yes    -      yes       yes       -       -
Mesh/WatchFunction                        yes   yes    yes    -      yes       yes       -       -
Mesh/Differentiate                        -     yes    yes    -      -         yes       -       -
Mesh/ListFunctions                        yes   yes    yes    -      yes       yes       -       -
Mesh/ListVariables                        yes   yes    yes    -      yes       yes       -       -
Mesh/ListWorkers                          yes   yes    yes    yes    yes       yes       -       -
Mesh/Load                                 -     yes    yes    -      -         yes       -       -
Mesh/Unload                               -     yes    yes    -      -         yes       -       -
Mesh/ListModels                           yes   yes    yes    -      yes       yes       -       -
Mesh/Save                                 -     yes    yes    -      -         yes       -       -
Mesh/Restore                              -     yes    yes    -      -         yes       -       -
Mesh/Join                                 -     -      -      -      -         -         yes     -
Mesh/Drain                                -     -      -      -      -         yes       -       -
Mesh/Backup                               -     -      -      -      -         yes       -       -
Monitor/GetStatus                         yes   yes    yes    yes    yes       yes       -       -
FrontEnds/Attach                          -     -      -      -      -         -         yes     -
FrontEnds/Forward                         -     -      -      -      -         -         yes     -
FrontEnds/GetMetrics                      -     -      -      -      -         -         yes     -
PredictionService/Predict                 yes   yes    yes    -      yes       yes       -       -
PredictionService/Classify                yes   yes    yes    -      yes       yes       -       -
PredictionService/Regress                 yes   yes    yes    -      yes       yes       -       -
PredictionService/MultiInference          yes   yes    yes    -      yes       yes       -       -
PredictionService/GetModelMetadata        yes   yes    yes    -      yes       yes       -       -
ModelService/GetModelStatus               yes   yes    yes    -      yes       yes       -       -
ModelService/HandleReloadConfigRequest    -     -      yes    -      -         yes       -       -
ServerReflection/ServerReflectionInfo     yes   yes    yes    yes    yes       yes       yes     -
Health/Check                              yes   yes    yes    yes    yes       yes       yes     yes
Health/List                               yes   yes    yes    yes    yes       yes       yes     yes
Health/Watch                              yes   yes    yes    yes    yes       yes       yes     yes
page:/                                    yes   yes    yes    yes    yes       yes       -       -
page:/status.css                          yes   yes    yes    yes    yes       yes       -       -
page:/favicon.ico                         yes   yes    yes    yes    yes       yes       -       -
page:/plan.svg                            yes   yes    yes    -      yes       yes       -       -
page:/metrics                             -     -      -      -      yes       yes       -       -
page:/healthz                             yes   yes    yes    yes    yes       yes       yes     yes
page:/readyz                              yes   yes    yes    yes    yes       yes       yes     yes
rest:                                     yes   yes    yes    -      yes       yes       -       -
rest:metadata                             yes   yes    yes    -      yes       yes       -       -
rest:predict                              yes   yes    yes    -      yes       yes       -       -
rest:classify                             yes   yes    yes    -      yes       yes       -       -
rest:regress                              yes   yes    yes    -      yes       yes       -       -
"""
COLUMNS, *_LINES = map(str.split, TABLE.strip().splitlines())
ROWS = {name: {column: cell == "yes" for column, cell in zip(COLUMNS, cells)} for name, *cells in _LINES}
TOKENS = {
    "call": ("call", "team"),
    "write": ("write", "team"),
    "admin": ("admin", "team"),
    "other": ("admin", "other"),
    "anywhere": ("call", "*"),
    "operator": ("admin",),
    "worker": ("worker",),
}
_OURS = [
    importlib.import_module(f"{v1.__name__}.{found.name}") for found in pkgutil.iter_modules(v1.__path__)
]
METHODS = {
    f"{service.name}/{method.name}": method
    for module in (*_OURS, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_OUTCOMES = {"UNAUTHENTICATED": "unknown", 401: "unknown", "PERMISSION_DENIED": "denied", 403: "denied"}
# What a request for something that does not exist may come to, once it is let in.
_LET_IN = {"OK", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNIMPLEMENTED", 200, 204, 404}


@pytest.fixture(scope="module")
def tokens(server):
    made = {column: server.new_token(column, *details) for column, details in TOKENS.items()}
    eventually(lambda: fetch(server.rest, "/v1/models/absent", made["worker"])[0] != 401)
    return {**made, "FNMESH_TOKEN": ROOT_TOKEN, "none": "", "wrong": "fnmesh_" + "0" * 64}


def expected(row):
    strangers = "allowed" if row["open"] else "unknown"
    by_role = {column: "allowed" if row[column] else "denied" for column in TOKENS}
    return {**by_role, "FNMESH_TOKEN": "allowed", "none": strangers, "wrong": strangers}


def outcome(code):
    return "allowed" if code in _LET_IN else _OUTCOMES.get(code, code)


def request_for(method, server):
    """Returns a request that gets as far as its namespace, and changes nothing that matters."""
    place, spec = str(server.files / "team/absent"), {"model_spec": {"name": "absent"}}
    fields = {
        "CallStream": {"call": {"namespace": "team", "function": "absent"}},
        "Load": {"request": {"namespace": "team", "source": place}},
        "Save": {"prefix": f"{place}/saved"},
        "Restore": {"prefix": place},
        "Cancel": {"call_id": "absent"},
        "Drain": {"worker": "/task:99"},
        "MultiInference": {"tasks": [{**spec, "method_name": "tensorflow/serving/regress"}]},
        "GetModelMetadata": {**spec, "metadata_field": ["signature_def"]},
        "HandleReloadConfigRequest": {"config": {"model_config_list": {}}},
        "ServerReflectionInfo": {"list_services": ""},
    }.get(method.name, {})
    if "namespace" in method.input_type.fields_by_name:
        fields["namespace"] = "team"
    return message_factory.GetMessageClass(method.input_type)(**fields).SerializeToString()


def send(channel, path, request, token):
    """Returns the code of the first answer."""
    metadata = [*rpc.credentials(token), ("fnmesh-namespace", "team")]
    call = channel.stream_stream(path)(iter([request]), PATIENCE, metadata)
    try:
        first = next(call, b"")
    except grpc.RpcError as failure:
        return failure.code().name
    finally:
        call.cancel()
    return rpc.from_failure(ServerFrame.FromString(first).failure).code.name if "CallStream" in path else "OK"


def test_the_table_lists_every_rpc_and_every_route():
    application = web._application(ServerSettings(), Guard(""), mock.Mock(), mock.Mock())
    pages = {f"page:{resource.canonical}" for resource in application.router.resources()}
    assert ROWS.keys() == {*METHODS, *pages, *(f"rest:{verb}" for verb in rest._RPCS)}


@pytest.mark.parametrize("name", METHODS)
def test_an_rpc_lets_in_the_tokens_that_the_table_says(name, server, tokens):
    method, service = METHODS[name], METHODS[name].containing_service
    paths = [f"/{service.full_name}/{method.name}"]
    if service.name in ("PredictionService", "ModelService"):
        paths.append(f"/tensorflow.serving.{name}")
    request = request_for(method, server)
    for address in [server.address] if service.name == "FrontEnds" else [server.address, server.serving]:
        with rpc.open_channel(address, None) as channel:
            for path in paths:
                found = {who: outcome(send(channel, path, request, token)) for who, token in tokens.items()}
                assert found == expected(ROWS[name]), (address, path)


@pytest.mark.parametrize("name", [name for name in ROWS if ":" in name])
def test_a_route_lets_in_the_tokens_that_the_table_says(name, server, tokens):
    port, _, own = name.partition(":")
    address, path, body = server.page, f"{own}?namespace=team", None
    if port == "rest":
        body = None if own in ("", "metadata") else {"instances": [1]}
        address, path = server.rest, "/v1/models/absent" + (own and (":" if body else "/") + own)
    found = {who: outcome(fetch(address, path, token, "team", body)[0]) for who, token in tokens.items()}
    assert found == expected(ROWS[name])


def test_an_rpc_that_has_no_rule_is_refused(server, tokens):
    with rpc.open_channel(server.address, None) as channel:
        assert send(channel, "/fnmesh.v1.Mesh/New", b"", tokens["operator"]) == "PERMISSION_DENIED"
