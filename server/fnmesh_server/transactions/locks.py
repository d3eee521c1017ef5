"""Locks on resources: all at once, first come first served, shared for reading and exclusive for writing."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

Owner = TypeVar("Owner", bound=Hashable)
# For each thing to lock, whether the lock is exclusive.
Claims: TypeAlias = Mapping[Any, bool]


class Locks(Generic[Owner]):
    """An owner joins the queues of all its resources in one step, so no two can wait for each other.

    Each method returns the owners that have just come to hold all that they claimed.
    """

    def __init__(self) -> None:
        # By resource, and only where there are any. True stands for a writer.
        self._holders: dict[Hashable, dict[Owner, bool]] = {}
        self._waiting: dict[Hashable, OrderedDict[Owner, bool]] = {}
        self._claims: dict[Owner, Claims] = {}
        self._lacking: dict[Owner, int] = {}

    def acquire(self, owner: Owner, claims: Claims) -> list[Owner]:
        lacking = 0
        for resource, writes in claims.items():
            if resource not in self._holders:
                self._holders[resource] = {owner: writes}
            elif resource not in self._waiting and self._admits(resource, writes):
                self._holders[resource][owner] = writes
            else:
                self._waiting.setdefault(resource, OrderedDict())[owner] = writes
                lacking += 1
        self._claims[owner], self._lacking[owner] = claims, lacking
        return [] if lacking else [owner]

    def covers(self, owner: Owner, claims: Claims) -> bool:
        held = self._claims[owner]
        return all(resource in held and held[resource] >= writes for resource, writes in claims.items())

    def narrow(self, owner: Owner, claims: Claims) -> list[Owner]:
        """Keeps only `claims`, which what the owner holds must cover."""
        before, self._claims[owner] = self._claims[owner], claims
        for resource, writes in claims.items():
            self._holders[resource][owner] = writes
        self._leave(owner, [resource for resource in before if resource not in claims])
        return self._grant(before)

    def release(self, owner: Owner) -> list[Owner]:
        """Gives up what the owner holds, and its places in the queues."""
        claims = self._claims.pop(owner)
        del self._lacking[owner]
        self._leave(owner, claims)
        return self._grant(claims)

    def holds(self, owner: Owner) -> bool:
        return not self._lacking[owner]

    def ahead_of(self, owner: Owner, most: int) -> set[Owner]:
        """Returns the owners that get a lock before it does. It stops once it has found more than `most`."""
        found: set[Owner] = set()
        for resource in self._claims[owner]:
            if owner in (waiting := self._waiting.get(resource, ())):
                for other in itertools.chain(self._holders[resource], waiting):
                    if other is owner or len(found) > most:
                        break
                    found.add(other)
        return found

    def is_held(self, resource: Hashable) -> bool:
        return resource in self._holders

    def held(self) -> list[Hashable]:
        """Returns all that anyone holds, which includes all that anyone waits for."""
        return list(self._holders)

    def is_awaited(self, owner: Owner) -> bool:
        """Returns whether others wait for anything that the owner holds."""
        return any(resource in self._waiting for resource in self._claims[owner])

    def is_idle(self) -> bool:
        return not self._holders and not self._waiting and not self._claims

    def _admits(self, resource: Hashable, writes: bool) -> bool:
        holders = self._holders.get(resource)
        return not holders or not (writes or next(iter(holders.values())))

    def _leave(self, owner: Owner, resources: Iterable[Hashable]) -> None:
        for resource in resources:
            holders = self._holders[resource]
            if holders.pop(owner, None) is None:
                del self._waiting[resource][owner]
            elif not holders:
                del self._holders[resource]

    def _grant(self, resources: Iterable[Hashable]) -> list[Owner]:
        granted = []
        for resource in [resource for resource in resources if resource in self._waiting]:
            waiting = self._waiting[resource]
            while waiting and self._admits(resource, next(iter(waiting.values()))):
                owner, writes = waiting.popitem(last=False)
                self._holders.setdefault(resource, {})[owner] = writes
                self._lacking[owner] -= 1
                if not self._lacking[owner]:
                    granted.append(owner)
            if not waiting:
                del self._waiting[resource]
        return granted
