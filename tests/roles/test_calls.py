"""A call is judged by what it writes, and what it makes belongs to its token."""

import os

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_protos.v1.serving_pb2 import ReloadConfigRequest
from fnmesh_protos.v1.status_pb2 import GetStatusRequest
from tests.models.support import X
from tests.roles.support import ROOT_TOKEN, Guarded, fetch, wait_at
from tests.server.functions import ONE, add, register
from tests.server.support import (
    PLUGIN,
    Command,
    await_workers,
    eventually,
    free_port,
    long_test,
    refused,
    run_to_end,
)


def peek(variable):
    return variable.read() + ONE


def add_through_gate(variable, gate):
    variable.assign_add(op.TestGate(ONE, gate))


def add_in_a_loop(variable, times):
    def body(i):
        variable.assign_add(ONE)
        return (i + ONE,)

    return fnmesh.while_loop(lambda i: i < times, body, (np.int64(0),))


def add_by_name():
    op.AssignAddVariableOp(op.VarHandleOp(dtype=np.int64, shape=[], shared_name="total"), ONE)


def on_the_call_socket(mesh, variable):
    """Has the mesh's blocking calls take the call socket from now on."""
    eventually(lambda: variable.read() is None or mesh.transport._sockets._idle)


def blocking(mesh, *args, **options):
    return mesh.call(*args, **options)


def on_a_stream(mesh, *args, **options):
    return mesh.submit(*args, **options).result()


@pytest.mark.parametrize("call", [blocking, on_a_stream])
def test_the_role_call_runs_only_what_writes_nothing(server, connect, call):
    writer, caller = connect("write"), connect("call")
    total = writer.variable("total", ONE)
    writes = [
        (register(writer, add, total, ONE), total, 1),
        (register(writer, add_in_a_loop, total, ONE), total, 0),
        (register(writer, add_by_name),),
    ]
    reads, seen = register(writer, peek, total), caller.variables["total"]
    on_the_call_socket(caller, seen)
    for _ in ("before the function is planned", "and after"):
        for function, *args in writes:
            with refused("PERMISSION_DENIED", f"{caller.name}.*writes 'total'"):
                call(caller, function.name, *args)
    assert call(caller, reads.name, seen) == [2]
    assert caller.run_op("Neg", 1.0) == [-1]
    for change in (
        lambda: caller.run_op("AssignVariableOp", seen, ONE),
        lambda: seen.assign(np.int64(5)),
        seen.delete,
        lambda: caller.variable("new", ONE),
    ):
        with refused("PERMISSION_DENIED", caller.name):
            change()
    assert [(name, rows) for name, _, rows in caller.snapshot([seen])] == [("total", 1)]
    assert call(writer, *writes[0]) == [2]
    assert not server.logged(message="changed", token=caller.name)
    refusals = {record["action"] for record in server.logged(message="refused", token=caller.name)}
    assert refusals == {"CallFunction", "AssignVariable", "DeleteVariable", "CreateVariable"}


def test_a_call_that_waits_for_another_is_judged_by_its_own_token(connect, gate):
    writer, caller = connect("write"), connect("call")
    total = writer.variable("total", ONE)
    waiting, adding = register(writer, wait_at, gate.path).name, register(writer, add_by_name).name
    first = caller.submit(waiting, gate.path, call_id="first")
    gate.await_arrivals()
    follower = pb.ClientFrame(call={"namespace": caller.namespace, "function": adding}, after_call_id="first")
    read = pb.ClientFrame(tag=1, call={"namespace": caller.namespace, "read_variable": {"name": "total"}})
    answers = caller.transport.open("CallStream", iter([follower, read]))
    assert next(answers).tag == 1  # so the follower is waiting
    gate.open()
    first.result()
    assert rpc.from_failure(next(answers).failure).code.name == "PERMISSION_DENIED"
    assert total.read() == 1


def test_the_call_socket_keeps_a_token_to_its_namespaces(connect):
    mesh, other = connect("write"), connect("write", "elsewhere")
    other.variable("secret", ONE)
    on_the_call_socket(mesh, mesh.variable("own", ONE))
    mesh.transport.connection.namespace = "elsewhere"
    request = pb.CallRequest(namespace="elsewhere", read_variable={"name": "secret"})
    with refused("PERMISSION_DENIED", "not for the namespace 'elsewhere'"):
        mesh.transport.call(request, [], lambda *answer: answer, None)


