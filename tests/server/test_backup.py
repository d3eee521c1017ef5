"""`fnmesh backup` copies a mesh under load, and a new mesh starts from the copy."""

import itertools
import os
import signal
import threading
from unittest import mock

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_protos.v1.mesh_pb2 import BackupRequest
from fnmesh_storage.journal.backups import write_backup
from tests.models.support import command, scale_of
from tests.server.functions import ONE, Accounts, move, register
from tests.server.support import (
    FIRST,
    SECOND,
    Server,
    await_workers,
    environment,
    eventually,
    long_test,
    refused,
)

# Three blocks, which differ.
LARGE = np.arange(9 << 20, dtype=np.float32).reshape(-1, 64)


@pytest.fixture(scope="module")
def server():
    """A backup takes every namespace, so it must not meet what other tests left behind."""
    with Server() as server:
        yield server


def words():
    return op.MutableHashTableV2(key_dtype="string", value_dtype=np.int64, shared_name="words")


def learn(word, number):
    op.LookupTableInsertV2(words(), word, number)


def look_up(word):
    return op.LookupTableFindV2(words(), word, np.int64(-1))


def step(a, b, large):
    """Keeps `b`, and the last row of `large`, at the number of steps."""
    op.ResourceScatterAdd(large, np.int64([len(LARGE) - 1]), np.ones((1, 64), np.float32))
    return move(a, b, ONE)


def make_after_gate(total, gate):
    passed = op.TestGate(ONE, gate)
    total.assign_add(passed)
    op.AssignVariableOp(op.VarHandleOp(dtype=np.int64, shape=[], shared_name="made"), passed)


def back_up(server, folder):
    result = command("backup", folder, "--address", server.address)
    assert result.exit_code == 0, result.output
    return result


def restored(folder, namespace):
    with mock.patch.dict(os.environ, environment()):
        mesh = fnmesh.local(2, state=folder, plugins=["tests.server.plugin"])
    return mesh, fnmesh.connect(mesh.address, namespace=namespace)


def until_set(stopping, work):
    thread = threading.Thread(target=lambda: [work() for _ in iter(stopping.is_set, True)])
    thread.start()
    return thread


@long_test
@pytest.mark.parametrize("is_durable", [False, True])
def test_a_mesh_starts_from_a_backup_that_was_taken_under_load(tmp_path, is_durable):
    from tests.models import exports

    folder = tmp_path / "back ups/today"
    with (
        Server(*["--state", tmp_path / "state"] * is_durable) as server,
        server.connect(namespace="team") as mesh,
    ):
        accounts, large = Accounts(mesh), mesh.variable("large", LARGE)
        mesh.variable("sharded", np.arange(10), shards=2)
        mesh.variable("text", np.array([b"a", b"\0b"], object))
        register(mesh, learn, [b""], np.int64([0]))([b"one"], [1])
        finding, stepping = (
            register(mesh, look_up, [b""]),
            register(mesh, step, accounts.a, accounts.b, large),
        )
        mesh.load(exports.affine(tmp_path / "model", 3)).signatures["count"]()
        acknowledged, stopping = [stepping(accounts.a, accounts.b, large)], threading.Event()
        load = until_set(stopping, lambda: acknowledged.append(stepping(accounts.a, accounts.b, large)))
        try:
            before = len(acknowledged)
            assert "3 functions, 1 model, 6 variables" in back_up(server, folder).stdout
        finally:
            stopping.set()
            load.join()
    for extra_steps in range(1 + is_durable):  # the second start reads edits that follow the backup's blocks
        owner, mesh = restored(folder, "team")
        with owner, mesh:
            held = dict(mesh.variables.items())
            steps = int(held["b"].read())
            assert before <= steps - extra_steps <= len(acknowledged)
            assert held["a"].read() == 100 - steps
            np.testing.assert_array_equal(held["large"].read(), np.concatenate([LARGE[:-1], added(steps)]))
            assert (held["sharded"].read().tolist(), len(held["sharded"].info.shards)) == ([*range(10)], 2)
            assert held["text"].read().tolist() == [b"a", b"\0b"]
            assert mesh.call(finding.name, [b"one", b"two"])[0].tolist() == [1, -1]
            assert scale_of(mesh.models["model"]) == 3
            assert mesh.models["model"].signatures["count"]()["count"] == 2 + extra_steps
            mesh.call(stepping.name, held["a"], held["b"], held["large"])


