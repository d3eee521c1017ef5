"""Locks on resources: all at once, first come first served, shared for reading and exclusive for writing."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Owner = TypeVar("Owner", bound=Hashable)


@dataclass
class _Lock(Generic[Owner]):
    holders: dict[Owner, bool] = field(default_factory=dict)  # True for a writer
    waiting: OrderedDict[Owner, bool] = field(default_factory=OrderedDict)


class Locks(Generic[Owner]):
    """An owner joins the queues of all its resources in one step, so no two can wait for each other.

    Each method returns the owners that have just come to hold all that they claimed.
    """

    def __init__(self) -> None:
        self._locks: dict[Hashable, _Lock[Owner]] = {}
        self._claims: dict[Owner, Mapping[Hashable, bool]] = {}
        self._lacking: dict[Owner, int] = {}

    def acquire(self, owner: Owner, claims: Mapping[Hashable, bool]) -> list[Owner]:
        """`claims` says for each resource whether the owner will write it."""
        self._claims[owner], self._lacking[owner] = claims, len(claims)
        for resource, writes in claims.items():
            if resource not in self._locks:
                self._locks[resource] = _Lock()
            self._locks[resource].waiting[owner] = writes
        return self._grant(claims) if claims else [owner]

    def covers(self, owner: Owner, claims: Mapping[Hashable, bool]) -> bool:
        held = self._claims[owner]
        return all(resource in held and held[resource] >= writes for resource, writes in claims.items())

    def narrow(self, owner: Owner, claims: Mapping[Hashable, bool]) -> list[Owner]:
        """Keeps only `claims`, which what the owner holds must cover."""
        before, self._claims[owner] = self._claims[owner], claims
        for resource in before:
            if resource in claims:
                self._locks[resource].holders[owner] = claims[resource]
            else:
                del self._locks[resource].holders[owner]
        return self._grant(before)

    def release(self, owner: Owner) -> list[Owner]:
        """Gives up what the owner holds, and its places in the queues."""
        claims = self._claims.pop(owner)
        del self._lacking[owner]
        for resource in claims:
            self._locks[resource].holders.pop(owner, None)
            self._locks[resource].waiting.pop(owner, None)
        return self._grant(claims)

    def is_idle(self) -> bool:
        return not self._locks and not self._claims

    def _grant(self, resources: Mapping[Hashable, bool]) -> list[Owner]:
        granted = []
        for resource in resources:
            lock = self._locks[resource]
            while lock.waiting:
                owner, writes = next(iter(lock.waiting.items()))
                if lock.holders and (writes or next(iter(lock.holders.values()))):
                    break
                lock.holders[owner] = lock.waiting.pop(owner)
                self._lacking[owner] -= 1
                if not self._lacking[owner]:
                    granted.append(owner)
            if not lock.holders:
                del self._locks[resource]
        return granted
