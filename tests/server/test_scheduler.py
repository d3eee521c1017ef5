from collections import Counter

import pytest

from fnmesh_protos.errors import invalid
from fnmesh_server import limits
from fnmesh_server.transactions.core import Prepare, Refuse, Scheduler
from fnmesh_server.transactions.locks import Locks
from tests.server.simulation import Simulation

SEEDS, STEPS = 100, 1000


def simulate(durable):
    counts = Counter()
    for seed in range(SEEDS):
        simulation = Simulation(seed, durable)
        try:
            simulation.run(STEPS)
        except Exception as exception:
            exception.add_note(f"seed {seed}")
            raise
        counts += simulation.counts
    return counts


@pytest.mark.parametrize("durable", [False, True])
def test_every_history_is_one_that_calls_made_one_at_a_time_would_give(durable):
    counts = simulate(durable)
    assert counts["committed"] > counts["submitted"] / 2
    assert {"retried", "INVALID_ARGUMENT", "UNAVAILABLE"} <= set(counts)
    assert not durable or {"RESOURCE_EXHAUSTED", "answered from the journal"} <= set(counts)


def test_the_simulation_notices_a_broken_lock(monkeypatch):
    monkeypatch.setattr(
        Locks,
        "acquire",
        lambda self, owner, claims, acquire=Locks.acquire: acquire(self, owner, dict.fromkeys(claims, False)),
    )
    with pytest.raises(AssertionError, match="no serial order"):
        simulate(durable=True)


def test_readers_overlap_but_do_not_overtake_a_writer():
    scheduler = Scheduler(durable=False)
    assert scheduler.submit("first", {"v": False}) == [Prepare("first")]
    assert scheduler.submit("second", {"v": False}) == [Prepare("second")]
    assert scheduler.submit("writer", {"v": True}) == []
    assert scheduler.submit("late", {"v": False}) == []
    assert scheduler.submit("unrelated", {"w": True}) == [Prepare("unrelated")]
    error = invalid("cancelled")
    assert scheduler.fail("writer", error) == [Refuse("writer", error), Prepare("late")]


def test_a_call_waits_only_so_long_for_its_worker():
    scheduler = Scheduler(durable=True)
    scheduler.worker_down("w", "died")
    scheduler.submit("call", {})
    scheduler.planned("call", ["w"], writes=False)
    assert not any(scheduler.tick() for _ in range(limits.WORKER_WAIT_SECONDS))
    (refusal,) = scheduler.tick()
    assert (refusal.error.code.name, refusal.error.worker) == ("UNAVAILABLE", "w")
