"""Runs an order on the worker's plans and values, as far as its results and its new states."""

import asyncio
import functools
import time
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.v1.link_pb2 import Run
from fnmesh_protos.values import Portable
from fnmesh_worker.devices import HOST, Device
from fnmesh_worker.memory.budget import reserve
from fnmesh_worker.plans import copying
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.plans.contention import Contention
from fnmesh_worker.plans.worker_plan import WorkerPlan
from fnmesh_worker.store import Store, is_on_wrong_device, is_slow_to_store, storable
from fnmesh_worker.threads import on_thread
from fnmesh_worker.values import opaque
from fnmesh_worker.values.opaque import variable_value

_QUICK_PACK_BYTES = 4 << 20

# The new state and the device of each resource.
_Writes: TypeAlias = dict[int, tuple[Any, Device]]


class Outcome(NamedTuple):
    results: list[Portable]
    reported: list[int]  # the written resources, without those that are another worker's copies
    journal_values: list[
        tuple[Portable, bool]
    ]  # of each of those if the order asked, and whether it is edits
    states: dict[int, Any]  # to commit
    packed_from: float  # when the copies for all these began, by `time.perf_counter`


class Runner:
    def __init__(self, store: Store) -> None:
        self.plans: dict[int, asyncio.Future[WorkerPlan]] = {}
        self._store = store
        self._contention = Contention()

    def can_run(self, order: Run) -> bool:
        """Returns whether the order's plan is built, and all its resources are here."""
        plan = self.plans.get(order.plan)
        return plan is not None and plan.done() and self._store.has_all(order.resources)

    async def run(self, attempt: Attempt, order: Run, tensors: list[Portable]) -> Outcome:
        attempt.is_alone = self._contention.on_begin(time.perf_counter())
        try:
            if order.HasField("copying"):
                return await self._run_with_copies(attempt, order, tensors)
            return await self._finish(attempt, order, *await self._compute(attempt, order, tensors, {}))
        finally:
            self._contention.on_end(time.perf_counter())

    async def _run_with_copies(self, attempt: Attempt, order: Run, tensors: list[Portable]) -> Outcome:
        received = await copying.exchange(attempt, order.copying.before, self._store.get)
        plan, results, writes = await self._compute(attempt, order, tensors, received)
        writes = received | writes
        writes |= await copying.exchange(
            attempt,
            order.copying.after,
            lambda resource: writes[resource][0] if resource in writes else self._store.get(resource),
        )
        writes |= dict.fromkeys(order.copying.dropped, (opaque.MISSING, HOST))
        return await self._finish(attempt, order, plan, results, writes)

    async def _compute(
        self, attempt: Attempt, order: Run, tensors: list[Portable], received: _Writes
    ) -> tuple[WorkerPlan | None, list[Any], _Writes]:
        """Runs the order's plan, if it has one. `received` holds the states that the store lacks."""
        if not order.plan:
            return None, [], {}
        building = self.plans[order.plan]
        plan = building.result() if building.done() else await asyncio.shield(building)
        resources = order.resources[:]  # a list is far quicker to index than a message's field
        if order.is_pinned:
            states, attempt.pinned = [*map(attempt.pinned.get, resources)], {}
        else:
            states = self._store.get_all(resources)
        if received:
            states = [received.get(number, (state,))[0] for number, state in zip(resources, states)]
        if order.only_prepare:
            await attempt.compute(plan.prepare, states, attempt.control)
            return plan, [], {}
        if plan.deferred:
            late = resources[-plan.deferred :]
            states[-plan.deferred :] = [functools.partial(self._store.get, number) for number in late]
            if not order.is_pinned:
                attempt.take_turn()
        inputs = states
        inputs[:0] = map(opaque.from_portable, tensors)
        for position, device in plan.homes.items():
            if position >= len(tensors) and is_on_wrong_device(inputs[position], device):
                resource = resources[position - len(tensors)]
                inputs[position] = await self._move_to_device(resource, inputs[position], device)
        old_states = [inputs[len(tensors) + position] for position, _ in plan.written]
        results, new_states = await plan(inputs, attempt)
        writes = {
            resources[position]: (state, device)
            for (position, device), old, state in zip(plan.written, old_states, new_states)
            if state is not old
        }
        return plan, results, writes

    async def _finish(
        self, attempt: Attempt, order: Run, plan: WorkerPlan | None, results: list[Any], writes: _Writes
    ) -> Outcome:
        is_for_xla = plan is None or plan.is_for_xla
        if (
            plan is None
            or plan.uses_gpu
            or sum(map(_bytes_to_pack, results)) > _QUICK_PACK_BYTES
            or any(is_slow_to_store(state, is_for_xla) for state, _ in writes.values())
        ):
            return await attempt.compute(self._pack, order, results, writes, is_for_xla)
        return self._pack(order, results, writes, is_for_xla)

    async def _move_to_device(self, resource: int, state: Any, device: Device) -> Any:
        moved = await on_thread(device.put, variable_value(state))
        return self._store.move(resource, state, moved)

    def _pack(self, order: Run, results: list[Any], writes: _Writes, is_for_xla: bool) -> Outcome:
        """Makes every copy that the report and the commit need. Any thread may do it."""
        began = time.perf_counter()
        unreported = set(order.copying.unreported)
        reported = [resource for resource in writes if resource not in unreported]
        outcome = Outcome([*map(_packed, results)], reported, [], {}, began)
        for resource, (state, device) in writes.items():
            if order.send_writes and resource not in unreported:
                outcome.journal_values.append(self._store.journal_value(resource, state, order.send_whole))
            outcome.states[resource] = storable(state, device, is_for_xla)
        return outcome


def _bytes_to_pack(result: Any) -> int:
    """Returns the new memory that sending a result takes, which is much for a broadcast one."""
    if type(result) is not np.ndarray or (result.flags.c_contiguous and result.dtype != dtypes.STRING):
        return 0
    return result.nbytes if result.nbytes > _QUICK_PACK_BYTES else opaque.size_of(result)


def _packed(result: Any) -> Portable:
    if _bytes_to_pack(result) > _QUICK_PACK_BYTES:
        result = np.ascontiguousarray(result).reshape(result.shape)
        if result.dtype == dtypes.STRING:
            reserve(opaque.size_of(result))
    return opaque.to_portable(result)
