"""The lease by which the processes that share a database choose the one that may use its journal.

The holder counts up a number. A candidate takes over, with the next epoch, once it has watched that number
stand still for the lease's length. So each process only measures durations, and no two clocks need agree.
"""

import time

from fnmesh_protos.errors import data_loss
from fnmesh_storage.journal.database import Database

# The holder relies on its lease for this part of its length, since clocks run at slightly different rates.
_TRUSTED_PART = 0.9
# A renewal need not wait for the disk. If a crash loses it, every candidate starts its watch again.
_RENEW = """
    UPDATE fnmesh_lease SET renewals = renewals + 1 WHERE epoch = %s
    RETURNING set_config('synchronous_commit', 'off', true)
"""
_TAKE = """
    UPDATE fnmesh_lease SET epoch = epoch + 1, holder = %s, seconds = %s WHERE epoch = %s AND renewals = %s
    RETURNING epoch
"""


def now() -> float:
    """Returns the seconds on a clock that also runs while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    """One candidate. Its methods block, and raise UnreachableError while the database is away."""

    def __init__(self, url: str, seconds: float) -> None:
        self.database = Database(url)
        self.seconds = seconds
        self.epoch = 0  # once it has been acquired
        self.rival = ""  # the holder, once it has been seen to renew the lease
        self._valid_until = 0.0
        self._seen: tuple[int, int] | None = None
        self._seen_at = 0.0

    @property
    def is_valid(self) -> bool:
        """Whether it is certain that no other process has taken over. Any thread may ask."""
        return now() < self._valid_until

    def try_to_acquire(self, name: str) -> bool:
        """Looks at the lease once, and takes it under a name if it has been released or has run out."""
        if not self.database.is_connected:
            self._seen = None  # the holder may have been kept from the database too
            self.database.connect()
            self.database.prepare_tables()
        asked_at = now()
        if not (rows := self.database.run("SELECT epoch, renewals, holder, seconds FROM fnmesh_lease")):
            raise data_loss(
                f"the state in {self.database.name} is damaged: it has no lease; restore a backup"
            )
        epoch, renewals, holder, seconds = rows[0]
        if (epoch, renewals) != self._seen:
            self.rival = holder if self._seen is not None else ""
            self._seen, self._seen_at = (epoch, renewals), now()
        if holder and asked_at - self._seen_at < seconds:
            return False
        if self.database.run(_TAKE, (name, self.seconds, epoch, renewals)):
            self.epoch, self._valid_until = epoch + 1, asked_at + _TRUSTED_PART * self.seconds
        return bool(self.epoch)

    def renew(self) -> bool:
        """Extends the lease, even one that has run out. Returns False if another process has taken it."""
        if not self.database.is_connected:
            self.database.connect()
        asked_at = now()
        is_held = bool(self.database.run(_RENEW, (self.epoch,)))
        self._valid_until = asked_at + _TRUSTED_PART * self.seconds if is_held else 0
        return is_held

    def release(self) -> None:
        """Lets the next candidate take over without waiting."""
        self._valid_until = 0
        self.database.run(
            "UPDATE fnmesh_lease SET holder = '', renewals = renewals + 1 WHERE epoch = %s", (self.epoch,)
        )
