"""A namespace cannot take more than its quota, and its neighbours do not notice it trying."""

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh.handles import placing
from tests.faults.proxy import Proxy
from tests.roles.support import Guarded, fetch, wait_at
from tests.server.functions import register
from tests.server.support import eventually, long_test, refused


def kib(count):
    return np.zeros(count << 10, np.uint8)


def resize(variable, count):
    variable.mesh.run_op("AssignVariableOp", variable, kib(count))


def fill(size):
    return op.Fill(size, np.uint8(0))


def insert(keys):
    table = op.MutableHashTableV2(key_dtype=np.int64, value_dtype=np.int64, shared_name="table")
    op.LookupTableInsertV2(table, keys, keys)


@pytest.fixture
def limited(server, connect, namespace):
    """Sets the namespace's quota, and connects with a token that is newer, so that the quota is in force."""

    def limited(*flags):
        server.edit("quota", "set", namespace, *flags)
        return connect("write")

    return limited


def test_everything_that_a_namespace_keeps_counts_against_its_memory(server, connect, limited):
    mesh = limited("--memory", "10KiB")
    first, filling = mesh.variable("first", kib(6)), register(mesh, fill, np.int32([1]))
    inserting = register(mesh, insert, np.arange(1000))
    (kept,) = filling(np.int32([3 << 10]), keep=True)
    for grow in (
        lambda: mesh.variable("second", kib(2)),
        lambda: resize(first, 8),
        lambda: filling(np.int32([2 << 10]), keep=True),
        lambda: inserting(np.arange(1000)),
    ):
        with refused("RESOURCE_EXHAUSTED", "holds 9,216 of its quota of 10,240"):
            grow()
    assert (list(mesh.variables), len(first.read())) == (["first"], 6 << 10)
    assert server.logged(
        message="refused", token=mesh.name, code="RESOURCE_EXHAUSTED", action="CreateVariable"
    )
    assert len(filling(np.int32([1 << 20]))[0]) == 1 << 20
    connect("write", "unlimited").variable(mesh.namespace, kib(100))
    mesh.variable("second", kib(1))
    lowered = limited("--memory", "1KiB")
    lowered.variables["first"].assign(kib(6) + 1)
    resize(lowered.variables["first"], 5)
    lowered.variables["first"].delete()
    assert kept.read().size == 3 << 10


def test_the_variables_of_a_model_are_made_under_a_quota_on_calls_and_all_or_none(limited):
    def model(prefix):
        return [
            placing.NewVariable(
                f"{prefix}{i}", np.uint8, [1024], beside=f"{prefix}{i - 1}" * (i % 2), value=kib(1) + i
            )
            for i in range(70)
        ]

    mesh = limited("--calls", "2", "--memory", "100KiB")
    assert [variable.read()[0] for variable in placing.create(mesh, model("a"))] == list(range(70))
    with refused("RESOURCE_EXHAUSTED", "quota"):
        placing.create(mesh, model("b"))
    assert sorted(mesh.variables) == sorted(new.name for new in model("a"))


def test_arguments_past_the_memory_are_refused_before_they_are_sent_on(limited):
    with refused("RESOURCE_EXHAUSTED", "the arguments take"):
        limited("--memory", "1MiB").variable("large", kib(2048))


def test_a_restore_needs_room_only_for_what_it_leaves(server, limited):
    mesh = limited("--memory", "10KiB")
    prefix, saved = server.files / mesh.namespace / "saved", mesh.variable("saved", kib(8))
    mesh.save(prefix)
    assert mesh.restore(prefix) == ["saved"]
    saved.delete()
    other = mesh.variable("other", kib(4))
    with refused("RESOURCE_EXHAUSTED", "needs 8,192 more bytes"):
        mesh.restore(prefix)
    other.delete()
    with refused("RESOURCE_EXHAUSTED", "the new values take 8,192 bytes"):
        limited("--memory", "4KiB").restore(prefix)
    assert not mesh.variables
    assert server.logged(message="refused", token=mesh.name, action="Restore")


def test_a_model_counts_until_it_is_unloaded(limited, counting_model):
    mesh = limited("--memory", "30")
    mesh.load(counting_model, name="first")
    model = mesh.load(counting_model, name="first", replace=True)
    for grow in (lambda: mesh.load(counting_model, name="second"), lambda: mesh.variable("v", np.zeros(2))):
        with refused("RESOURCE_EXHAUSTED", "holds 16 of"):
            grow()
    assert list(mesh.models) == ["first"]
    model.unload()
    mesh.variable("v", np.zeros(2))


def test_calls_past_the_quota_are_refused_and_others_go_on(server, connect, limited, gate):
    mesh, neighbour = limited("--calls", 2), connect("write", "unlimited")
    waiting = register(mesh, wait_at, gate.path)
    running = [waiting.submit(gate.path, call_id=f"call {i}") for i in range(2)]
    gate.await_arrivals(2)
    for more in (lambda: waiting(gate.path), lambda: list(mesh.snapshot([])), waiting.remove):
        with refused("RESOURCE_EXHAUSTED", "quota of 2 calls"):
            more()
    retry = waiting.submit(gate.path, call_id="call 0")
    assert neighbour.run_op("Neg", 1.0) == [-1]
    gate.open()
    assert [call.result() for call in (*running, retry)] == [[1]] * 3
    assert waiting(gate.path) == [1]
    assert server.logged(message="refused", token=mesh.name, code="RESOURCE_EXHAUSTED")


def test_a_refused_call_whose_answer_is_lost_does_not_run_after_the_next(server, limited, gate):
    mesh = limited("--calls", 2)
    latest, waiting = mesh.variable("latest", np.int32(0)), register(mesh, wait_at, gate.path)
    assign = register(mesh, lambda variable, x: variable.assign(x), latest, np.int32(0))
    with (
        Proxy(server.port) as proxy,
        fnmesh.connect(proxy.address, token=mesh.token, namespace=mesh.namespace) as client,
    ):
        client.call(assign, latest, 0)
        running = [waiting.submit(gate.path) for _ in range(2)]
        gate.await_arrivals(2)
        with proxy.holding("answer", assign.name.encode()):
            first = client.submit(assign, latest, 1)
            eventually(lambda: server.logged(message="refused", token=mesh.name))
            gate.open()
            assert [call.result() for call in running] == [[1]] * 2
            second = client.submit(assign, latest, 2)
            eventually(lambda: latest.read() == 2)
            proxy.cut()
        with refused("RESOURCE_EXHAUSTED", "quota of 2 calls"):
            first.result()
        assert second.result() == [] and latest.read() == 2


def test_a_front_end_enforces_the_quota(server, limited):
    mesh = limited("--memory", "1KiB")

    def status(rows):
        return fetch(
            server.rest, "/v1/models/absent:predict", mesh.token, mesh.namespace, {"instances": rows}
        )[0]

    eventually(lambda: status([0]) == 404)
    assert status([0] * 100_000) == 429


@long_test
def test_calls_that_share_a_sync_cannot_pass_the_quota_together(tmp_path):
    with Guarded(tmp_path, "--state", tmp_path / "state") as server:
        server.edit("quota", "set", "*", "--memory", "10KiB")
        with server.connect(token=server.new_token("writer", "write")) as mesh:
            variables = [mesh.variable(str(i), kib(0)) for i in range(40)]
            growing = register(mesh, lambda v, x: op.AssignVariableOp(v, x), variables[0], kib(1))
            calls = [growing.submit(variable, kib(1)) for variable in variables]
            assert sum(call.exception() is None for call in calls) == 10
