"""The worker's threads give each result to its future, and keep nothing of a job that has ended."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

from fnmesh_worker import threads
from fnmesh_worker.threads import on_thread


def test_more_jobs_than_threads_all_run_unless_they_are_cancelled_first():
    release, ran = threading.Event(), []

    async def scenario():
        waiting = [on_thread(release.wait) for _ in range(threads._MAX_THREADS)]
        dropped, last = on_thread(ran.append, "dropped"), on_thread(ran.append, "last")
        for future in (dropped, waiting.pop()):
            future.cancel()
        release.set()
        assert all(await asyncio.gather(*waiting))
        await last

    asyncio.run(scenario())
    assert ran == ["last"]
    assert len(threads._threads) == threads._MAX_THREADS


def test_a_failure_keeps_no_argument_alive():
    async def scenario():
        argument = np.ones(3)
        gone = threading.Event()
        weakref.finalize(argument, gone.set)
        with pytest.raises(ValueError, match="reshape"):
            await on_thread(np.reshape, argument, 2)
        return gone

    gone = asyncio.run(scenario())
    gc.collect()
    assert gone.wait(10)
