"""Which asynchronous steps begin before their turn."""

from unittest import mock

from fnmesh_server.state.membership import Membership
from fnmesh_server.transactions.calls import Phase
from fnmesh_server.transactions.locks import Locks
from fnmesh_server.transactions.overlapping import AsynchronousSteps


def test_a_long_queue_is_not_searched_and_holds_up_no_other_model():
    locks = Locks()
    steps = AsynchronousSteps(locks, Membership())
    for model in ("busy", "quiet"):
        for _ in range(200 if model == "busy" else 2):
            call = mock.Mock(binding=model, max_staleness=2)
            call.phase = Phase.RUNNING if locks.acquire(call, {model: True}) else Phase.QUEUED
            steps.calls[call] = None
    with mock.patch.object(locks, "ahead_of", wraps=locks.ahead_of) as searches:
        begun = [(call.binding, call.staleness) for call in steps.may_begin()]
    assert begun == [("busy", 1), ("busy", 2), ("quiet", 1)]
    assert searches.call_count == 4
