"""Helpers for long operations that mix the event loop with blocking reads and writes."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Apart from the loop's own pool, so that slow storage cannot hold up registrations.
_THREADS = ThreadPoolExecutor(64, "storage")
# Packing this much takes about as long as the trip to a thread and back.
_LARGE_BYTES = 1 << 20


def on_thread(work: Callable[..., T], *args: object) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, *args)


async def on_thread_if_large(size: int, work: Callable[..., T], *args: object) -> T:
    """Does work on so many bytes, off the event loop if that is worth the trip."""
    return await on_thread(work, *args) if size > _LARGE_BYTES else work(*args)


async def uninterrupted(work: Awaitable[T]) -> T:
    """Awaits the work, and puts off any cancellation until it is over."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])


async def first_of(*waits: Awaitable[object]) -> None:
    """Returns when any has ended, and cancels the others."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