def test_a_call_id_belongs_to_its_token(connect, gate):
    first, second = connect("write"), connect("write")
    total = first.variable("total", np.int64(0))
    adding, slowly = register(first, add, total, ONE), register(first, add_through_gate, total, gate.path)
    for _ in range(2):
        assert first.call(adding.name, total, 1, call_id="same") == [1]
        assert second.call(adding.name, total, 10, call_id="same") == [11]
    running = slowly.submit(total, gate.path, call_id="slow")
    gate.await_arrivals()
    second.transport.cancel("slow")
    gate.open()
    running.result()
    assert total.read() == 12


def test_a_remote_tensor_belongs_to_its_token(server, connect):
    owner, other = connect("call"), connect("write")
    total = other.variable("total", ONE)
    adding = register(other, add, total, ONE)
    (kept,) = owner.call(register(other, peek, total).name, total, keep=True)
    for use in (lambda: other.read(kept), lambda: adding(total, kept), lambda: total.assign(kept)):
        with refused("PERMISSION_DENIED", "remote tensor"):
            use()
    notice = {"namespace": owner.namespace, "client_id": owner.transport.connection.client_id}
    frame = pb.ClientFrame(notice={**notice, "dropped_tensors": [kept.id]})
    assert not list(other.transport.open("CallStream", iter([frame])))
    with server.connect(token=owner.token, namespace=owner.namespace) as same_token:
        assert same_token.read(kept) == 2
    held = owner.workers()[0].memory_used
    kept.free()
    eventually(lambda: owner.workers()[0].memory_used < held)


def test_revoking_a_token_stops_its_calls(server, connect, gate):
    leaving, staying = connect("write"), connect("write")
    total = leaving.variable("total", ONE)
    idle = server.connect(token=leaving.token, namespace=leaving.namespace)
    on_the_call_socket(idle, on_socket := idle.variables["total"])
    running = register(leaving, add_through_gate, total, gate.path).submit(total, gate.path)
    gate.await_arrivals()
    server.edit("token", "revoke", leaving.name)
    for wait in (running.result, on_socket.read):
        with refused("UNAUTHENTICATED", f"{leaving.name}' has been revoked"):
            wait()
    idle.close()
    assert staying.variables["total"].read() == 1
    eventually(lambda: fetch(server.rest, "/v1/models/absent", leaving.token, leaving.namespace)[0] == 401)
    assert fetch(server.page, "/", leaving.token)[0] == 401
    assert server.logged(message="token removed", subject=leaving.name)
    assert server.logged(message="refused", token=leaving.name, code="UNAUTHENTICATED")


def test_a_damaged_file_leaves_the_tokens_as_they_were(server, connect):
    mesh, whole = connect("call"), server.file.read_text()
    server.file.write_text(whole[:-9])
    try:
        eventually(lambda: any("stay as they were" in x["message"] for x in server.logged(level="error")))
        assert mesh.workers()
    finally:
        server.file.write_text(whole)


def test_changes_are_logged_with_the_name_of_the_token(server, connect):
    mesh = connect("write")
    total = mesh.variable("total", ONE)
    adding, reads = register(mesh, add, total, ONE), register(mesh, peek, total)
    for _ in range(30):
        adding(total, 1)
        reads(total)
    adding.remove()

    def changes():
        records = server.logged(message="changed", token=mesh.name, namespace=mesh.namespace)
        return [(x["action"], x["subject"]) for x in records for _ in range(x.get("times", 1))]

    once = [("CreateVariable", "total"), ("Register", adding.name), ("Register", reads.name)]
    wanted = [*once, ("Remove", adding.name), *[("CallFunction", adding.name)] * 30]
    eventually(lambda: sorted(changes()) == sorted(wanted))
    assert mesh.token not in str(server.logged())


def test_the_status_shows_only_the_namespaces_of_the_token(server, connect):
    mesh, other = connect("write"), connect("write", "hidden-space")
    mesh.variable("shown-variable", ONE)
    other.variable("hidden-variable", ONE)
    with refused("NOT_FOUND"):
        other.call("hidden-function")
    page, status = (
        fetch(server.page, "/", mesh.token)[1],
        mesh.transport.request("GetStatus", GetStatusRequest()),
    )
    assert ("shown-variable" in page, "hidden-" in page, "hidden-" in str(status)) == (True, False, False)
    assert status.variables == 1
    assert "hidden-function" in fetch(server.page, "/", ROOT_TOKEN)[1]


