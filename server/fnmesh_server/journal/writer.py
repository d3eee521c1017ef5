"""Writes changes to the journal by group commit: all that arrive during one sync share the next.

While the journal's database is away, the changes wait in their order.
"""

import asyncio
import functools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from fnmesh_protos.errors import Error
from fnmesh_protos.values import Portable
from fnmesh_server.journal import records, recovery
from fnmesh_server.state.changes import Change
from fnmesh_storage import journal
from fnmesh_storage.journal import Delete, Journal, SupersededError, UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_RECONNECT_SECONDS = 0.1
_CLOSE_SECONDS = 5


@dataclass
class Totals:
    syncs: int = 0
    seconds: float = 0  # of writing and syncing
    bytes: int = 0
    refusals: int = 0  # batches for which the disk had no room


@dataclass(eq=False, slots=True)
class Write:
    changes: Sequence[journal.Change]
    then: Callable[[Error | None], None]
    goes_alone: bool = False  # a write that does not fit the disk must not fail the small ones beside it
    withdrawal: Error | None = None  # its answer, if it would have to wait for the database


class JournalWriter:
    def __init__(self, on_superseded: Callable[[], None]) -> None:
        """`on_superseded` is told when another coordinator has taken over.

        No write is answered after that.
        """
        self.totals = Totals()
        self._on_superseded = on_superseded
        self._journal: Journal | None = None
        self._thread = ThreadPoolExecutor(1, "journal")
        self._pending: list[Write] = []
        self._deferred: list[journal.Change] = []
        self._writing: asyncio.Task[None] | None = None
        self._is_away = False

    async def open(self, open_journal: Callable[[], Journal]) -> list[Change]:
        """Opens the journal, and returns the changes that rebuild the catalog."""
        stored = self._journal = await self._on_thread(open_journal)
        return await self._on_thread(functools.partial(recovery.recover, stored))

    def write(self, changes: Sequence[Change], then: Callable[[Error | None], None]) -> Write:
        """Calls back, in order, once the changes are synced, or with the reason why none was stored."""
        encoded = [write for change in changes for write in records.encode(change)]
        if self._deferred:
            deferred, self._deferred = self._deferred, []
            self._pending.append(Write(deferred, functools.partial(self._defer_again, deferred)))
        self._pending.append(write := Write(encoded, then))
        if self._writing is None:
            self._writing = asyncio.create_task(self._write_groups())
        return write

    def write_later(self, change: Change) -> None:
        """Adds a change that a crash may lose to the next sync, ahead of any that is asked for later."""
        self._deferred += records.encode(change)

    def flush(self) -> None:
        if self._deferred:
            self.write([], lambda _: None)

    def withdraw(self, write: Write, error: Error) -> None:
        """Has a write fail with the error rather than wait for the database, if it is surely not stored."""
        write.withdrawal = error
        if self._is_away:
            self._drop_withdrawn()

    async def values(self, number: int) -> AsyncIterator[tuple[Portable, bool]]:
        """Yields a resource's stored value and then each set of edits to it, and whether it is the last."""
        positions = await self._read(self._opened.records, records.value_key(number))
        for position in positions:
            yield (
                records.unpack(await self._read(self._opened.read, position))[1][0],
                position == positions[-1],
            )

    def size(self) -> int:
        return 0 if self._journal is None else self._journal.size()

    async def close(self) -> None:
        """Finishes the writes, unless the database is away or hangs."""
        self.flush()
        if self._writing is not None and not self._is_away:
            await asyncio.wait([self._writing], timeout=_CLOSE_SECONDS)
        if self._writing is not None:
            self._writing.cancel()
        elif self._journal is not None:
            await asyncio.wait([self._on_thread(self._journal.close)], timeout=_CLOSE_SECONDS)

    @property
    def _opened(self) -> Journal:
        assert self._journal is not None
        return self._journal

    async def _write_groups(self) -> None:
        try:
            while self._pending:
                count = 1 if self._pending[0].goes_alone else len(self._pending)
                group, self._pending = self._pending[:count], self._pending[count:]
                await self._write_group(group)
        except SupersededError:
            self._is_away = True
            self._on_superseded()
            return
        except Exception:
            # Neither success nor failure can be reported. A restart finds out which it was.
            log.critical("the journal cannot be trusted any more, so the coordinator stops", exc_info=True)
            os._exit(1)
        self._writing = None

    async def _write_group(self, group: list[Write]) -> None:
        changes, before = [change for write in group for change in write.changes], self._opened.batch
        try:
            if changes:
                await self._on_thread(functools.partial(self._sync, changes))
        except UnreachableError as error:
            if not error.may_have_committed:
                self._pending[:0] = group
            await self._await_database(error)
            if not error.may_have_committed:
                return
            if self._opened.batch == before:
                self._pending[:0] = group
                self._drop_withdrawn()
                return
        except SupersededError:
            raise
        except Error as error:
            self._refuse(group, error)
            return
        for write in group:
            write.then(None)

    def _refuse(self, group: list[Write], error: Error) -> None:
        if len(group) == 1:
            self.totals.refusals += 1
            group[0].then(error)
            return
        for write in group:
            write.goes_alone = True
        self._pending[:0] = group

    def _defer_again(self, changes: Sequence[journal.Change], error: Error | None) -> None:
        if error is not None:
            self._deferred[:0] = changes

    def _drop_withdrawn(self) -> None:
        withdrawn = [write for write in self._pending if write.withdrawal is not None]
        self._pending = [write for write in self._pending if write.withdrawal is None]
        for write in withdrawn:
            write.then(write.withdrawal)

    async def _read(self, read: Callable[[Any], T], what: object) -> T:
        while True:
            try:
                return await self._on_thread(functools.partial(read, what))
            except UnreachableError:
                await self._reconnect()

    async def _await_database(self, cause: Error) -> None:
        log.warning("writes wait for the database: %s", cause)
        self._is_away = True
        self._drop_withdrawn()
        await self._reconnect()
        self._is_away = False
        log.warning("writes go on")

    async def _reconnect(self) -> None:
        while True:
            try:
                return await self._on_thread(self._opened.reconnect)
            except UnreachableError:
                await asyncio.sleep(_RECONNECT_SECONDS)

    def _sync(self, changes: Sequence[journal.Change]) -> None:
        started = time.perf_counter()
        self._opened.write(changes)
        self.totals.syncs += 1
        self.totals.seconds += time.perf_counter() - started
        self.totals.bytes += sum(
            len(part) for change in changes if not isinstance(change, Delete) for part in change.data
        )

    def _on_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work)
