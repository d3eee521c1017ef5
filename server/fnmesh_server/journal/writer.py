"""Writes changes to the journal by group commit: all that arrive during one sync share the next."""

import asyncio
import functools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from fnmesh_protos.errors import Error
from fnmesh_protos.values import Portable
from fnmesh_server.journal import records
from fnmesh_server.state.changes import Change
from fnmesh_storage import journal
from fnmesh_storage.journal import Delete, Journal

log = logging.getLogger(__name__)

T = TypeVar("T")
_Write: TypeAlias = tuple[Sequence[journal.Change], Callable[[Error | None], None]]


@dataclass
class Totals:
    syncs: int = 0
    seconds: float = 0  # of writing and syncing
    bytes: int = 0
    refusals: int = 0  # batches for which the disk had no room


class JournalWriter:
    def __init__(self, stored: Journal) -> None:
        self.totals = Totals()
        self._journal = stored
        self._thread = ThreadPoolExecutor(1, "journal")
        self._pending: list[_Write] = []
        self._deferred: list[journal.Change] = []
        self._writing: asyncio.Task[None] | None = None

    def write(self, changes: Sequence[Change], then: Callable[[Error | None], None]) -> None:
        """Calls back, in order, once the changes are synced, or with the reason why none was stored."""
        self._pending.append(([write for change in changes for write in records.encode(change)], then))
        if self._writing is None:
            self._writing = asyncio.create_task(self._write_groups())

    def write_later(self, change: Change) -> None:
        """Adds a change that a crash may lose to the next sync, ahead of any that is asked for later."""
        self._deferred += records.encode(change)

    def flush(self) -> None:
        if self._deferred:
            self.write([], lambda _: None)

    async def values(self, number: int) -> AsyncIterator[Portable]:
        """Yields a resource's stored value, and then each set of edits to it."""
        for position in await self._on_thread(lambda: self._journal.records(records.value_key(number))):
            yield records.unpack(await self._on_thread(functools.partial(self._journal.read, position)))[1][0]

    def size(self) -> int:
        return self._journal.size()

    async def close(self) -> None:
        self.flush()
        if self._writing is not None:
            await self._writing
        await self._on_thread(self._journal.close)

    async def _write_groups(self) -> None:
        try:
            while self._pending:
                group, self._pending = self._pending, []
                deferred, self._deferred = self._deferred, []
                first, *errors = await self._on_thread(
                    functools.partial(self._write_group, [deferred, *(changes for changes, _ in group)])
                )
                if first is not None:
                    self._deferred[:0] = deferred
                for (_, then), error in zip(group, errors):
                    then(error)
        except Exception:
            # Neither success nor failure can be reported. A restart finds out which it was.
            log.critical("the journal cannot be trusted any more, so the coordinator stops", exc_info=True)
            os._exit(1)
        self._writing = None

    def _write_group(self, batches: Sequence[Sequence[journal.Change]]) -> list[Error | None]:
        try:
            if any(batches):
                self._sync([change for changes in batches for change in changes])
        except Error as error:
            self.totals.refusals += len(batches) == 1
            # A write that does not fit the disk must not fail the small ones beside it.
            return [error] if len(batches) == 1 else [self._write_group([changes])[0] for changes in batches]
        return [None] * len(batches)

    def _sync(self, changes: Sequence[journal.Change]) -> None:
        started = time.perf_counter()
        self._journal.write(changes)
        self.totals.syncs += 1
        self.totals.seconds += time.perf_counter() - started
        self.totals.bytes += sum(
            len(part) for change in changes if not isinstance(change, Delete) for part in change.data
        )

    def _on_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work)
