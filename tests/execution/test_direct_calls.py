"""A call from a front end may hold the event loop for longer only while it has the worker to itself."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from fnmesh_protos.v1.link_pb2 import Message, Run
from fnmesh_worker import inline_budget
from fnmesh_worker.memory.budget import Budget
from fnmesh_worker.plans import direct_calls
from fnmesh_worker.plans.attempt import Attempt


def test_calls_are_alone_until_they_meet_other_work(monkeypatch):
    clock, were_alone, link, budget = SimpleNamespace(now=100.0), [], mock.Mock(), Budget(0)
    monkeypatch.setattr(direct_calls, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    async def run(attempt, order, tensors):
        were_alone.append(attempt.quick_seconds == inline_budget.QUICK_SECONDS_ALONE)
        await asyncio.gather(*tensors)
        return SimpleNamespace(results=[])

    runner = SimpleNamespace(can_run=lambda order: True, run=run)
    calls = direct_calls.DirectCalls(runner, lambda n: Attempt(n, "", None, budget), lambda garbage: None)

    async def is_alone(after, *waits):
        clock.now += after
        calls.on_message(link, Message(run=Run(attempt=len(were_alone))), waits)
        await asyncio.sleep(0)
        return were_alone[-1]

    async def scenario():
        assert await is_alone(1)
        assert await is_alone(0.001)
        assert not await is_alone(0)  # it waited for the last
        assert not await is_alone(0.001)
        assert await is_alone(1)
        clock.now += 1
        calls.note_other_work()
        assert not await is_alone(0.001)
        assert await is_alone(1, asyncio.Future())
        assert not await is_alone(1)

    asyncio.run(scenario())
