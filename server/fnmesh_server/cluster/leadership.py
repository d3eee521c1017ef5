"""Whether this coordinator may speak for the mesh.

Those that share a database elect one leader through it.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.settings import ServerSettings
from fnmesh_storage.journal import FolderJournal, Journal, UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_WATCH_SECONDS = 0.1
_RENEWALS_PER_LEASE = 10
_LONGEST_PAUSE_SECONDS = 0.5  # workers that hear of no renewal for much longer look for another leader
# A wrong URL should fail soon, and a database that is just starting should not.
_FIRST_CONTACT_SECONDS = 10
_LEAST_PATIENCE_SECONDS = 1


class Leadership:
    """That of a coordinator with a folder or with no state, which has no rival."""

    is_elected = False

    def __init__(self, settings: ServerSettings) -> None:
        self.is_superseded = asyncio.Event()
        self.on_renewal: Callable[[], None]
        self._settings = settings

    @property
    def epoch(self) -> int:
        """Its number in the series of a database's leaders, or 0."""
        return 0

    @property
    def is_certain(self) -> bool:
        """Whether no other coordinator can have taken over by now."""
        return True

    @property
    def is_database_away(self) -> bool:
        return False

    @property
    def is_standing_by(self) -> bool:
        return False

    async def win(self, address: str, on_standing_by: Callable[[], None]) -> None:
        """Waits until it leads. `on_standing_by` is told once if that may take long."""

    def open_journal(self) -> Journal:
        """Opens the journal, once it leads. This blocks."""
        return FolderJournal(Path(self._settings.state or ""))

    def step_down(self, why: str = "another coordinator has taken over") -> None:
        """Has the process give up all that it holds, and start again as a standby."""
        if not self.is_superseded.is_set():
            log.warning("%s; this one stands by", why)
            self.is_superseded.set()

    async def resign(self) -> None:
        """Lets a standby take over at once."""


class Election(Leadership):
    """That of a coordinator with a database, which leads while it holds the database's lease."""

    is_elected = True

    def __init__(self, settings: ServerSettings) -> None:
        from fnmesh_storage.journal.lease import Lease

        super().__init__(settings)
        self._url = settings.state or ""
        self._lease = Lease(self._url, settings.lease_seconds)
        self._thread = ThreadPoolExecutor(1, "lease")
        self._failures = 0  # to reach the database, in a row
        self._renewing: asyncio.Task[None] | None = None

    @property
    def epoch(self) -> int:
        return self._lease.epoch

    @property
    def is_certain(self) -> bool:
        return self._lease.is_valid

    @property
    def is_database_away(self) -> bool:
        # One failure may only show that this process was frozen while it asked.
        return self._failures > 1

    @property
    def is_standing_by(self) -> bool:
        return not self.epoch

    async def win(self, address: str, on_standing_by: Callable[[], None]) -> None:
        began, has_said = time.monotonic(), False
        has_reached = self._settings.has_led
        while True:
            try:
                if await self._ask(functools.partial(self._lease.try_to_acquire, address)):
                    break
                has_reached = True
            except UnreachableError as error:
                if not has_reached and time.monotonic() - began > _FIRST_CONTACT_SECONDS:
                    error.message += "; check --state, and that the database is running"
                    raise
            if self._lease.rival and self._settings.parent:
                raise failed_precondition(
                    f"another coordinator, at {self._lease.rival}, is using {self._lease.database.name}; "
                    "connect to it, or give this mesh its own database"
                )
            # One that only waits out the lease of a dead leader will lead in a moment.
            is_slow = time.monotonic() - began > _FIRST_CONTACT_SECONDS and not self._settings.parent
            if (self._lease.rival or self._settings.has_led or is_slow) and not has_said:
                has_said = True
                on_standing_by()
            await asyncio.sleep(_WATCH_SECONDS)
        log.info("this coordinator leads, in epoch %d", self.epoch)
        self._renewing = asyncio.create_task(self._keep_renewing())

    def open_journal(self) -> Journal:
        from fnmesh_storage.journal.postgres import PostgresJournal

        return PostgresJournal(self._url, self.epoch)

    async def resign(self) -> None:
        if self._renewing is not None:
            self._renewing.cancel()
            with contextlib.suppress(Error):  # the lease then runs out
                await self._ask(self._lease.release)

    async def _keep_renewing(self) -> None:
        """The event loop drives this, so that a coordinator whose loop hangs loses the lease."""
        while True:
            await asyncio.sleep(min(self._lease.seconds / _RENEWALS_PER_LEASE, _LONGEST_PAUSE_SECONDS))
            with contextlib.suppress(Error):
                if not await self._ask(self._lease.renew):
                    self.step_down()
                    return
                self.on_renewal()

    async def _ask(self, question: Callable[[], T]) -> T:
        loop, patience = asyncio.get_running_loop(), max(self._lease.seconds / 3, _LEAST_PATIENCE_SECONDS)
        timer = loop.call_later(patience, self._lease.database.interrupt)
        try:
            answer = await loop.run_in_executor(self._thread, question)
        except Error as error:
            self._failures += 1
            if self._failures == 2:
                log.warning("%s", error)
            raise
        finally:
            timer.cancel()
        self._failures = 0
        return answer
