"""A worker leaves, and no call notices."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import fnmesh
from tests.server.functions import register
from tests.server.support import (
    PLUGIN,
    Command,
    Server,
    await_workers,
    eventually,
    is_gone,
    refused,
    run_to_end,
)


def tasks(mesh):
    return [int(worker.name.rpartition(":")[2]) for worker in mesh.workers()]


@pytest.mark.parametrize("durable", [False, True])
def test_draining_under_load_fails_no_call(tmp_path, durable):
    with Server(*(["--state", tmp_path] if durable else []), workers=3) as server, server.connect() as mesh:
        total = mesh.variable("total", np.float32(0), "/task:1")
        table = mesh.variable("table", np.zeros((3000, 1000), np.float32), shards=3)
        words = mesh.run_op("StringUpper", [b"kept"], device="/task:1", keep=True)[0]
        add = mesh.register("examples/variable_add.pbtxt")  # its nodes ask for tasks 0 and 1
        leaving, stop = psutil.Process(mesh.workers()[1].pid), threading.Event()

        def load(seed):
            count = 0
            while not stop.is_set():
                count += 1
                add(1, total)
                mesh.run_op("ResourceScatterAdd", table, [0, 1500, 2999], np.float32(1))
                mesh.variable(f"new{seed}", 1.0, "/task:1").delete()
            return count

        with ThreadPoolExecutor(4) as threads:
            counts = [threads.submit(load, seed) for seed in range(4)]
            eventually(lambda: total.read() > 20)
            try:
                drained = mesh.drain("/job:worker/task:1")
                before = total.read()
                eventually(lambda: total.read() > before + 20)
            finally:
                stop.set()
            calls = sum(count.result() for count in counts)
        assert drained.variables >= 3 and drained.bytes >= 4_000_000
        assert tasks(mesh) == [0, 2] and is_gone(leaving)
        assert np.asarray(words).tolist() == [b"KEPT"]
        if durable:
            server.restart()
        assert total.read() == calls
        assert table.read_rows([0, 1, 1500, 2999])[:, 0].tolist() == [calls, 0, calls, calls]
        assert not any("task:1" in shard.device for shard in mesh.variables["table"].shards)


def test_a_drain_that_cannot_work_changes_nothing():
    with fnmesh.local(workers=2, memory=1000) as mesh:
        variables = [mesh.variable(f"v{task}", np.ones(600, np.uint8), f"/task:{task}") for task in (0, 1)]
        with refused("RESOURCE_EXHAUSTED", "which is 200 too few"):
            mesh.drain("/task:1")
        with refused("NOT_FOUND"):
            mesh.drain("/task:7")
        with refused("INVALID_ARGUMENT"):
            mesh.drain("/job:worker")
        assert [(worker.memory_used, worker.draining) for worker in mesh.workers()] == [(600, False)] * 2
        variables[1].delete()
        mesh.drain(mesh.workers()[0])
        assert variables[0].read().all() and tasks(mesh) == [1]
        with refused("FAILED_PRECONDITION", "only worker"):
            mesh.drain("/task:1")


@pytest.mark.long
def test_a_joined_worker_hands_over_its_tables_and_ends_and_another_takes_its_name():
    with Server(workers=1) as server, server.connect() as mesh:
        with Command("worker", "--join", server.address, *PLUGIN) as joined:
            await_workers(mesh, 2)

            def look_up(new, key):
                with fnmesh.device("/task:1"):
                    table = fnmesh.op.MutableHashTableV2(
                        shared_name="t", key_dtype=np.int64, value_dtype=np.int64
                    )
                    fnmesh.op.LookupTableInsertV2(table, new, new * 2)
                    return fnmesh.op.LookupTableFindV2(table, key, np.int64(-1))

            function = register(mesh, look_up, np.int64(0), np.int64(0))
            function(3, 0)
            assert "has retired" in run_to_end("drain", "1", "--address", server.address).stdout
            assert joined.process.wait(60) == 0
            assert function(4, 3) == [6]
        with Command("worker", "--join", server.address, *PLUGIN):
            await_workers(mesh, 2)
            assert "task:1" in mesh.variable("again", 1, "/task:1").device


def test_a_drain_during_a_restore_loses_nothing(tmp_path):
    values = np.arange(24 << 20, dtype=np.int32).reshape(-1, 1024)
    with fnmesh.local(workers=2) as mesh, ThreadPoolExecutor(1) as thread:
        table = mesh.variable("table", values, shards=2)
        mesh.save(tmp_path / "ckpt")
        table.assign_rows([0, len(values) - 1], -1)
        held = sum(worker.memory_used for worker in mesh.workers())
        restoring = thread.submit(mesh.restore, tmp_path / "ckpt")
        while not restoring.done() and sum(worker.memory_used for worker in mesh.workers()) == held:
            pass
        mesh.drain("/task:0")
        assert restoring.result() == ["table"]
        np.testing.assert_array_equal(table.read(), values)
