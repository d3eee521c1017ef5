"""Keeps in the journal which workers have joined, and who replaced each drained one."""

import time

from fnmesh_server import limits
from fnmesh_server.journal.writer import JournalWriter
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetRoster
from fnmesh_server.state.membership import Membership


class Roster:
    def __init__(self, catalog: Catalog, membership: Membership, journal: JournalWriter | None) -> None:
        self._catalog = catalog
        self._membership = membership
        self._journal = journal
        self._is_restored = False
        self._awaited: set[str] = set()  # those of the last coordinator that have not come back
        self._awaited_until = float("inf")

    def restore(self) -> None:
        """Tells the membership what the recovered catalog says of the workers."""
        self._membership.restore(
            [resource.info.device for resource in self._catalog.resources()],
            self._catalog.roster.replacements,
        )
        self._awaited, self._is_restored = set(self._catalog.roster.joined), True

    def start_waiting(self) -> None:
        """Takes the news that workers can now join."""
        self._awaited_until = time.monotonic() + limits.REATTACH_SECONDS

    @property
    def is_settled(self) -> bool:
        """Whether the last coordinator's workers are back, or have had their time.

        Until then, a call could be refused or placed for want of a worker that is about to attach.
        """
        if self._awaited and (
            self._membership.are_up(self._awaited) or time.monotonic() > self._awaited_until
        ):
            self._awaited = set()
        return not self._awaited

    def save(self) -> None:
        """Adds any change to the journal's next write."""
        if self._journal is None or not self._is_restored or not self.is_settled:
            return
        joined = (worker.name for worker in self._membership.connected() if not worker.is_supervised)
        roster = SetRoster(tuple(joined), self._membership.replacements_of_removed())
        if roster != self._catalog.roster:
            self._catalog.apply(roster)
            self._journal.write_later(roster)
