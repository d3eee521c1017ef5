"""Counts values by the bucket that each falls in."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence

SECONDS = (*(step / 10**power for power in range(4, -2, -1) for step in (1, 2.5, 5)), 100.0, 300.0)
ROWS = tuple(1 << power for power in range(13))
STEPS = (0, 1, 2, 3, 4, 8, 16, 32, 64)


class Histogram:
    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def buckets(self, scale: float = 1) -> list[tuple[str, int]]:
        """Returns each bound, times `scale`, with the number of values up to it."""
        edges = (*(str(round(bound * scale, 9)) for bound in self.bounds), "+Inf")
        return list(zip(edges, itertools.accumulate(self.counts)))