def test_a_token_uses_only_the_folders_of_its_namespace(server, connect):
    mesh, other = connect("admin"), connect("write", "neighbour")
    other.variable("secret", ONE)
    theirs = server.files / "neighbour/saved"
    other.save(theirs)
    config = {"model_config_list": {"config": [{"name": "model", "base_path": os.fspath(theirs.parent)}]}}
    for prefix in (
        theirs,
        server.files / mesh.namespace,
        f"{server.files}/{mesh.namespace}/../neighbour/saved",
    ):
        for use in (mesh.save, mesh.restore):
            with refused("PERMISSION_DENIED", f"PREFIX/{mesh.namespace}"):
                use(prefix)
    with refused("PERMISSION_DENIED", f"PREFIX/{mesh.namespace}"):
        mesh.load(theirs.parent.as_uri())
    assert reload_config(server.serving, mesh, config) == "PERMISSION_DENIED"
    assert other.restore(theirs) == ["secret"]


def reload_config(address, mesh, config):
    def code():
        with rpc.open_channel(address, None) as channel:
            method = channel.unary_unary("/tensorflow.serving.ModelService/HandleReloadConfigRequest")
            metadata = [*rpc.credentials(mesh.token), ("fnmesh-namespace", mesh.namespace)]
            return (
                method.future(ReloadConfigRequest(config=config).SerializeToString(), metadata=metadata)
                .code()
                .name
            )

    return eventually(lambda: (found := code()) != "UNAUTHENTICATED" and found)


def test_a_signature_that_writes_needs_the_role_on_every_path(server, connect, counting_model):
    writer, caller = connect("write"), connect("call")
    writer.load(counting_model, name="model")

    def predict(mesh, **body):
        return fetch(server.rest, "/v1/models/model:predict", mesh.token, mesh.namespace, body)

    assert predict(caller, inputs=X.tolist())[0] == 200
    status, text = predict(caller, signature_name="count", inputs={})
    assert (status, caller.name in text) == (403, True)
    with refused("PERMISSION_DENIED", caller.name):
        caller.models["model"].signatures["count"]()
    with refused("PERMISSION_DENIED", caller.name):
        caller.models["model"].unload()
    assert predict(writer, signature_name="count", inputs={}) == (200, '{"outputs":1}\n')
    assert server.logged(message="changed", token=writer.name, action="CallSignature", subject="model/count")


@long_test
def test_only_a_workers_token_joins_a_worker_or_a_front_end(tmp_path):
    with Guarded(tmp_path, workers=0) as server:
        admin, worker = server.new_token("admin", "admin"), server.new_token("machine", "worker")
        address = f"127.0.0.1:{free_port()}"
        joins = [("worker", *PLUGIN), ("front-end", "--rest", address)]
        for join in joins:
            ended = run_to_end(*join, "--join", server.address, token=admin)
            assert (ended.returncode, "needs worker" in ended.stderr) == (1, True)
        with (
            Command(*joins[0], "--join", server.address, token=worker),
            Command(*joins[1], "--join", server.address, token=worker) as front_end,
            server.connect(token=admin) as mesh,
        ):
            await_workers(mesh, 1)
            assert server.logged(message="changed", token="machine", action="Join")
            front_end.process.stdout.readline()
            statuses = [fetch(address, "/v1/models/absent", token)[0] for token in (admin, worker, "")]
            assert statuses == [404, 403, 401]
            server.edit("token", "revoke", "machine")
            assert front_end.process.wait() == 1


@long_test
def test_a_call_id_keeps_its_owner_across_a_restart(tmp_path):
    with Guarded(tmp_path, "--state", tmp_path / "state") as server:
        tokens = [server.new_token(name, "write") for name in ("first-writer", "second-writer")]
        with server.connect() as mesh:
            total = mesh.variable("total", np.int64(0))
            adding = register(mesh, add, total, ONE).name
        for _ in range(2):
            for count, token in enumerate([*tokens, ROOT_TOKEN], 1):
                with server.connect(token=token) as mesh:
                    assert mesh.call(adding, mesh.variables["total"], 1, call_id="same") == [count]
            server.process.terminate()
            server.process.wait()
            server.restart()
