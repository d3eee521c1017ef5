import json
import re

import grpc
import numpy as np
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import fnmesh
from fnmesh import op
from fnmesh_protos.transport import rpc
from tests.functions import unary
from tests.monitoring.support import WORKERS, Watched
from tests.server.functions import ONE, Accounts, move_through_gate, register
from tests.server.support import FIRST, ROOT, SECOND, Gate, await_workers, eventually, refused, run_to_end


def test_calls_are_counted_by_kind_and_outcome(server, mesh):
    negate, before = mesh.register(unary("negate")), server.metrics()
    for _ in range(3):
        negate(np.zeros(10, np.float32))
    with refused("INVALID_ARGUMENT"):
        negate(1, 2)
    with refused("NOT_FOUND"):
        mesh.call("absent")
    mesh.variable("v", np.zeros(2)).read()
    grown = server.metrics().since(before)
    assert grown("fnmesh_calls_total", kind="function", code="OK") == 3
    assert grown("fnmesh_calls_total", kind="function", code="INVALID_ARGUMENT") == 1
    assert grown("fnmesh_calls_total", kind="function", code="NOT_FOUND") == 1
    assert grown("fnmesh_calls_total", kind="variable", code="OK") == 2
    assert grown("fnmesh_call_seconds_count") == grown("fnmesh_call_seconds_bucket", le="+Inf") == 6
    assert grown("fnmesh_call_bytes_total", direction="arguments") == 3 * 40 + 16
    assert grown("fnmesh_call_bytes_total", direction="results") == 3 * 40 + 16
    assert grown("fnmesh_objects", kind="variable") == 1
    assert grown("fnmesh_worker_memory_used_bytes") == 16


def test_the_phases_add_up_and_a_wait_for_a_lock_is_one(server, mesh, tmp_path):
    gate, accounts = Gate(tmp_path / "gate"), Accounts(mesh)
    submit = accounts.bind(move_through_gate, np.array(gate.path, object))
    before = server.metrics()
    holder = submit(gate.path)
    gate.await_arrivals()
    waiter = submit(gate.path)
    eventually(lambda: server.metrics()("fnmesh_calls_in_progress") == 2)
    assert waiter.cancel()
    eventually(lambda: server.metrics().since(before)("fnmesh_call_phase_seconds_count", phase="lock") == 1)
    assert server.metrics().since(before)("fnmesh_call_phase_seconds_count") == 1
    gate.open()
    holder.result()
    grown = server.metrics().since(before)
    assert grown("fnmesh_call_phase_seconds_count", phase="commit") == 1
    assert abs(grown("fnmesh_call_phase_seconds_sum") - grown("fnmesh_call_seconds_sum")) < 1e-6


def test_the_journal_and_the_workers_report_their_work(server, mesh):
    def square(weights):
        with fnmesh.device(SECOND):
            return op.Tanh(weights.read() @ weights.read())

    before = server.metrics()
    weights = mesh.variable("weights", np.ones((512, 512), np.float32), FIRST)
    register(mesh, square, weights)(weights)
    grown = server.metrics().since(before)
    assert grown("fnmesh_journal_syncs_total") >= 2
    assert grown("fnmesh_journal_written_bytes_total") >= 1 << 20
    assert server.metrics()("fnmesh_journal_size_bytes") >= 1 << 20
    eventually(lambda: server.metrics().since(before)("fnmesh_worker_compiles_total", worker=WORKERS[1]))
    eventually(lambda: server.metrics().since(before)("fnmesh_worker_sent_bytes_total") >= 1 << 20)
    assert server.metrics()("fnmesh_worker_memory_limit_bytes", worker=WORKERS[0]) == 64 << 20


def test_what_clients_name_adds_no_series(server, mesh):
    before = server.metrics()
    mesh.register(unary("mine"))(1)
    mesh.variable("mine", 1)
    assert [sample[:2] for sample in server.metrics().samples] == [sample[:2] for sample in before.samples]


def test_a_death_shows_as_a_restart_and_a_loss(tmp_path):
    with Watched(tmp_path, workers=1) as server, server.connect() as mesh:
        mesh.variable("doomed", ONE)
        await_workers(mesh, 1, replacing=server.signal_worker(mesh, 0))
        metrics = server.metrics()
        assert metrics("fnmesh_worker_restarts_total") == metrics("fnmesh_workers", state="up") == 1
        assert metrics("fnmesh_lost_objects") == 1
        assert "degraded" in server.get("").text
        assert "1 lost with a worker" in run_to_end("status", "--address", server.address).stdout


def test_the_manual_lists_every_metric(server):
    served = set(re.findall(r"^# TYPE (\w+)", server.get("metrics").text, re.MULTILINE))
    listed = set(re.findall(r"`(fnmesh_\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert {re.sub("(?<=^fnmesh_process_).*", "", name) for name in served} == listed


def test_the_status_command(server, mesh):
    mesh.variable("v", 1)
    with refused("NOT_FOUND"):
        mesh.call("[bold]\x1b[2J", call_id="the last")
    arguments = "status", "--address", server.address
    status = json.loads(run_to_end(*arguments, "--json", token=server.token).stdout)
    assert [(worker["name"], worker["state"], worker["pid"]) for worker in status["workers"]] == [
        (worker.name, "up", worker.pid) for worker in mesh.workers()
    ]
    assert status["ready"] is status["durable"] is True
    assert status["calls"]["NOT_FOUND"] == server.metrics()("fnmesh_calls_total", code="NOT_FOUND")
    assert status["recent_errors"][0]["call_id"] == "the last"
    text = run_to_end(*arguments, token=server.token).stdout
    assert "of 64 MiB" in text and r"[bold]\x1b[2J" in text and "\x1b" not in text


def test_reflection_lists_the_monitor(server):
    with grpc.insecure_channel(server.address) as channel:
        (response,) = ServerReflectionStub(channel).ServerReflectionInfo(
            iter([ServerReflectionRequest(list_services="")]), metadata=rpc.credentials(server.token)
        )
    assert "fnmesh.v1.Monitor" in [service.name for service in response.list_services_response.service]
