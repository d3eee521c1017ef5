"""While the database is away, writes wait, nothing is lost, and models go on answering."""

import numpy as np
import pytest

from tests.server.functions import ONE, move, register
from tests.server.support import PATIENCE, eventually, long_test, refused


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_write_whose_connection_breaks_takes_effect_once(cluster, accounts, lost):
    leader, _ = cluster.settle()
    transfer, before = accounts.bind(move, ONE), len(leader.logged("writes go on"))
    count = 0
    # The cut may fall on a renewal of the lease instead.
    while len(leader.logged("writes go on")) == before:
        leader.to_database.cut_at_next(lost)
        assert transfer(1).result(PATIENCE) == [count := count + 1]
    assert accounts.read() == (100 - count, count)


@long_test
def test_writes_wait_until_their_deadline_and_models_answer(postgres, cluster, mesh, accounts, models):
    leader, standby = cluster.settle()
    transfer = register(mesh, move, accounts.a, accounts.b, ONE)
    others = [mesh.variable(name, np.int64(0)) for name in "cdef"]
    mesh.load(models[0], name="half")
    transfer(accounts.a, accounts.b, np.int64(0), call_id="done")
    with postgres.stopped(crashing=True):
        patient = transfer.submit(*others[:2], ONE)
        cancelled = transfer.submit(*others[2:], ONE)
        with refused("DEADLINE_EXCEEDED", "while the database was away, and had no effect"):
            transfer(accounts.a, accounts.b, ONE, timeout=0.5)
        assert cancelled.cancel()

        eventually(lambda: leader.metric("fnmesh_leader") == 0)
        with refused("DEADLINE_EXCEEDED", "waited for its database, and was not run"):
            transfer(accounts.a, accounts.b, ONE, timeout=0.5)
        assert transfer(accounts.a, accounts.b, np.int64(0), call_id="done", timeout=0.5) == [0]
        in_order = [transfer.submit(accounts.a, accounts.b, np.int64(amount)) for amount in (10, 20)]
        with cluster.connect(namespace=mesh.namespace) as newcomer:
            for client in (mesh, newcomer):
                assert client.models["half"].signatures["serving_default"](x=[[2.0]])["y"] == 2
        assert leader.get("readyz").status == 200
        assert not patient.done()
    assert [call.result(PATIENCE) for call in (patient, *in_order)] == [[1], [10], [30]]
    assert (accounts.read(), [variable.read() for variable in others]) == ((70, 30), [-1, 1, 0, 0])
    assert cluster.settle() == (leader, standby)
