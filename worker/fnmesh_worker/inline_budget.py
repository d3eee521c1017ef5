"""The time for which a stage may run inline, on the event loop, without holding the loop up.

A step that might take long first checks its estimated time against the budget. If that is too much, the
stage starts again on a thread, which is safe because a stage has no side effects.
"""

import math
import time
from contextvars import ContextVar

# The end of the budget, by `time.perf_counter`. A stage that runs on a thread has no limit.
DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OverBudgetError(Exception):
    """The work would overrun the inline budget, and must go to a thread."""


def seconds_left() -> float:
    return DEADLINE.get() - time.perf_counter()


def require(seconds: float = math.inf) -> None:
    """Raises OverBudgetError unless `seconds` are left. With no estimate, only a thread can do the work."""
    if seconds > seconds_left():
        raise OverBudgetError
