"""Where work goes that could hold up the event loop.

The trip to a thread and back is on the path of most calls. Through `ThreadPoolExecutor` and its second kind
of future, it takes about 0.1 ms longer.
"""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
_Job: TypeAlias = tuple["asyncio.Future[Any]", Callable[..., Any], tuple[Any, ...]]

# Threads are made on demand, and there are enough that long calls leave some for short ones.
_MAX_THREADS = 256

_lock = threading.Lock()
_threads: list[threading.Thread] = []
# The queue of each thread that has no job. The last one worked most recently, so its caches are warmest.
_idle: list[queue.SimpleQueue[_Job]] = []
_waiting: deque[_Job] = deque()  # the jobs that found every thread busy


def on_thread(function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    """Calls a function on another thread, unless the future is cancelled before that begins."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    job = future, function, args
    with _lock:
        if _idle:
            _idle.pop().put(job)
        elif len(_threads) < _MAX_THREADS:
            _start_thread().put(job)
        else:
            _waiting.append(job)
    return future


def _start_thread() -> queue.SimpleQueue[_Job]:
    jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
    thread = threading.Thread(target=_work, args=(jobs,), name=f"stage_{len(_threads)}", daemon=True)
    thread.start()
    _threads.append(thread)
    return jobs


def _work(jobs: queue.SimpleQueue[_Job]) -> None:
    while True:
        _run(jobs, *jobs.get())


def _run(
    jobs: queue.SimpleQueue[_Job],
    future: "asyncio.Future[Any]",
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    try:
        outcome = future.set_result, None if future.cancelled() else function(*args)
    except BaseException as error:
        outcome = future.set_exception, error
    with _lock:
        if _waiting:
            jobs.put(_waiting.popleft())
        else:
            _idle.append(jobs)
    with contextlib.suppress(RuntimeError):  # the loop has ended
        future.get_loop().call_soon_threadsafe(_settle, future, *outcome)
    del future, outcome  # an error's traceback has this frame, and would keep the error in a cycle


def _settle(future: "asyncio.Future[Any]", settle: Callable[[Any], None], value: Any) -> None:
    if not future.cancelled():
        settle(value)
