"""The copies that replicated steps make of a variable stay right while their workers come and go."""

import time
from concurrent.futures import ThreadPoolExecutor

from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetResource
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.resources import Resource, ResourceKey, Scope
from fnmesh_server.transactions import copies
from tests.server.support import PATIENCE, await_workers, eventually, long_test
from tests.standby.support import Cluster, Steps


def test_a_call_that_only_reads_does_not_bring_back_a_copy_that_was_lost_meanwhile():
    catalog, membership = Catalog(), Membership()
    workers = [f"/job:worker/replica:0/task:{task}" for task in range(3)]
    home, lost, new = (f"{worker}/device:CPU:0" for worker in workers)
    for worker in workers:
        membership.mark_up(membership.add(worker))
    resource = Resource(ResourceKey(Scope("default"), "v"), 1, VariableInfo(device=home), copies=(lost,))
    catalog.apply(SetResource(resource))
    plan = copies.for_replicas(resource, False, [home, new], membership)
    for change in copies.after_loss(workers[1], catalog, is_durable=True):
        catalog.apply(change)
    assert copies.with_new_holders([], [plan], catalog) == [SetResource(resource._replace(copies=(new,)))]


@long_test
def test_a_step_may_replace_a_value_that_its_old_home_is_being_sent(postgres):
    with Cluster(postgres.new_database()) as cluster, ThreadPoolExecutor() as threads:
        leader, _ = cluster.settle()
        steps = Steps(cluster.mesh)
        steps.take()
        with leader.to_database.holding("request", b"AND key = $2 AND start = 0"):
            cluster.workers[0].kill()
            cluster.workers[0].start()
            eventually(lambda: leader.to_database.is_holding)
            step = threads.submit(steps.take)
            time.sleep(1)  # for its write to queue behind that read
        step.result(PATIENCE)
        await_workers(cluster.mesh, 2)
        assert not leader.logged("could not be reloaded")
        steps.take()
        steps.check()
