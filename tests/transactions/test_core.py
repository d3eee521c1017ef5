"""Single stories about the core, which the simulation does not tell."""

import numpy as np

from fnmesh_server import limits
from fnmesh_server.planning import sources
from fnmesh_server.planning.cache import PlanCache
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import DropOutcome, KeepOutcome
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.outcomes import CallKey, Outcomes, Reply
from fnmesh_server.transactions import actions
from fnmesh_server.transactions.core import Core
from fnmesh_server.transactions.operations import CallFunction, Request, Reserve
from tests.transactions.model import SCOPE, WORKERS, Intent


def new_core(catalog, membership=None):
    membership = membership or Membership()
    return Core(catalog, membership, PlanCache(membership), is_durable=True, clock=lambda: 1.0)


def of_kind(core, kind):
    return [action for action in iter(core.next_action, None) if isinstance(action, kind)]


def answered(core):
    return [action.waiter for action in of_kind(core, actions.Respond)]


def test_readers_overlap_but_do_not_overtake_a_writer():
    core = new_core(Catalog())
    for waiter, claims in (
        ("first", {"v": False}),
        ("second", {"v": False}),
        ("writer", {"v": True}),
        ("late", {"v": False}),
        ("unrelated", {"w": True}),
    ):
        core.submit(Request(Reserve(claims)), waiter)
    assert answered(core) == ["first", "second", "unrelated"]
    assert (core.delays_others("first"), core.delays_others("unrelated")) == (True, False)
    core.abandon("writer")
    assert answered(core) == ["late"]


def test_a_call_waits_only_so_long_for_its_worker():
    catalog, membership = Catalog(), Membership()
    membership.restore([f"{WORKERS[0]}/device:CPU:0"], {})
    core = new_core(catalog, membership)
    core.submit(Request(Intent(1, "read", ("v",)).operation(catalog)), "reader")
    for _ in range(limits.WORKER_WAIT_SECONDS):
        assert not answered(core)
        core.tick(())
    core.tick(())
    ((_, error),) = of_kind(core, actions.Respond)
    assert (error.code.name, error.worker) == ("UNAVAILABLE", WORKERS[0])


def test_a_fault_of_the_coordinator_answers_the_call_and_frees_its_id():
    core, key = new_core(Catalog()), CallKey("default", "id")
    broken = sources.MEASURE._replace(library=None)
    for waiter in ("first", "retry"):
        core.submit(Request(CallFunction(broken, [], SCOPE), key), waiter)
        ((answered_waiter, error),) = of_kind(core, actions.Respond)
        assert (answered_waiter, error.code.name) == (waiter, "INTERNAL")
    assert core.is_idle() and not core.knows(key)


def test_past_the_limit_an_outcome_keeps_only_the_fact_that_it_took_effect():
    outcomes, (a, b, c) = Outcomes(), (CallKey("space", call_id) for call_id in "abc")
    reply = Reply(b"", [np.broadcast_to(np.uint8(0), limits.MAX_OUTCOME_BYTES // 2)])
    for key in (a, b, c):
        outcomes.keep(key, reply, wrote=True)
    assert outcomes.find(a).code.name == "ALREADY_EXISTS"
    assert outcomes.took_effect(a)
    assert outcomes.find(b) is reply


def test_outcomes_expire_and_leave_the_journal():
    catalog, write, read = Catalog(), CallKey("space", "write"), CallKey("space", "read")
    catalog.apply(KeepOutcome(write, Reply(), wrote=True))
    catalog.apply(KeepOutcome(read, Reply(), wrote=False))
    core = new_core(catalog)
    for _ in range(limits.OUTCOME_SECONDS):
        core.tick(())
    assert core.knows(write) and core.knows(read)
    core.tick(())
    assert of_kind(core, actions.RecordLater) == [actions.RecordLater(DropOutcome(write))]
    assert not core.knows(write) and not core.knows(read)
