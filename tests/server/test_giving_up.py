"""A client gives up a coordinator that will never answer, and a connection that nobody uses any more."""

import gc
import signal
import socket
import threading
import weakref

import numpy as np
import psutil

import fnmesh
from fnmesh.handles.requests import all_results, call_request
from fnmesh.transport import channels, retries
from fnmesh.transport.endpoints import Endpoints
from fnmesh_protos.transport import rpc
from tests.server.functions import Accounts, move_through_gate, register
from tests.server.support import PATIENCE, Server, eventually, on_call_socket, refused


def test_a_coordinator_that_freezes_as_it_shuts_down_is_given_up(gate, monkeypatch):
    # This stands for a system whose kernel does not end a TCP connection that takes no more bytes.
    monkeypatch.delattr(socket, "TCP_USER_TIMEOUT")
    options = dict(rpc._CLIENT_OPTIONS) | {"grpc.keepalive_timeout_ms": 600_000}
    monkeypatch.setattr(rpc, "_CLIENT_OPTIONS", list(options.items()))
    monkeypatch.setattr(channels, "_UNREACHED_SECONDS", 3)
    monkeypatch.setattr(retries, "RECONNECT_SECONDS", 0.1)
    monkeypatch.setattr(Endpoints, "current", lambda _: None)
    with Server() as server, server.connect() as mesh:
        accounts = Accounts(mesh)
        function = register(mesh, move_through_gate, accounts.a, accounts.b, gate.path)
        negate = mesh.register(fnmesh.trace(lambda x: -x).build(large := np.ones(1 << 23, np.int32)).library)
        running = function.submit(accounts.a, accounts.b, gate.path)
        gate.await_arrivals()
        server.process.terminate()
        eventually(lambda: not is_listening(server))
        server.process.send_signal(signal.SIGSTOP)
        for call in (negate.submit(large), running):
            with refused("UNAVAILABLE"):
                call.result(PATIENCE)
        gate.open()


def is_listening(server):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", server.port))


def test_a_dropped_mesh_finishes_its_calls_and_then_frees_its_threads_and_sockets(
    server, mesh, accounts, gate
):
    def in_use():
        gc.collect()
        return {*threading.enumerate(), *(own.fd for own in psutil.Process().net_connections("all"))}

    function = register(on_call_socket(mesh), move_through_gate, accounts.a, accounts.b, gate.path)
    before, addresses = in_use(), f"{server.address},localhost:{server.port}"
    other = on_call_socket(fnmesh.connect(addresses, namespace=mesh.namespace))
    request = call_request(other.transport, function.name)
    running = other.transport.submit(request, [accounts.a, accounts.b, gate.path], all_results, None)
    dropped = weakref.ref(other)
    del other
    eventually(lambda: in_use() and dropped() is None)
    gate.open()
    assert running.result(PATIENCE) == [1]
    del running
    eventually(lambda: in_use() <= before)
