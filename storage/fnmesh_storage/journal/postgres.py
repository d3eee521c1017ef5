"""The journal in PostgreSQL.

A connection claims the journal by writing its lease's epoch, and a random session number, into the head row.
No claim lowers the epoch, and every statement checks the session. So once a claim has returned, nothing that
was sent on any earlier connection can take effect, and the head says exactly what has been stored.
"""

import contextlib
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c
from grpc import StatusCode

from fnmesh_protos.errors import Error, data_loss
from fnmesh_storage.journal.base import (
    FORMAT_VERSION,
    Change,
    Journal,
    Piece,
    Statement,
    Summary,
    SupersededError,
    UnreachableError,
    statements,
)
from fnmesh_storage.journal.database import Database

_SIZE_SECONDS = 5
# A writer that was frozen or cut off in the middle of a batch would keep the head locked.
_EVICT = """
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE relation = 'fnmesh_head'::regclass AND mode = 'RowExclusiveLock' AND pid <> pg_backend_pid()
        AND datname = current_database() AND usename = current_user
        AND EXISTS (SELECT FROM fnmesh_lease WHERE epoch = %s)
"""
_CLAIM = """
    UPDATE fnmesh_head SET epoch = %(epoch)s, session = %(session)s
    WHERE epoch <= %(epoch)s AND format <= %(format)s RETURNING batch
"""
_WRITE = """
    WITH fence AS (
        SELECT FROM fnmesh_head WHERE session = %(session)b::int8 FOR UPDATE
    ), deleted AS (
        DELETE FROM fnmesh_pieces
        WHERE key_hash = ANY(%(old_hashes)b::int8[]) AND key = ANY(%(old_keys)b::text[])
            AND EXISTS (SELECT FROM fence)
        RETURNING checksum
    ), inserted AS (
        INSERT INTO fnmesh_pieces SELECT * FROM unnest(
            %(ids)b::int8[], %(hashes)b::int8[], %(keys)b::text[], %(starts)b::int8[], %(sizes)b::int8[],
            %(checksums)b::int8[], %(data)b::bytea[]
        ) WHERE EXISTS (SELECT FROM fence)
        RETURNING checksum
    )
    UPDATE fnmesh_head SET batch = %(batch)b::int8, checksums = checksums
        + (SELECT coalesce(sum(checksum), 0) FROM inserted) - (SELECT coalesce(sum(checksum), 0) FROM deleted)
    WHERE EXISTS (SELECT FROM fence) RETURNING batch
"""
_SUMMARIES = """
    SELECT key, substr(data, 1, %s::int4), checksums FROM fnmesh_pieces JOIN (
        SELECT max(id) FILTER (WHERE start = 0) AS last, sum(checksum)::int8 AS checksums FROM fnmesh_pieces
        WHERE starts_with(key, %s) GROUP BY key
    ) AS totals ON id = last
"""
_PIECES = "SELECT key, start, size, checksum, data FROM fnmesh_pieces"


