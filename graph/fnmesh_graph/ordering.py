"""Puts things after those that they need. Each is known by its position in a list."""

import heapq
from collections.abc import Sequence

_SHOWN_STEPS = 8


class Cycle(Exception):
    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions  # each needs the next, and the last needs the first

    def describe(self, names: Sequence[str]) -> str:
        shown = [names[position] for position in self.positions[:_SHOWN_STEPS]]
        return " <- ".join([*shown, "..." if len(self.positions) > _SHOWN_STEPS else shown[0]])


def topological(sources: Sequence[Sequence[int]]) -> Sequence[int]:
    """Returns every position after its `sources`, and otherwise in ascending order. Raises `Cycle`."""
    if all(source < position for position, needed in enumerate(sources) for source in needed):
        return range(len(sources))
    users: list[list[int]] = [[] for _ in sources]
    for position, needed in enumerate(sources):
        for source in needed:
            users[source].append(position)
    waiting = [len(needed) for needed in sources]
    ready = [position for position, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(sources):
        raise Cycle(_find_cycle(sources, waiting))
    return order


def _find_cycle(sources: Sequence[Sequence[int]], waiting: Sequence[int]) -> list[int]:
    steps: dict[int, int] = {}
    position = next(position for position, count in enumerate(waiting) if count)
    while position not in steps:
        steps[position] = len(steps)
        position = next(source for source in sources[position] if waiting[source])
    return list(steps)[steps[position] :]
