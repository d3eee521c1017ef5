"""Lets a stage run on the event loop at no risk of holding it up.

Whatever might take long first asks for the time. If that is refused, the stage starts again on a
thread, which is safe because it is pure.
"""

import math
import time
from contextvars import ContextVar

# By `time.perf_counter`. Threads have none.
DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class NoTimeError(Exception):
    """The work must go to a thread."""


def seconds_left() -> float:
    return DEADLINE.get() - time.perf_counter()


def need(seconds: float = math.inf) -> None:
    """By default, asks for a time that nobody can tell in advance."""
    if seconds > seconds_left():
        raise NoTimeError
