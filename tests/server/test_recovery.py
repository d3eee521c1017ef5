"""Without a state folder, a lost worker is an error that names it, and never a hang or a fresh value."""

import signal
import time

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh.transport import retries
from fnmesh_server import limits
from tests.faults.proxy import Proxy
from tests.server.functions import ONE, move_through_gate, register
from tests.server.support import FIRST, PATIENCE, SECOND, Server, await_workers, refused


def test_a_killed_worker_fails_its_calls_at_once_and_its_variables_are_lost(server, mesh, accounts, gate):
    call = accounts.bind(move_through_gate, b"")(gate.path)
    gate.await_arrivals()
    pid = server.signal_worker(mesh, 1)
    with refused("UNAVAILABLE", "died") as caught:
        call.result(5)
    assert caught.value.worker.endswith(SECOND)
    assert accounts.a.read() == 100
    with refused("DATA_LOSS", "--state"):
        accounts.b.read()

    await_workers(mesh, 2, replacing=pid)
    with refused("DATA_LOSS"):
        accounts.b.assign(1)
    accounts.b.delete()
    assert mesh.variable("b", 7, device=SECOND).read() == 7
    with refused("NOT_FOUND"):
        accounts.b.read()


def test_a_lost_shard_loses_its_variable(server, mesh):
    table = mesh.variable("table", np.arange(4), [FIRST, SECOND], shards=2)
    await_workers(mesh, 2, replacing=server.signal_worker(mesh, 1))
    for use in (table.read, lambda: table.read_rows([0])):
        with refused("DATA_LOSS", "'table' was lost"):
            use()
    table.delete()
    assert mesh.variable("table", np.arange(4), shards=2).read_rows([3]) == [3]


@pytest.mark.long
def test_a_frozen_worker_counts_as_dead_and_a_busy_one_does_not(server, mesh, accounts):
    def hog(seconds):
        with fnmesh.device(FIRST):
            return op.TestHog(seconds)

    seconds = limits.SILENCE_SECONDS + 3
    busy = register(mesh, hog, ONE).submit(seconds)
    pid = server.signal_worker(mesh, 1, signal.SIGSTOP)
    frozen_at = time.monotonic()
    with refused("UNAVAILABLE", "stopped responding"):
        accounts.b.read()
    assert time.monotonic() - frozen_at < 15
    assert busy.result(PATIENCE) == [seconds]
    assert accounts.a.read() == 100
    await_workers(mesh, 2, replacing=pid)


def test_removing_a_function_does_not_harm_a_call_whose_arguments_are_on_their_way(server, mesh, accounts):
    def total(x):
        with fnmesh.device(SECOND):
            return op.Sum(x, 0)

    ones = np.ones(8 << 20, np.int32)
    function = register(mesh, total, ones)
    function(ones[:1])
    server.signal_worker(mesh, 1, signal.SIGSTOP)
    try:
        call = function.submit(ones)
        # Large calls share a stream, so the first has been dispatched once the second is answered.
        mesh.variable("after", ones[: 1 << 19], device=FIRST).delete()
        function.remove()
    finally:
        server.signal_worker(mesh, 1, signal.SIGCONT)
    assert call.result(PATIENCE) == [len(ones)]
    assert accounts.read() == (100, 0)


@pytest.mark.parametrize("limit", ["RECONNECT_SECONDS", "RESEND_SECONDS"])
def test_short_outages_do_not_add_up_but_have_an_end(server, mesh, accounts, gate, monkeypatch, limit):
    name = register(mesh, move_through_gate, accounts.a, accounts.b, b"").name
    monkeypatch.setattr(retries, limit, 1)
    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address, namespace=mesh.namespace) as distant:
        call = distant.submit(name, accounts.a, accounts.b, gate.path)
        gate.await_arrivals()
        proxy.cut()
        gate.await_arrivals(2)
        time.sleep(1.1)
        proxy.cut()
        if limit == "RESEND_SECONDS":
            with refused("UNAVAILABLE"):
                call.result(PATIENCE)
        else:
            gate.open()
            assert call.result(PATIENCE) == [1]


def test_after_the_coordinator_restarts_an_old_handle_is_not_found():
    with Server(workers=1) as server, server.connect() as mesh:
        old = mesh.variable("v", 1)
        server.restart()
        assert not mesh.variables
        mesh.variable("v", 2)
        with refused("NOT_FOUND"):
            old.read()
