"""Calls skip gRPC by the call socket, from the coordinator's machine or another, and keep every promise."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fnmesh
from fnmesh.steps import run_blocking
from fnmesh.transport import session
from fnmesh.transport.socket_stream import SocketStream
from fnmesh_protos.transport import call_socket
from fnmesh_protos.v1.mesh_pb2 import CallRequest, ClientFrame, OpenShortcutRequest, ServerFrame
from tests.faults.proxy import Proxy
from tests.server.functions import Accounts, move, move_through_gate, register
from tests.server.support import PATIENCE, Server, on_call_socket, refused


@pytest.fixture(params=["same machine", "another"])
def near(request, mesh):
    return on_call_socket(mesh, is_local=request.param == "same machine")


@pytest.mark.parametrize("size", [0, 100, 70_000, 500_000, 3_000_000])
def test_tensors_of_every_size_go_there_and_back(near, size):
    value = np.random.default_rng(size).integers(0, 255, size, np.uint8)
    words = np.array([value.tobytes(), b""], object)
    for got, sent in zip(near.run_op("IdentityN", [value, words, value[::2]]), [value, words, value[::2]]):
        np.testing.assert_array_equal(got, sent)
    with refused("INVALID_ARGUMENT"):
        near.run_op("Reshape", value, [7])
    assert near.transport.endpoints.current()


@pytest.mark.parametrize(("near", "stalls"), [("same machine", False), ("another", True)], indirect=["near"])
def test_a_long_call_takes_effect_once_even_if_the_coordinator_stalls(server, near, accounts, gate, stalls):
    def hold_up():
        gate.await_arrivals()
        server.process.send_signal(signal.SIGSTOP if stalls else signal.SIGCONT)
        time.sleep(2.5)
        server.process.send_signal(signal.SIGCONT)
        gate.open()

    function = register(near, move_through_gate, accounts.a, accounts.b, gate.path)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(hold_up)
        assert function(accounts.a, accounts.b, gate.path) == [1]
    assert (accounts.read(), gate.arrivals) == ((99, 1), 1)


def test_a_long_call_is_answered_through_a_shutdown(gate):
    with Server() as server, server.connect() as mesh, ThreadPoolExecutor(1) as thread:
        accounts = Accounts(mesh)
        on_call_socket(mesh)
        function = register(mesh, move_through_gate, accounts.a, accounts.b, gate.path)
        call = thread.submit(function, accounts.a, accounts.b, gate.path)
        gate.await_arrivals()
        server.process.terminate()
        time.sleep(2.5)
        gate.open()
        assert call.result(30) == [1]


def test_it_does_not_overtake_what_was_submitted(near, accounts):
    submit = accounts.bind(move, np.int64(0))
    for step in range(1, 50):
        submit(1)
        assert accounts.b.read() == step


def test_submitted_calls_keep_their_order_and_take_effect_once_although_the_socket_breaks(near, accounts):
    submit = accounts.bind(move, np.int64(0))
    futures = [submit(1) for _ in range(50)]
    stream = near.transport._small._newest
    assert isinstance(stream, SocketStream)
    futures[10].result()
    stream.interrupt()
    futures += [submit(1) for _ in range(50)]
    assert [future.result()[0] for future in futures] == list(range(1, 101))


def test_a_client_behind_a_proxy_stays_behind_it(server):
    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address) as mesh:
        run_blocking(mesh.transport.endpoints._search(0))
        assert mesh.transport.endpoints.current() is None


def answer_to(name, *parts):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(call_socket.address_of(name))
        connection.sendall(b"".join(parts))
        try:
            return connection.recv(1 << 16)
        except ConnectionResetError:
            return b""


def test_it_needs_the_secret_and_survives_bad_frames(mesh):
    endpoint = mesh.transport.request("OpenShortcut", OpenShortcutRequest())
    frame = ClientFrame(call=CallRequest(function="absent")).SerializeToString()
    assert answer_to(endpoint.name, bytes(32), call_socket.LENGTH.pack(len(frame)), frame) == b""
    for raw, problem in ((frame, "absent"), (b"\xff" * 9, "not a fnmesh.v1.ClientFrame")):
        answer = answer_to(endpoint.name, endpoint.secret, call_socket.LENGTH.pack(len(raw)), raw)
        assert problem in ServerFrame.FromString(answer[call_socket.LENGTH.size :]).failure.message


def test_it_refuses_a_tensor_that_is_declared_and_never_sent(mesh):
    endpoint = mesh.transport.request("OpenShortcut", OpenShortcutRequest())
    declared = {"chunked": {"dtype": "DT_FLOAT", "shape": [1000], "size": 4000}}
    call = CallRequest(namespace=mesh.namespace, create_variable={"name": "v"}, args=[declared])
    raw = ClientFrame(call=call).SerializeToString()
    answer = answer_to(endpoint.name, endpoint.secret, call_socket.LENGTH.pack(len(raw)), raw)
    assert "takes no chunks" in ServerFrame.FromString(answer[call_socket.LENGTH.size :]).failure.message
    assert not mesh.variables


@pytest.mark.parametrize("is_local", [True, False])
def test_no_call_overtakes_a_larger_one_that_its_thread_submitted(mesh, is_local):
    client, large = on_call_socket(mesh, is_local), np.ones(1 << 22, np.int64)
    digits = client.variable("digits", np.int64(0))
    append = fnmesh.trace(lambda v, x: v.assign(v * 10 + fnmesh.op.Max(x, [0])))
    big, small = (client.register(append.build(digits, x).library) for x in (large, large[:1]))
    for digit in range(1, 8, 2):
        big.submit(digits, large * digit)
        small.submit(digits, large[:1] * (digit + 1))
    big.submit(digits, large * 9)
    assert digits.read() == 123456789


@pytest.mark.parametrize("near", ["another"], indirect=True)
def test_a_submitted_call_times_out_although_the_coordinator_has_stalled(server, near, accounts):
    submit = accounts.bind(move, np.int64(0))
    server.process.send_signal(signal.SIGSTOP)
    try:
        patient, hurried = submit(1), submit(1, timeout=0.01)
        with refused("DEADLINE_EXCEEDED", "may or may not"):
            hurried.result(PATIENCE)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert patient.result() == [1]


def test_a_call_times_out_although_its_results_keep_trickling_in(mesh, monkeypatch):
    monkeypatch.setattr(session, "DEADLINE_GRACE_SECONDS", 0)
    endpoints = on_call_socket(mesh, is_local=False).transport.endpoints
    mesh.run_op("Fill", [1 << 20], 1)
    with Proxy(endpoints.current().shortcut.call_port) as proxy:
        endpoints._found, proxy.pause = endpoints.current()._replace(address=proxy.address), 0.1
        with refused("DEADLINE_EXCEEDED"):
            mesh.run_op("Fill", [1 << 20], 1, timeout=0.6)


def test_a_call_that_has_timed_out_reads_its_argument_no_more(server, mesh):
    client, value = on_call_socket(mesh, is_local=False), np.ones(1 << 23, np.float32)
    variable = client.variable("variable", 0 * value)
    rest = client.register(fnmesh.trace(lambda x: -x).build(np.int32(0)).library)
    server.process.send_signal(signal.SIGSTOP)
    try:
        rest.submit(0)  # so that the next call goes on a stream
        with refused("DEADLINE_EXCEEDED"):
            variable.assign(value, timeout=0.5)
        value[:] = 2
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert np.unique(variable.read()).tolist() in ([0], [1])
