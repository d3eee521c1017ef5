"""With state in a folder or a database, killing processes loses nothing and repeats nothing."""

import signal
from pathlib import Path

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_protos.v1.mesh_pb2 import CheckpointRequest
from fnmesh_server import limits
from tests.faults.proxy import Proxy
from tests.server.functions import ONE, add, move, move_and_crash, move_through_gate, register
from tests.server.support import (
    FIRST,
    PATIENCE,
    SECOND,
    Server,
    await_workers,
    eventually,
    is_gone,
    long_test,
    refused,
    run_to_end,
)


@pytest.fixture(scope="module", params=["folder", pytest.param("database", marks=long_test)])
def state(request, tmp_path_factory):
    is_folder = request.param == "folder"
    return (
        tmp_path_factory.mktemp("state") if is_folder else request.getfixturevalue("postgres").new_database()
    )


@pytest.fixture(scope="module")
def server(state, tmp_path_factory):
    lease = () if isinstance(state, Path) else ("--lease", 1)
    with Server("--state", state, *lease, "--allow", tmp_path_factory.getbasetemp()) as server:
        yield server


def table():
    return op.MutableHashTableV2(key_dtype=np.int64, value_dtype=np.int64, shared_name="squares")


class Holdings:
    """Every kind of thing that the journal keeps."""

    def __init__(self, mesh):
        def insert(keys):
            op.LookupTableInsertV2(table(), keys, keys * keys)

        def erase(keys):
            op.LookupTableRemoveV2(table(), keys)

        def find(keys):
            return op.LookupTableFindV2(table(), keys, -ONE)

        def bump(rows, ids):
            rows.scatter_add(ids, np.float32(1))

        self._mesh = mesh
        self._keys = np.arange(5000)
        self._expected = np.zeros((20_000, 16), np.float32)
        self._rows = mesh.variable("rows", self._expected, device=FIRST)
        self._words = mesh.variable("words", [b"", b"nul\0"], device=FIRST)
        self._bump = register(mesh, bump, self._rows, [0])
        self._find = register(mesh, find, self._keys)
        register(mesh, insert, self._keys)(self._keys)
        register(mesh, erase, self._keys)(self._keys[:3])
        mesh.variable("deleted", 1, device=FIRST).delete()
        register(mesh, add, self._rows, np.float32(0)).remove()
        self._names = (set(mesh.variables), set(mesh.functions))
        self.edit()

    def edit(self):
        for ids in ([1, 7, 7], [19_999], [7]):
            self._bump(self._rows, ids)
            np.add.at(self._expected, ids, 1)

    def check(self):
        np.testing.assert_array_equal(self._rows.read(), self._expected)
        assert self._words.read().tolist() == [b"", b"nul\0"]
        assert self._find(self._keys)[0].tolist() == [-1, -1, -1, *(self._keys[3:] ** 2)]
        assert (set(self._mesh.variables), set(self._mesh.functions)) == self._names


def test_everything_survives_the_death_of_a_worker_and_then_of_all(server, mesh, accounts):
    transfer = accounts.bind(move, ONE)
    holdings = Holdings(mesh)
    assert transfer(5, call_id="rent").result() == [5]

    server.signal_worker(mesh, 0)
    holdings.check()
    holdings.edit()

    workers = server.workers()
    server.kill()
    eventually(lambda: all(map(is_gone, workers)))
    server.start()
    holdings.check()
    assert transfer(2).result() == [7]
    assert transfer(5, call_id="rent").result() == [5]
    assert accounts.read() == (93, 7)


def test_a_save_that_is_sent_again_after_a_restart_does_not_run_again(server, mesh, tmp_path):
    variable = mesh.variable("saved", 1)
    request = CheckpointRequest(namespace=mesh.namespace, prefix=str(tmp_path / "saved"), call_id="once")
    mesh.transport.request("Save", request)
    variable.assign(2)
    server.restart()
    mesh.transport.request("Save", request)
    mesh.restore(request.prefix)
    assert mesh.variables["saved"].read() == 1


def test_a_running_call_outlives_its_worker_and_its_coordinator(server, mesh, accounts, gate):
    call = accounts.bind(move_through_gate, b"")(gate.path)
    gate.await_arrivals(1)
    server.signal_worker(mesh, 1)
    gate.await_arrivals(2)
    server.restart()
    gate.await_arrivals(3)
    gate.open()
    assert call.result(PATIENCE) == [1]
    assert accounts.read() == (99, 1)


