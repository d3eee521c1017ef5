"""A standby takes over from a leader that dies, freezes or is cut off, and clients follow."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fnmesh
import fnmesh.aio
from fnmesh.transport import base
from fnmesh_protos import tensors
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import mesh_pb2 as pb
from tests.server.functions import ONE, move, move_through_gate, register
from tests.server.support import PATIENCE, eventually, free_port, long_test, refused, run_to_end
from tests.standby.support import LEASE_SECONDS, Cluster, Process


def test_a_standby_is_alive_but_not_ready_and_sends_clients_on(cluster, monkeypatch):
    leader, standby = cluster.settle()
    assert (standby.get("healthz").status, standby.get("readyz")[:2]) == (200, (503, "standing by\n"))
    assert leader.get("readyz").status == 200
    for coordinator, status, gauges in ((leader, "SERVING", [1, 0]), (standby, "NOT_SERVING", [0, 1])):
        with grpc.insecure_channel(coordinator.address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.ServingStatus.Name(health.status) == status
        assert [coordinator.metric(name) for name in ("fnmesh_leader", "fnmesh_standby")] == gauges
    assert "standing by" in standby.get("").text

    addresses = f"127.0.0.1:{free_port()}, {standby.address},{leader.address}"
    assert json.loads(run_to_end("status", "--address", addresses, "--json").stdout)["epoch"] >= 1
    monkeypatch.setattr(fnmesh.mesh, "FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(base, "ELECTION_SECONDS", 0)
    with refused("UNAVAILABLE", "only a standby; list all the coordinators"):
        standby.connect()
    with refused("INVALID_ARGUMENT", "an empty address"):
        fnmesh.connect(f"{leader.address},")


def test_a_call_in_flight_outlives_its_leader_and_takes_effect_once(cluster, accounts, gate):
    leader, _ = cluster.settle()
    transfer = accounts.bind(move, ONE)
    assert transfer(5, call_id="rent").result() == [5]
    call = accounts.bind(move_through_gate, b"")(gate.path)
    gate.await_arrivals()
    leader.kill()
    leader.start()
    with cluster.connect(namespace=accounts.mesh.namespace) as newcomer:  # while there is no leader
        gate.await_arrivals(2)
        gate.open()
        assert call.result(PATIENCE) == [6]
        assert newcomer.variables["b"].read() == 6
    assert transfer(5, call_id="rent").result() == [5]
    assert accounts.read() == (94, 6)


@long_test
def test_calls_leave_a_leader_that_is_cut_off_from_the_database(cluster, mesh, accounts):
    """It still hears from its clients and workers, and does not know that it has a successor."""
    leader, standby = cluster.settle()
    name = register(mesh, move, accounts.a, accounts.b, ONE).name

    async def assign():
        async with fnmesh.aio.connect(cluster.address, namespace=mesh.namespace) as other:
            return await (await other.variable("other", ONE)).read()

    with leader.to_database.silenced(), ThreadPoolExecutor() as threads:
        assigning = threads.submit(asyncio.run, assign())
        assert mesh.call(name, accounts.a, accounts.b, ONE) == [1]
        assert assigning.result(PATIENCE) == 1
        leader.becomes("standby")
    assert cluster.settle() == (standby, leader)
    assert accounts.read() == (99, 1)


@long_test
def test_a_leader_that_wakes_neither_answers_nor_commits(postgres):
    """Each has a worker of its own, so the one that was frozen still has the old value at hand."""
    with Cluster(postgres.new_database(), workers=0, own_workers=1) as cluster:
        old, new = cluster.settle()
        variable = cluster.mesh.variable("v", ONE)
        read = pb.CallRequest(read_variable={"name": "v"})
        write = pb.CallRequest(
            assign_variable={"name": "v"}, args=[{"tensor": tensors.to_proto(np.array(ONE))}]
        )
        methods = pb.DESCRIPTOR.services_by_name["Mesh"].methods_by_name
        with rpc.open_channel(old.address, None) as channel:
            call, listing = (rpc.bind_method(channel, methods[name]) for name in ("Call", "ListVariables"))
            for request in (read, write):
                call(request)
            # It is kept from the database as it wakes, so that only its own clock can stop it.
            with old.to_database.silenced():
                with old.frozen():
                    new.becomes("leader")
                    variable.assign(2)
                    late = [call.future(read), call.future(write), listing.future(pb.ListRequest())]
                time.sleep(LEASE_SECONDS)
                assert not any(answer.done() for answer in late)
            assert {answer.code().name for answer in late} <= {"UNAVAILABLE", "CANCELLED"}
        assert cluster.settle() == (new, old)
        new.stop()
        assert variable.read() == 2


@long_test
def test_a_front_end_fails_no_request_through_a_failover(cluster, models):
    from tests.serving.support import Client, under_load

    address = f"127.0.0.1:{free_port()}"
    front_end = Process("front-end", "--join", cluster.address, "--serving", address)
    cluster.mesh.load(models[0], name="half", replicas=2)
    with front_end:
        eventually(lambda: front_end.lines)
        client = Client(address)
        with under_load(lambda: client.predict("half", {"x": np.float32([[2]])})[1]) as answers:
            leader, standby = cluster.settle()
            with leader.frozen():
                standby.becomes("leader")
                cluster.mesh.load(models[1], name="half", replace=True)
                eventually(lambda: answers[-1] == {"y": [[3]]})
            leader, standby = eventually(lambda: (pair := cluster.settle())[0] is standby and pair)
            leader.kill()
            standby.becomes("leader")
            leader.start()
            count = len(answers)
            eventually(lambda: len(answers) > count + 100)
    assert {answer["y"][0][0] for answer in answers} == {2, 3}


def test_a_private_mesh_does_not_stand_by(cluster):
    with refused("FAILED_PRECONDITION", "another coordinator, at 127.0.0.1"):
        fnmesh.local(state=cluster.url)
    done = run_to_end("copy-state", cluster.url, cluster.url + "&application_name=other")
    assert done.returncode == 1 and "stop it and its standbys first" in done.stderr
