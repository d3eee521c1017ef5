"""Keeps the plans of a coordinator that has gone, with their compiled code, for the next one.

Each coordinator numbers its plans anew, so a plan is recognized by its content when it is first run.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

from fnmesh_protos.v1.link_pb2 import Install, Run
from fnmesh_worker.kernels.random.sequences import SEEDS
from fnmesh_worker.plans.worker_plan import WorkerPlan

_KEEP_SECONDS = 600

_Plans: TypeAlias = dict[int, "asyncio.Future[WorkerPlan]"]
# The digest of its content, and the resources that its code has built in.
_Identity: TypeAlias = tuple[bytes, tuple[int, ...]]


class KeptPlans:
    def __init__(self) -> None:
        self._unrun: dict[int, tuple[bytes, bool]] = {}  # the digest, and whether it builds resources in
        self._identities: dict[int, _Identity] = {}
        self._kept: dict[_Identity, tuple[asyncio.Future[WorkerPlan], float]] = {}  # each until its time

    def on_install(self, install: Install) -> None:
        graphs = [graph for component in install.components for graph in component.graphs]
        nodes = (node for graph in graphs for node in graph.nodes)
        # A plan holds its position in a seeded sequence, and an equal function must start at the beginning.
        if any(name in node.attrs and node.attrs[name].i for node in nodes for name in SEEDS):
            return
        number, install.plan = install.plan, 0
        digest = hashlib.sha256(install.SerializeToString(deterministic=True)).digest()
        install.plan = number
        self._unrun[number] = digest, any(arg.is_constant for graph in graphs for arg in graph.args)

    def on_run(self, order: Run, plans: _Plans) -> None:
        """Puts a kept plan in the place of an equal one that has not run yet."""
        if order.plan in self._unrun:
            digest, builds_in = self._unrun.pop(order.plan)
            identity = self._identities[order.plan] = digest, tuple(order.resources if builds_in else ())
            if identity in self._kept:
                plans[order.plan], _ = self._kept.pop(identity)

    def on_forget(self, plan: int) -> None:
        self._unrun.pop(plan, None)
        self._identities.pop(plan, None)

    def keep(self, plans: _Plans) -> None:
        """Takes the plans of a coordinator that has gone."""
        until = time.monotonic() + _KEEP_SECONDS
        self._kept |= {identity: (plans[plan], until) for plan, identity in self._identities.items()}
        self._unrun, self._identities = {}, {}

    def drop_unwanted(self, has_all: Callable[[Iterable[int]], bool]) -> bool:
        """Drops the plans that nobody has asked for in time, or whose resources have gone.

        Says if any were.
        """
        before, now = len(self._kept), time.monotonic()
        self._kept = {key: own for key, own in self._kept.items() if now < own[1] and has_all(key[1])}
        return len(self._kept) < before
