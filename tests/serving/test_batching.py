"""The batcher against a plain function, and then on a mesh."""

import asyncio
import random
import time

import numpy as np
import pytest

from fnmesh.handles.loading import batching_parameters
from fnmesh_protos.errors import invalid
from fnmesh_server.serving.batching import Batcher, BatchingPolicy
from tests.server.support import refused

NEVER = 10**9


class Doubler:
    """Doubles its input once `open` is set, and refuses a negative number."""

    def __init__(self, **parameters):
        self.batches, self.open, self.stopped = [], asyncio.Event(), 0
        self.open.set()
        self.batcher = Batcher(
            BatchingPolicy.of(batching_parameters(parameters)), self._run, lambda rows: None
        )

    def start(self, x, **options):
        return asyncio.ensure_future(self.batcher([np.array(x)], **options))

    async def _run(self, inputs):
        self.batches.append(inputs[0].tolist())
        try:
            await asyncio.sleep(0)
            await self.open.wait()
        except asyncio.CancelledError:
            self.stopped += 1
            raise
        if (inputs[0] < 0).any():
            raise invalid("a number is negative")
        return [inputs[0] * 2]


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(40))
def test_every_call_gets_its_own_answer(seed):
    chance = random.Random(seed)
    most, splits = chance.randint(1, 6), chance.random() < 0.5
    sizes = sorted({*chance.sample(range(1, most + 1), 1), most}) if chance.random() < 0.5 else []

    async def play():
        model = Doubler(
            max_batch_size=20 if splits else most,
            max_execution_batch_size=most,
            enable_large_batch_splitting=splits,
            allowed_batch_sizes=sizes,
            max_enqueued_batches=1000,
            num_batch_threads=chance.randint(1, 3),
            batch_timeout_micros=chance.choice([0, 500]),
        )
        calls = []
        for _ in range(30):
            shape = chance.randint(1, 20 if splits else most), chance.randint(1, 2)
            x = np.random.default_rng(len(calls)).integers(0, 100, shape) - 100 * (chance.random() < 0.1)
            calls.append((x, model.start(x)))
            if chance.random() < 0.3:
                await asyncio.sleep(0)
            if chance.random() < 0.1:
                chance.choice(calls)[1].cancel()
        await asyncio.wait([call for _, call in calls])
        for x, call in calls:
            if not call.cancelled():
                assert call.exception() if x.min() < 0 else np.array_equal(call.result()[0], x * 2)
        assert not model.batcher.calls

    asyncio.run(play())


def test_batches_are_padded_and_split_as_in_tensorflow_serving():
    async def play():
        model = Doubler(max_batch_size=2, pad_variable_length_inputs=True, batch_timeout_micros=NEVER)
        short, _ = await asyncio.gather(model.start([[7, 1]]), model.start([[2, 3, 4]]))
        assert (model.batches, short[0].tolist()) == ([[[7, 1, 7], [2, 3, 4]]], [[14, 2, 14]])

        model = Doubler(max_batch_size=9, enable_large_batch_splitting=True, allowed_batch_sizes=[2, 4])
        (y,) = await model.start([1, 2, 3, 4, 5])
        assert (model.batches, y.tolist()) == ([[1, 2, 3, 4], [5, 5]], [2, 4, 6, 8, 10])
        with refused("INVALID_ARGUMENT", "Task size 10 is larger than maximum input batch size 9"):
            await model.start([1] * 10)
        assert (await model.start(4))[0] == 8

    asyncio.run(play())


def test_a_full_queue_refuses_and_an_expired_call_never_starts():
    async def play():
        model = Doubler(max_batch_size=2, max_enqueued_batches=1, num_batch_threads=1)
        model.open.clear()
        running, expired, waiting = (
            model.start([1]),
            model.start([2], deadline=time.perf_counter()),
            model.start([3]),
        )
        with refused("UNAVAILABLE", "queue to which this task was submitted is full"):
            await model.start([4])
        await settle()
        running.cancel()
        await settle()
        model.open.set()
        assert ((await waiting)[0].tolist(), model.batches, model.stopped) == ([6], [[1], [3]], 1)
        expired.cancel()

    asyncio.run(play())


def test_concurrent_calls_on_a_mesh_run_together_and_a_bad_one_fails_alone(mesh, assorted):
    with refused("INVALID_ARGUMENT", "must rise, and end with max_batch_size"):
        mesh.load(assorted, batching={"max_batch_size": 4, "allowed_batch_sizes": [2]})
    with refused("INVALID_ARGUMENT", "no field named"):
        mesh.load(assorted, batching={"size": 4})
    model = mesh.load(assorted, batching={"max_batch_size": 3, "batch_timeout_micros": NEVER})
    call = model.signatures["batched"].submit
    answers = [future.result() for future in [call(ids=[[id]]) for id in range(3)]]
    assert [(own["weight"].item(), own["rows"].item()) for own in answers] == [(1, 3), (2, 3), (3, 3)]
    good, bad, other = (call(ids=[[id]]) for id in (0, 9, 2))
    assert (good.result()["weight"], other.result()["weight"], bad.exception().code.name) == (
        1,
        3,
        "INVALID_ARGUMENT",
    )
    assert call(ids=[[0]]).cancel()
    model.unload()
