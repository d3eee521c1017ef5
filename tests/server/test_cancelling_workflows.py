"""Cancel tells the truth about a restore, a save or a drain too, and a cancelled task stops its own."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fnmesh
from fnmesh_protos.v1 import mesh_pb2 as pb
from tests.server.functions import move, move_through_gate, register
from tests.server.support import PATIENCE, Server, eventually, refused


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        "--allow", tmp_path_factory.getbasetemp(), "--state", tmp_path_factory.mktemp("state")
    ) as server:
        yield server


@pytest.fixture
def prefix(mesh, accounts, tmp_path):
    """A checkpoint of the accounts at (100, 0)."""
    mesh.save(tmp_path / "saved")
    return str(tmp_path / "saved")


def memory_used(mesh):
    return sum(worker.memory_used for worker in mesh.workers())


@pytest.mark.parametrize("method", ["Restore", "Save", "Drain"])
def test_a_cancelled_workflow_has_no_effect(mesh, accounts, gate, prefix, method, tmp_path):
    before = memory_used(mesh)
    holding = accounts.bind(move_through_gate, b"")(gate.path)
    gate.await_arrivals()
    namespace = "" if method == "Drain" else mesh.namespace
    request = {
        "Restore": pb.CheckpointRequest(namespace=namespace, prefix=prefix),
        "Save": pb.CheckpointRequest(namespace=namespace, prefix=f"{prefix}-new"),
        "Drain": pb.DrainRequest(worker="/task:1"),
    }[method]
    request.call_id = f"{mesh.namespace}-workflow"
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(mesh.transport.request, method, request)
        eventually(lambda: method == "Save" or memory_used(mesh) > before or mesh.workers()[1].draining)
        assert mesh.transport.cancel(request.call_id, namespace)
        with refused("CANCELLED"):
            running.result(PATIENCE)
    gate.open()
    assert holding.result(PATIENCE) == [1]
    eventually(lambda: memory_used(mesh) == before)
    assert (accounts.read(), list(tmp_path.glob("saved-new*"))) == ((99, 1), [])
    assert [worker.draining for worker in mesh.workers()] == [False, False]


def test_cancel_says_truly_whether_a_restore_had_an_effect(mesh, accounts, prefix):
    transfer, verdicts = accounts.bind(move, np.int64(0)), set()
    with ThreadPoolExecutor(1) as thread:
        for step in range(1000):
            transfer(1).result()
            before = accounts.read()
            request = pb.CheckpointRequest(namespace=mesh.namespace, call_id=f"restore-{step}", prefix=prefix)
            running = thread.submit(mesh.transport.request, "Restore", request)
            with contextlib.suppress(TimeoutError):
                running.exception(step % 20 / 1000)
            verdicts.add(cancelled := mesh.transport.cancel(request.call_id))
            assert (running.exception(PATIENCE) is not None) == cancelled
            assert accounts.read() == (before if cancelled else (100, 0))
            if step >= 40 and len(verdicts) == 2:
                break
    assert len(verdicts) == 2


@pytest.mark.parametrize("kind", ["restore", "call", "submit"])
def test_cancelling_a_task_cancels_what_it_awaits(server, mesh, accounts, gate, prefix, kind):
    holding = accounts.bind(move_through_gate, b"")(gate.path)
    gate.await_arrivals()
    name = register(mesh, move, accounts.a, accounts.b, np.int64(0)).name

    async def give_up():
        async with fnmesh.aio.connect(server.address, namespace=mesh.namespace) as client:
            args = [prefix] if kind == "restore" else [name, accounts.a, accounts.b, 5]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(getattr(client, kind)(*args), 0.5)
            await asyncio.sleep(0.5 * (kind == "submit"))  # nothing waits for a future's cancellation
            gate.open()
            assert await (await client.variables)["a"].read() == 99

    asyncio.run(give_up())
    assert (holding.result(PATIENCE), accounts.read()) == ([1], (99, 1))
