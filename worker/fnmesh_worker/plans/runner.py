"""Runs an order on the worker's plans and values, as far as its results and its new states."""

import asyncio
import time
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.v1.link_pb2 import Run
from fnmesh_protos.values import Portable
from fnmesh_worker.devices import Device
from fnmesh_worker.memory.budget import reserve
from fnmesh_worker.plans.attempt import Attempt
from fnmesh_worker.plans.worker_plan import WorkerPlan
from fnmesh_worker.store import Store, is_on_wrong_device, is_slow_to_store, storable
from fnmesh_worker.threads import on_thread
from fnmesh_worker.values import opaque
from fnmesh_worker.values.opaque import variable_value

_QUICK_PACK_BYTES = 4 << 20

# A resource, its new state and its device.
_Write: TypeAlias = tuple[int, Any, Device]


class Outcome(NamedTuple):
    results: list[Portable]
    journal_values: list[tuple[Portable, bool]]  # of each write if the order asked, and whether it is edits
    states: dict[int, Any]  # to commit
    packed_from: float  # when the copies for all these began, by `time.perf_counter`


class Runner:
    def __init__(self, store: Store) -> None:
        self.plans: dict[int, asyncio.Future[WorkerPlan]] = {}
        self._store = store

    def can_run(self, order: Run) -> bool:
        """Returns whether the order's plan is built, and all its resources are here."""
        plan = self.plans.get(order.plan)
        return plan is not None and plan.done() and self._store.has_all(order.resources)

    async def run(self, attempt: Attempt, order: Run, tensors: list[Portable]) -> Outcome:
        building = self.plans[order.plan]
        plan = building.result() if building.done() else await asyncio.shield(building)
        states = [*map(self._store.get, order.resources)]
        if order.only_prepare:
            await attempt.compute(plan.prepare, states, attempt.control)
            return Outcome([], [], {}, time.perf_counter())
        inputs = [*map(opaque.from_portable, tensors), *states]
        for position, device in plan.homes.items():
            if position >= len(tensors) and is_on_wrong_device(inputs[position], device):
                resource = order.resources[position - len(tensors)]
                inputs[position] = await self._move_to_device(resource, inputs[position], device)
        results, new_states = await plan(inputs, attempt)
        writes: list[_Write] = []
        is_slow = plan.uses_gpu or sum(map(_bytes_to_pack, results)) > _QUICK_PACK_BYTES
        for (position, device), state in zip(plan.written, new_states):
            if state is not inputs[len(tensors) + position]:
                writes.append((order.resources[position], state, device))
                is_slow = is_slow or is_slow_to_store(state, plan.is_for_xla)
        if is_slow:
            return await attempt.compute(self._pack, order, results, writes, plan.is_for_xla)
        return self._pack(order, results, writes, plan.is_for_xla)

    async def _move_to_device(self, resource: int, state: Any, device: Device) -> Any:
        return self._store.move(resource, state, await on_thread(device.put, variable_value(state)))

    def _pack(self, order: Run, results: list[Any], writes: list[_Write], is_for_xla: bool) -> Outcome:
        """Makes every copy that the report and the commit need. Any thread may do it."""
        began = time.perf_counter()
        outcome = Outcome([*map(_packed, results)], [], {}, began)
        for resource, state, device in writes:
            if order.send_writes:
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
