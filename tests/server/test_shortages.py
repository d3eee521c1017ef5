"""A coordinator that is short of memory or descriptors, or a client that stalls, harms no other call."""

import asyncio
import contextlib
import queue
import resource
import time

import grpc
import numpy as np
import psutil
import pytest

import fnmesh
from fnmesh_protos import dtypes
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_protos.v1.status_pb2 import GetStatusRequest
from fnmesh_server import limits, process
from fnmesh_server.cluster.links import ResultBudget
from tests.server.support import PATIENCE, Server, eventually, long_test, refused

STATUS = GetStatusRequest()


@contextlib.contextmanager
def private_mesh_and_coordinator():
    with fnmesh.local(workers=1) as mesh:
        yield mesh, psutil.Process(mesh.workers()[0].pid).parent()


@pytest.mark.parametrize("mebibytes", [200, 300], ids=["shared", "chunked"])
def test_a_result_that_does_not_fit_fails_only_its_call(mebibytes):
    with private_mesh_and_coordinator() as (mesh, coordinator):
        (before,), bystander = mesh.workers(), mesh.variable("bystander", 7)
        assert mesh.run_op("Fill", [1 << 20], 1.0)[0].all()
        coordinator.rlimit(
            resource.RLIMIT_AS, (coordinator.memory_info().vms + (100 << 20), resource.RLIM_INFINITY)
        )
        with refused("RESOURCE_EXHAUSTED", "no memory"):
            mesh.run_op("Fill", [mebibytes << 18], 1.0)
        assert (bystander.read(), mesh.workers()[0].pid) == (7, before.pid)


@long_test
def test_without_descriptors_large_tensors_go_in_chunks():
    with private_mesh_and_coordinator() as (mesh, coordinator):
        value = np.arange(1 << 19, dtype=np.float32)
        variable = mesh.variable("v", value)
        _, hard = coordinator.rlimit(resource.RLIMIT_NOFILE)
        # This opens the stream for large calls, for which there would be no descriptor later.
        mesh.run_op("IdentityN", [np.zeros(1 << 15, np.float32)] * 10)
        coordinator.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        for size in (1 << 20, 1 << 22):  # sizes that no mapping from before can serve
            np.testing.assert_array_equal(mesh.run_op("Neg", np.ones(size, np.float32))[0], -1)
        np.testing.assert_array_equal(variable.read(), value)


def test_results_are_held_to_a_budget_until_they_are_freed():
    budget = ResultBudget(5 << 20)
    view = budget.allocate(3 << 20)[10:]
    with pytest.raises(MemoryError):
        budget.allocate(3 << 20)
    assert len(budget.allocate(1 << 20)) == 1 << 20
    del view
    assert len(budget.allocate(5 << 20)) == 5 << 20


def stalled_upload(mesh, size, timeout):
    frames = queue.SimpleQueue()
    declared = pb.ChunkedTensor(dtype=dtypes.to_enum(np.dtype(np.uint8)), shape=[size], size=size)
    call = pb.CallRequest(
        create_variable={"name": "v"}, args=[{"chunked": declared}], timeout_seconds=timeout
    )
    frames.put(pb.ClientFrame(tag=1, call=call))
    frames.put(pb.ClientFrame(tag=1, chunk=bytes(100)))
    return mesh.transport.open("CallStream", iter(frames.get, None)), frames


def test_a_stalled_upload_keeps_to_its_timeout_and_lets_small_calls_pass(mesh):
    variable = mesh.variable("scalar", 1)
    stream, frames = stalled_upload(mesh, limits.MAX_CALL_BYTES, timeout=2)
    eventually(lambda: mesh.transport.request("GetStatus", STATUS).calls_in_progress)
    variable.assign(2)
    assert next(stream).failure.code == grpc.StatusCode.DEADLINE_EXCEEDED.value[0]
    assert mesh.run_op("Size", np.zeros(1 << 20)) == [1 << 20]
    frames.put(None)


@long_test
def test_a_stalled_upload_without_a_timeout_is_refused_in_the_end(mesh):
    stream, frames = stalled_upload(mesh, 1 << 20, timeout=0)
    assert "no more of the call's arguments arrived" in next(stream).failure.message
    frames.put(None)


@long_test
def test_an_idle_snapshot_is_ended_only_when_others_wait_for_it(capfd):
    """The worker has no room to pin the table, so the snapshot holds its lock."""
    with Server("--memory", 120 << 20, workers=1) as server, server.connect() as mesh:
        table = mesh.variable("table", np.zeros((64 << 10, 1024), np.int8))
        tables = [table] * 4  # more than the connection's buffers take
        closed, patient = mesh.snapshot(tables), mesh.snapshot(tables)
        next(closed)
        closed.close()
        next(patient)
        time.sleep(limits.SNAPSHOT_STALL_SECONDS + 2)
        assert sum(len(rows) for *_, rows in patient) > 3 * table.shape[0]
        idle = mesh.snapshot(tables)
        next(idle)
        table.delete()
        with refused("ABORTED", "while other calls waited"):
            list(idle)
    assert "Traceback" not in capfd.readouterr().err


def test_a_periodic_check_that_fails_stops_no_other(caplog):
    async def count_ticks():
        ticks = asyncio.Queue()
        keeping = asyncio.create_task(
            process.keep_time([lambda: 1 / 0, lambda: ticks.put_nowait(1)], 0, asyncio.Event())
        )
        total = await ticks.get() + await ticks.get()
        keeping.cancel()
        return total

    assert asyncio.run(asyncio.wait_for(count_ticks(), PATIENCE)) == 2
    assert "ZeroDivisionError" in caplog.text
