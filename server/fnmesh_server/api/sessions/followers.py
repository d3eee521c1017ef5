"""Holds back the calls that follow one which itself still waits for its predecessor."""

from collections import deque
from collections.abc import Callable

from fnmesh_server.state.outcomes import CallKey


class Followers:
    """The core knows nothing of a call while it waits, so its followers cannot yet join it there."""

    def __init__(self) -> None:
        self._by_waiting_call: dict[CallKey, list[Callable[[], None]]] = {}
        self._released: deque[Callable[[], None]] = deque()

    def add(self, key: CallKey, predecessor: CallKey, join: Callable[[], None]) -> None:
        """Notes that a call waits, and calls `join` as soon as its predecessor does not."""
        followers = self._by_waiting_call.get(predecessor)
        self._by_waiting_call.setdefault(key, [])
        if followers is None:
            join()
        else:
            followers.append(join)

    def release(self, key: CallKey) -> None:
        """Notes that a call has started or ended. A long chain of them fails in a loop, not by recursion."""
        if (followers := self._by_waiting_call.pop(key, None)) is None:
            return
        is_outermost = not self._released
        self._released += followers
        while is_outermost and self._released:
            self._released[0]()
            self._released.popleft()
