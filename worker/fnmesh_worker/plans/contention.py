"""Tells whether a call has the worker to itself, so that no other would wait if it held the event loop."""

import math

# A call that begins sooner than this after another has ended was already waiting for it.
_TURNAROUND_SECONDS = 0.0002
# Calls count as alone once none has met another for this long.
_ALONE_SECONDS = 0.1


class Contention:
    def __init__(self) -> None:
        self._running = 0
        self._ended_at = self._met_at = -math.inf

    def on_begin(self, now: float) -> bool:
        """Returns whether the call that begins is alone."""
        if self._running or now < self._ended_at + _TURNAROUND_SECONDS:
            self._met_at = now
        self._running += 1
        return now > self._met_at + _ALONE_SECONDS

    def on_end(self, now: float) -> None:
        self._running -= 1
        self._ended_at = now
