"""Whatever ends a call early stops its work on every worker, and undoes it."""

import asyncio
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh.transport import base
from tests.server.functions import ONE, add, move, move_through_gate, register, spin_on_each, spin_together
from tests.server.support import FIRST, PATIENCE, SECOND, environment, eventually, long_test, refused

# The promise is a second. It is counted in a worker's processor time, which a busy machine does not stretch.
STOP_SECONDS = 1
CLIENT = """
import sys, fnmesh
mesh = fnmesh.connect(sys.argv[1], namespace=sys.argv[2])
try:
    mesh.call(sys.argv[3], mesh.variables["a"], mesh.variables["b"])
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()
"""

endless = pytest.mark.parametrize("spin", [spin_on_each, spin_together])


def cpu_seconds(workers):
    return np.array([sum(worker.cpu_times()[:2]) for worker in workers])


def await_spinning(server):
    """Longer than compiling takes, so that the loops themselves are running."""
    workers = server.workers()
    before = cpu_seconds(workers)
    eventually(lambda: (cpu_seconds(workers) - before).min() > 0.6)


def await_rest(server):
    """Asserts that the workers stop within the promised time from now."""

    def is_resting():
        before = cpu_seconds(workers)
        time.sleep(0.5)
        return (cpu_seconds(workers) - before).max() < 0.015

    workers = server.workers()
    start = cpu_seconds(workers)
    eventually(is_resting)
    assert (cpu_seconds(workers) - start).max() < STOP_SECONDS


@endless
def test_cancel_stops_an_endless_loop_that_stalls_no_other_call(server, mesh, accounts, spin):
    others = [mesh.variable(f"other{i}", ONE, device=device) for i, device in enumerate((FIRST, SECOND))]
    call = accounts.bind(spin)()
    await_spinning(server)
    for other in others:
        assert register(mesh, add, other, ONE)(other, 2, timeout=PATIENCE) == [3]
    assert call.cancel()
    assert call.cancelled()
    await_rest(server)
    assert accounts.read() == (100, 0)


@endless
def test_a_deadline_stops_an_endless_loop(server, accounts, spin):
    with refused("DEADLINE_EXCEEDED", "had no effect"):
        accounts.bind(spin)(timeout=1.5).result(PATIENCE)
    await_rest(server)
    assert accounts.read() == (100, 0)


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=long_test)]
)
def test_ctrl_c_or_a_vanished_client_stops_its_call(server, mesh, accounts, ending):
    name = register(mesh, spin_on_each, accounts.a, accounts.b).name
    with subprocess.Popen(
        [sys.executable, "-c", CLIENT, server.address, mesh.namespace, name],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as client:
        try:
            await_spinning(server)
            client.send_signal(ending)
            if ending == signal.SIGINT:
                assert client.stdout.readline() == b"interrupted\n"
            if ending == signal.SIGSTOP:
                # A frozen client closes nothing, so only unanswered pings give it away.
                assert accounts.a.read(timeout=25) == 100
            await_rest(server)
            assert accounts.read() == (100, 0)
        finally:
            client.kill()


def test_calls_that_expire_or_are_cancelled_in_the_queue_never_start(accounts, gate):
    gated = accounts.bind(move_through_gate, b"")
    first = gated(gate.path)
    gate.await_arrivals()
    cancelled, expired, last = gated(gate.path), gated(gate.path, timeout=0.2), gated(gate.path)
    assert cancelled.cancel()
    with refused("DEADLINE_EXCEEDED"):
        expired.result(PATIENCE)
    gate.open()
    assert (first.result(PATIENCE), last.result(PATIENCE)) == ([1], [2])
    with refused("DEADLINE_EXCEEDED"):
        gated(gate.path, timeout=0).result(PATIENCE)
    assert gate.arrivals == 2


def test_cancel_says_truly_whether_the_call_had_an_effect(accounts):
    transfer = accounts.bind(move, ONE)
    assert transfer(0).result() == [0]
    applied, cancelled, delay = 0, 0, 1e-4
    while min(applied, cancelled) < 30:
        assert applied + cancelled < 2000, "one side always wins the race"
        call = transfer(1)
        time.sleep(delay)
        # The delay homes in on the moment of the commit.
        if call.cancel():
            cancelled, delay = cancelled + 1, delay * 1.3
        else:
            applied, delay = applied + 1, max(delay / 1.3, 1e-6)
            assert call.result(PATIENCE) == [applied]
    assert accounts.read() == (100 - applied, applied)


def test_a_call_with_the_id_of_another_joins_it_and_then_gets_its_outcome(accounts, gate):
    gated = accounts.bind(move_through_gate, b"")
    calls = [gated(gate.path, call_id="once") for _ in range(2)]
    gate.await_arrivals()
    gate.open()
    assert [call.result(PATIENCE) for call in calls] == [[1], [1]]
    assert gated(gate.path, call_id="once").result() == [1]
    assert (gate.arrivals, accounts.read()) == (1, (99, 1))


def test_a_long_compile_does_not_stall_other_calls(mesh, accounts):
    def deep(x):
        with fnmesh.device(FIRST):
            for step in range(400):
                x = op.Tanh(x @ x + float(step))
        return x

    x = np.zeros((256, 256), np.float32)
    compiling = register(mesh, deep, x).submit(x)
    began = last = time.monotonic()
    longest_wait = 0
    while not compiling.done() and last < began + PATIENCE:
        assert accounts.a.read() == 100
        longest_wait, last = max(longest_wait, time.monotonic() - last), time.monotonic()
    np.testing.assert_allclose(compiling.result(0)[0], 1, rtol=1e-5)
    assert longest_wait < (last - began) / 3


def test_whoever_cancels_goes_on_while_the_coordinator_is_frozen(server, mesh, accounts, gate, monkeypatch):
    monkeypatch.setattr(base, "CANCEL_PATIENCE_SECONDS", 0.1)
    function = register(mesh, move_through_gate, accounts.a, accounts.b, gate.path)

    async def cancel_all():
        async with fnmesh.aio.connect(server.address, namespace=mesh.namespace) as client:
            running = client.blocking.submit(function, accounts.a, accounts.b, gate.path)
            gate.await_arrivals()
            server.process.send_signal(signal.SIGSTOP)
            try:
                for request in (
                    client.register(fnmesh.trace(add).build(accounts.a, ONE).library),
                    client.call("f"),
                ):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(request, 0.05)
                assert not running.cancel()
            finally:
                server.process.send_signal(signal.SIGCONT)
            # Had they waited for gRPC to give up, the connection would be gone, and the call be run again.
            await asyncio.to_thread(eventually, running.done)
            assert running.cancelled()

    asyncio.run(cancel_all())
    assert (accounts.read(), gate.arrivals) == ((100, 0), 1)
