"""Where work goes that could hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Threads are made on demand, and there are enough that long calls leave some for short ones.
_THREADS = ThreadPoolExecutor(256, "stage")


def on_thread(function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_THREADS, function, *args)