def test_reads_and_failures_stay_ahead_of_a_write_although_the_coordinator_dies(server, mesh):
    def add_entry(index, total):
        total.assign(total.read() + op.GatherV2(np.int32([5]), index.read(), 0))

    def write(values, index):
        values.assign(values.read() + 1)
        index.assign(np.int32(0))

    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address, namespace=mesh.namespace) as client:
        values, others = (mesh.variable(name, np.zeros(1 << 15, np.int32)) for name in ("values", "others"))
        index, total = mesh.variable("index", np.int32(7)), mesh.variable("total", np.int32(0))
        read = register(mesh, lambda values: values.read(), values)
        peek = register(mesh, lambda index: index.read(), index)
        add_entry, write = register(mesh, add_entry, index, total), register(mesh, write, values, index)
        later = fnmesh.trace(lambda index: -index.read()).build(index).library
        client.call(read, values)
        with proxy.holding("answer", peek.name.encode()):
            small, kept = client.submit(peek, index), client.submit(peek, index, keep=True)
            large, unrelated = client.submit(read, values), client.submit(read, others)
            failed = client.submit(add_entry, index, total)
            unknown = client.submit(later.function[-1].signature.name, index)
            written, behind = client.submit(write, values, index), client.submit(peek, index)
            eventually(lambda: index.read() == 0)
            mesh.register(later)
            server.kill()
            proxy.cut()
        server.start()
        assert (small.result(), written.result(), behind.result()) == ([7], [], [0])
        assert not unrelated.result()[0].any()
        for call in (large, kept):
            with refused("ABORTED", "restarted.* may have changed what it read"):
                call.result()
        for call, code in ((failed, "INVALID_ARGUMENT"), (unknown, "NOT_FOUND")):
            with refused(code):
                call.result()
        assert total.read() == 0 and (values.read() == 1).all()


def test_a_call_that_crashes_workers_ends_in_an_error(accounts):
    with refused("UNAVAILABLE", f"tried {limits.MAX_TRIES} times") as caught:
        accounts.bind(move_and_crash)().result(3 * PATIENCE)
    assert caught.value.worker.endswith(SECOND)
    assert accounts.read() == (100, 0)


@pytest.mark.parametrize("state", ["folder"], indirect=True)
def test_a_second_coordinator_is_refused(state, accounts):
    second = run_to_end("serve", "--workers", 0, "--listen", "127.0.0.1:0", "--state", state)
    assert second.returncode == 1
    assert "another coordinator is using" in second.stderr
    assert accounts.read() == (100, 0)


@pytest.mark.parametrize("state", ["folder"], indirect=True)
def test_disk_use_follows_the_state_and_not_the_calls(state, mesh):
    def fill(rows, ids, value):
        rows.scatter_update(ids, value)

    rows = mesh.variable("rows", np.zeros((512, 256), np.float32))
    fill_rows = register(mesh, fill, rows, [0], np.float32(0))
    sizes = []
    for step in range(600):  # 75 MiB of edits
        fill_rows(rows, np.arange(128, dtype=np.int32) + step % 4 * 128, step)
        sizes.append(sum(file.stat().st_size for file in state.iterdir()))
    assert max(sizes[300:]) < max(sizes[:100]) + (2 << 20)
    assert rows.read()[::128, 0].tolist() == [596, 597, 598, 599]


def test_sigterm_finishes_running_calls_and_exits_cleanly(server, mesh, accounts, gate):
    transfer = accounts.bind(move, ONE)
    running = accounts.bind(move_through_gate, b"")(gate.path)
    gate.await_arrivals()
    workers = server.workers()
    server.process.send_signal(signal.SIGTERM)
    with refused("UNAVAILABLE"):
        eventually(lambda: server.connect().close())
    late = transfer(10)
    gate.open()
    assert running.result(PATIENCE) == [1]
    assert server.process.wait(PATIENCE) == 0
    assert all(map(is_gone, workers))

    server.restart()
    await_workers(mesh, 2)
    assert late.result(PATIENCE) == [11]