class PostgresJournal(Journal):
    def __init__(self, url: str, epoch: int) -> None:
        """`epoch` is that of a lease on the database, which has been acquired."""
        self.database = Database(url)
        self.name, self.batch = self.database.name, 0
        self._epoch = epoch
        self._session = self._last_id = self._size = 0
        self._measured_at = -float("inf")
        try:
            self.reconnect()
            # The data itself is checked when it is read, so that a takeover does not grow with the state.
            total = "SELECT coalesce(sum(checksum), 0) FROM fnmesh_pieces"
            if self._read(f"SELECT checksums = ({total}) FROM fnmesh_head") != [(True,)]:
                raise self._damaged("records are missing")
            self._measure()
        except Error:
            self.close()
            raise

    def close(self) -> None:
        self.database.close()

    def reconnect(self) -> None:
        if self.database.is_connected:
            return
        self.database.connect()
        self._session = secrets.randbits(62) | 1 << 62
        claim = {"epoch": self._epoch, "session": self._session, "format": FORMAT_VERSION}
        try:
            self.database.run(_EVICT, (self._epoch,))
            claimed = self.database.run(_CLAIM, claim)
        except Error as error:
            self.close()
            raise error if isinstance(error, UnreachableError) else self.database.unreachable(error) from None
        if not claimed:
            raise (
                self._superseded()
                if self.database.run("SELECT FROM fnmesh_head")
                else self._damaged("its head is missing")
            )
        if (batch := claimed[0][0]) < self.batch:
            self.close()
            raise self._damaged(f"it ends at batch {batch}, but batch {self.batch} was acknowledged")
        self.batch = batch
        ((self._last_id,),) = self.database.run("SELECT coalesce(max(id), 0) FROM fnmesh_pieces")

    def write(self, changes: Iterable[Change]) -> None:
        """A small batch is one statement, and so one round trip. A large one is a transaction of several."""
        if not self.database.is_connected:
            raise self.database.unreachable("the server closed the connection")
        has_begun = False
        try:
            for statement in statements(changes):
                if statement.is_last:
                    self._commit(statement, has_begun)
                    break
                if not has_begun:
                    has_begun = True
                    self.database.run("BEGIN")
                self._send(statement)
        except BaseException:
            if has_begun:
                with contextlib.suppress(Error):
                    self.database.run("ROLLBACK")
            raise
        self.batch += 1
        with contextlib.suppress(Error):  # the batch is stored, whatever happens now
            self._measure()

    def size(self) -> int:
        return self._size

    def keys(self, prefix: str) -> list[str]:
        query = "SELECT key FROM fnmesh_pieces WHERE starts_with(key, %s) GROUP BY key ORDER BY min(id)"
        return [key for (key,) in self._read(query, prefix)]

    def records(self, key: str) -> list[int]:
        query = "SELECT id FROM fnmesh_pieces WHERE key_hash = %s AND key = %s AND start = 0"
        return sorted(id for (id,) in self._read(query, _hash(key), key))

    def summaries(self, prefix: str, size: int) -> list[Summary]:
        return list(map(Summary._make, self._read(_SUMMARIES, size, prefix)))

    def _piece(self, position: int) -> Piece | None:
        return next(map(Piece._make, self._read(f"{_PIECES} WHERE id = %s", position)), None)

    def _pieces_under(self, prefix: str) -> Iterator[Piece]:
        return map(Piece._make, self._read(f"{_PIECES} WHERE starts_with(key, %s) ORDER BY id", prefix))

    def _commit(self, last: Statement, has_begun: bool) -> None:
        try:
            self._send(last)
            if has_begun:
                self.database.run("COMMIT")
        except UnreachableError as error:
            error.may_have_committed = True
            raise

    def _send(self, statement: Statement) -> None:
        rows = [
            (id, _hash(piece.key), *piece) for id, piece in enumerate(statement.pieces, self._last_id + 1)
        ]
        self._last_id += len(rows)
        names = ("ids", "hashes", "keys", "starts", "sizes", "checksums", "data")
        parameters = {
            "old_keys": list(statement.deleted),
            "old_hashes": list(map(_hash, statement.deleted)),
            **{name: [row[column] for row in rows] for column, name in enumerate(names)},
            "session": self._session,
            "batch": self.batch + 1,
        }
        if not self.database.run(_WRITE, parameters):
            raise self._superseded()

    def _read(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Runs a query, and then makes sure that no successor can have changed what it saw."""
        rows = self.database.run(query, parameters)
        if not self.database.run("SELECT FROM fnmesh_head WHERE session = %s", (self._session,)):
            raise self._superseded()
        return rows

    def _measure(self) -> None:
        if time.monotonic() - self._measured_at > _SIZE_SECONDS:
            ((self._size,),) = self.database.run("SELECT pg_total_relation_size('fnmesh_pieces')")
            self._measured_at = time.monotonic()

    def _superseded(self) -> SupersededError:
        self.close()
        return SupersededError(StatusCode.ABORTED, f"another process has taken over {self.name}")

    def _damaged(self, how: str) -> Error:
        return data_loss(f"the state in {self.name} is damaged: {how}; restore the database from a backup")


def _hash(key: str) -> int:
    """Stands for a key in the index, which could not hold a long one."""
    return int(google_crc32c.value(key.encode()))
