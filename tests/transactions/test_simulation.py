import os
from collections import Counter

import pytest

from fnmesh_graph.library import Library
from fnmesh_server.state.outcomes import Outcomes
from fnmesh_server.transactions.locks import Locks
from tests.transactions.simulation import Simulation

# These are for each kind of mesh, which makes 10,000 faults in all in a long run.
SEEDS, FAULTS = 50 if os.environ.get("FNMESH_LONG_TESTS") else 15, 100


def simulate(is_durable):
    counts, faults = Counter(), Counter()
    for seed in range(SEEDS):
        simulation = Simulation(seed, is_durable)
        try:
            simulation.run(FAULTS)
        except Exception as exception:
            exception.add_note(f"seed {seed}")
            raise
        counts += simulation.counts
        faults += simulation.faults
    return counts, faults


@pytest.mark.parametrize("is_durable", [False, True])
def test_every_history_is_one_that_requests_made_one_at_a_time_would_give(is_durable):
    counts, faults = simulate(is_durable)
    print(counts, faults)
    assert faults.total() == SEEDS * FAULTS
    assert len(faults) == (13 if is_durable else 11) and min(faults.values()) > 0.4 * SEEDS
    assert counts["OK"] > counts.total() / 2
    assert {"retried", "CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "NOT_FOUND"} <= set(counts)
    assert ("answered from the journal" if is_durable else "DATA_LOSS") in counts


def shared_locks_only(self, owner, claims, acquire=Locks.acquire):
    return acquire(self, owner, dict.fromkeys(claims, False))


@pytest.mark.parametrize(
    ("owner", "method", "broken"),
    [
        (Locks, "acquire", shared_locks_only),
        (Outcomes, "find", lambda self, key: None),
        (Outcomes, "took_effect", lambda self, key: False),
        (Library, "named_resources", lambda self, name: set()),
    ],
)
def test_the_simulation_notices_a_broken_core(monkeypatch, owner, method, broken):
    monkeypatch.setattr(owner, method, broken)
    with pytest.raises(AssertionError):
        simulate(is_durable=True)