def added(steps):
    row = LARGE[-1:].copy()
    for _ in range(steps):
        row += 1
    return row


def test_calls_go_on_while_a_backup_is_stalled_and_it_has_only_those_before(server, mesh, gate, tmp_path):
    total, large = mesh.variable("total", ONE), mesh.variable("large", LARGE, device=SECOND)
    register(mesh, learn, [b""], np.int64([0]))([b"one"], [1])
    finding = register(mesh, look_up, [b""])
    running = register(mesh, make_after_gate, total, gate.path).submit(total, gate.path)
    gate.await_arrivals()
    with server.connect(namespace=f"{mesh.namespace}-other") as other:
        bystander = other.variable("bystander", ONE)
        frames = mesh.transport.open("Backup", BackupRequest(), "files")
        first = next(frames)  # so it has begun
        bystander.assign(np.int64(2), timeout=30)
        gate.open()
        running.result()
        total.assign(np.int64(7))
        large.delete()
        mesh.variable("later", ONE)
        finding.remove()
    write_backup(tmp_path / "copy", itertools.chain([first], frames))
    owner, copy = restored(tmp_path / "copy", mesh.namespace)
    with owner, copy, fnmesh.connect(owner.address, namespace=other.namespace) as other_copy:
        values = {name: variable.read() for name, variable in copy.variables.items() if name != "words"}
        assert copy.call(finding.name, [b"one"])[0].tolist() == [1]
        np.testing.assert_array_equal(values.pop("large"), LARGE)
        assert (values, other_copy.variables["bystander"].read()) == ({"total": 2, "made": 1}, 1)


def test_a_backup_that_fails_leaves_nothing_on_the_disk_or_in_the_mesh(server, mesh, tmp_path):
    large = mesh.variable("large", LARGE)
    held = [worker.memory_used for worker in mesh.workers()]
    frames = mesh.transport.open("Backup", BackupRequest(), "files")
    with refused("ABORTED", "cut short"):
        write_backup(tmp_path / "copy", itertools.islice(frames, 3))
    frames.cancel()
    eventually(lambda: [worker.memory_used for worker in mesh.workers()] == held)
    large.delete()
    assert not list(tmp_path.iterdir())
    (tmp_path / "older").touch()
    with refused("FAILED_PRECONDITION", "not empty"):
        back_up(server, tmp_path)
    result = command("backup", tmp_path / "older/copy", "--address", server.address)
    assert result.exit_code == 1


@long_test
def test_what_is_lost_is_named_and_replicas_are_made_again(tmp_path):
    from tests.serving import exports

    with Server() as server, server.connect() as mesh:
        mesh.variable("kept", ONE, device=FIRST)
        mesh.variable("gone", ONE, device=SECOND)
        mesh.load(exports.half_plus(tmp_path / "model", 2), replicas=2)
        await_workers(mesh, 2, replacing=server.signal_worker(mesh, 1, signal.SIGKILL))
        assert "default/gone was lost" in back_up(server, tmp_path / "copy").stderr
    with fnmesh.local(2, state=tmp_path / "copy") as mesh:
        assert list(mesh.variables) == ["kept"]
        eventually(lambda: mesh.models["model"].replicas == 2)
        assert mesh.models["model"].signatures["serving_default"](x=[[2.0]])["y"] == 3


@long_test
def test_workers_that_have_no_room_for_a_snapshot_are_backed_up_all_the_same(tmp_path):
    with Server("--memory", "60MiB", workers=1) as server, server.connect() as mesh:
        mesh.variable("large", LARGE)
        assert "writes in 'default' waited" in back_up(server, tmp_path / "copy").stderr
    with fnmesh.local(1, state=tmp_path / "copy") as mesh:
        np.testing.assert_array_equal(mesh.variables["large"].read(), LARGE)
