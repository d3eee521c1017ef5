"""Copies a mesh's state from one journal to another, which may be of the other kind."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fnmesh_protos.errors import Error, failed_precondition, not_found
from fnmesh_protos.settings import LEASE_SECONDS, is_database
from fnmesh_storage.journal.base import Append, Journal
from fnmesh_storage.journal.folder import FolderJournal

_POLL_SECONDS = 0.1


@dataclass
class _Records:
    """All of a journal, as the changes that make it. Only one record is in memory at a time."""

    journal: Journal
    count: int = 0
    bytes: int = 0

    def __iter__(self) -> Iterator[Append]:
        self.count = self.bytes = 0
        for key in self.journal.keys(""):
            for record in map(self.journal.read, self.journal.records(key)):
                self.count, self.bytes = self.count + 1, self.bytes + len(record)
                yield Append(key, [record.data])


def copy_state(source: str, destination: str) -> str:
    """Copies all or nothing, and returns a line that says what it did. No coordinator may be using either."""
    if source == destination:
        raise failed_precondition("the source and the destination are the same; name another destination")
    with opened(source, must_exist=True) as old, opened(destination) as new:
        if new.keys(""):
            raise failed_precondition(f"{new.name} holds a mesh's state already; give an empty one")
        new.write(records := _Records(old))
        return f"copied {records.count:,} records, of {records.bytes:,} bytes, from {old.name} to {new.name}"


@contextlib.contextmanager
def opened(place: str, must_exist: bool = False) -> Iterator[Journal]:
    """Opens the journal in a folder or at a URL for the block, or refuses if a coordinator is using it."""
    if is_database(place):
        yield from _opened_database(place, must_exist)
        return
    if must_exist and not Path(place, "journal.db").is_file():
        raise not_found(f"{place} holds no mesh's state; give the folder that --state named")
    with contextlib.closing(FolderJournal(Path(place), upgrades=not must_exist)) as journal:
        yield journal


def _opened_database(url: str, must_exist: bool) -> Iterator[Journal]:
    from fnmesh_storage.journal.lease import Lease
    from fnmesh_storage.journal.postgres import PostgresJournal

    # It is never renewed. A coordinator that starts meanwhile takes over, and the fence then fails the copy.
    lease = Lease(url, LEASE_SECONDS)
    with contextlib.closing(lease.database) as database:
        database.connect()
        if must_exist and not database.has_tables():
            raise not_found(f"{database.name} holds no mesh's state; give the URL that --state named")
        database.prepare_tables()
        while not lease.try_to_acquire("a copy"):
            if lease.rival:
                raise failed_precondition(
                    f"the coordinator at {lease.rival} is using {database.name}; "
                    "stop it and its standbys first"
                )
            time.sleep(_POLL_SECONDS)
        try:
            with contextlib.closing(PostgresJournal(url, lease.epoch)) as journal:
                yield journal
        finally:
            with contextlib.suppress(Error):
                lease.release()
