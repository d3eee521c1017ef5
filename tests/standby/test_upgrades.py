"""Coordinators and workers are upgraded one at a time, and a pair that cannot work together says so."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnmesh_protos.transport import link_versions
from fnmesh_protos.v1.link_pb2 import LinkVersion
from tests.server.functions import ONE, move
from tests.server.support import PATIENCE, await_workers, environment, eventually, long_test, refused
from tests.standby.support import Worker

OWN = link_versions.OWN


def later_release(folder, oldest_peer):
    """Returns the environment of a release with the next version of the link. Its code is this one's."""
    (folder / "fnmesh-99.0.dist-info").mkdir()
    (folder / "fnmesh-99.0.dist-info/METADATA").write_text("Name: fnmesh\nVersion: 99.0\n")
    (folder / "sitecustomize.py").write_text(
        "from fnmesh_protos.transport.link_versions import OWN\n"
        f"OWN.number, OWN.oldest_peer = {OWN.number + 1}, {oldest_peer}\n"
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), environment()["PYTHONPATH"]])}


@pytest.mark.parametrize(("new", "old"), [("coordinator", "worker"), ("worker", "coordinator")])
def test_the_side_that_is_too_old_is_named(new, old):
    link_versions.check(**{new: LinkVersion(number=OWN.number + 1, oldest_peer=OWN.number), old: OWN})
    with refused("FAILED_PRECONDITION", f"the {old} speaks version 1 .* upgrade fnmesh on the {old}"):
        link_versions.check(**{new: OWN, old: LinkVersion()})


@long_test
def test_a_worker_that_cannot_work_with_the_coordinator_says_so_and_ends(cluster, tmp_path):
    worker = Worker(cluster.address, 2)
    worker.variables = later_release(tmp_path, oldest_peer=OWN.number + 1)
    with worker:
        assert worker.process.wait(PATIENCE) == 1
    eventually(lambda: worker.logged("cannot work together; upgrade fnmesh on the coordinator"))
    assert len(cluster.mesh.workers()) == 2


@long_test
def test_every_process_is_upgraded_in_turn_and_no_call_fails(cluster, mesh, accounts, tmp_path):
    transfer, balances, stopping = accounts.bind(move, ONE), [], threading.Event()
    upgraded = later_release(tmp_path, oldest_peer=OWN.number)

    def load():
        while not stopping.is_set():
            balances.append(int(transfer(1).result(PATIENCE)[0]))

    leader, standby = cluster.settle()
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(load) for _ in range(3)]
        try:
            # So a new worker meets an old coordinator, and then a new coordinator meets an old worker.
            for process in (standby, cluster.workers[0], leader, cluster.workers[1]):
                process.process.terminate()
                process.process.wait(PATIENCE)
                process.variables = upgraded
                process.start()
                cluster.settle()
                await_workers(mesh, 2)
                goal = len(balances) + 20
                eventually(lambda goal=goal: len(balances) > goal or any(own.done() for own in clients))
        finally:
            stopping.set()
    for client in clients:
        client.result()
    assert sorted(balances) == list(range(1, len(balances) + 1))
    assert 'fnmesh_info{version="99.0"}' in standby.get("metrics").text
