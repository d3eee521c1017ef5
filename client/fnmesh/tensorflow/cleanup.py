"""Removes from a mesh what an object registered there, once the garbage collector has dropped the object."""

import contextlib
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable

from fnmesh_protos.errors import Error

# An equal function is often wrapped again at once, and should find its plans and compiled code still there.
_DELAY_SECONDS = 2


def when_dropped(owner: object, remove: Callable[[], None]) -> None:
    # The collector may run while its thread holds any lock, so it only queues the work.
    put = _queue().put
    weakref.finalize(owner, lambda: put((time.monotonic() + _DELAY_SECONDS, remove))).atexit = False


@functools.cache
def _queue() -> "queue.SimpleQueue[tuple[float, Callable[[], None]]]":
    removals: queue.SimpleQueue[tuple[float, Callable[[], None]]] = queue.SimpleQueue()

    def run(due: float, remove: Callable[[], None]) -> None:
        time.sleep(max(0, due - time.monotonic()))
        with contextlib.suppress(Error, ValueError):  # the mesh has been closed, or has lost the function
            remove()

    def serve() -> None:
        while True:
            run(*removals.get())

    threading.Thread(target=serve, name="fnmesh-cleanup", daemon=True).start()
    return removals
