"""What a worker holds from one coordinator to the next."""

from collections.abc import Mapping

from fnmesh_worker.memory.budget import Budget
from fnmesh_worker.plans.kept_plans import KeptPlans
from fnmesh_worker.store import Prepared, Store
from fnmesh_worker.values.opaque import MISSING


class Retained:
    def __init__(self, memory_limit: int, outlives_coordinator: bool) -> None:
        self.budget = Budget(memory_limit)
        self.store = Store(self.budget.limit if self.budget.is_bounded else 0)
        self.plans = KeptPlans() if outlives_coordinator else None
        self.undecided: list[Prepared] = []  # writes whose coordinator left before it said to commit or abort

    def reconcile(self, stamps: Mapping[int, int]) -> list[int]:
        """Keeps only the values that a new coordinator's journal has, and returns the resources it lacks.

        `stamps` says which write made each of them, and so also which undecided writes were committed.
        """
        for prepared in self.undecided:
            made = (resource for resource, state in prepared.states.items() if state is not MISSING)
            is_committed = any(stamps.get(resource) == prepared.stamp for resource in made)
            (self.store.commit if is_committed else self.store.abort)(prepared)
        self.undecided = []
        self.store.keep_only(stamps)
        return [resource for resource in stamps if not self.store.has_all([resource])]
