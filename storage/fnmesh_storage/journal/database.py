"""A connection to the PostgreSQL database that holds a journal, and the tables in it.

The tables are a stored format. `base` describes the pieces, whose `key_hash` is the CRC-32C of the key. The
one row of `fnmesh_head` also has the format, and the epoch and session of the only connection that may write.
The one row of `fnmesh_lease` has an empty `holder` once the lease has been released.
"""

import contextlib
import os
import select
import socket
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from grpc import StatusCode

from fnmesh_protos.errors import exhausted, failed_precondition, invalid
from fnmesh_storage.journal.base import FORMAT_VERSION, UnreachableError

try:
    import psycopg
except ImportError:
    raise failed_precondition("keeping state in PostgreSQL needs psycopg; install fnmesh[postgres]") from None

Parameters: TypeAlias = Sequence[object] | Mapping[str, object] | None

# A URL may set others. A cut cable gives no error of its own, so these bound the silence.
_DEFAULTS = {
    "connect_timeout": 2,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 15_000,
    "fallback_application_name": "fnmesh",
    "target_session_attrs": "read-write",
}
# The statistics of a table that is small and often rewritten mislead the planner. Only a plain index scan
# marks the dead versions of a row, and so stays fast until the next vacuum.
_SETTINGS = """
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan; SET default_transaction_isolation = 'read committed';
    SET statement_timeout = 0; SET lock_timeout = '1s'; SET client_encoding = 'UTF8';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_TABLES = f"""
    CREATE TABLE fnmesh_lease (
        epoch bigint NOT NULL, renewals bigint NOT NULL, holder text NOT NULL, seconds float8 NOT NULL
    );
    INSERT INTO fnmesh_lease VALUES (0, 0, '', 0);
    CREATE TABLE fnmesh_head (
        format integer NOT NULL, epoch bigint NOT NULL, session bigint NOT NULL,
        batch bigint NOT NULL, checksums bigint NOT NULL
    );
    INSERT INTO fnmesh_head VALUES ({FORMAT_VERSION}, 0, 0, 0, 0);
    CREATE TABLE fnmesh_pieces (
        id bigint PRIMARY KEY, key_hash bigint NOT NULL, key text NOT NULL, start bigint NOT NULL,
        size bigint NOT NULL, checksum bigint NOT NULL, data bytea NOT NULL
    );
    ALTER TABLE fnmesh_pieces ALTER data SET STORAGE EXTERNAL;
    CREATE INDEX fnmesh_pieces_by_key ON fnmesh_pieces (key_hash);
"""
_CREATION_LOCK = int.from_bytes(b"fnms")


class Database:
    """One connection, for one thread at a time. Any failure closes it, and raises UnreachableError."""

    def __init__(self, url: str) -> None:
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # The library's message would repeat the URL, with its password.
            raise invalid(
                "the database's URL cannot be read; write postgresql://USER@HOST:PORT/DATABASE, "
                "with any special characters percent-encoded"
            ) from None
        self._options: dict[str, Any] = _DEFAULTS | given
        place = ":".join(str(given[part]) for part in ("host", "port") if part in given)
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"
        self._connection: psycopg.Connection[Any] | None = None
        # A descriptor of its own, since the library may close the original at any time.
        self._socket: socket.socket | None = None

    @property
    def is_connected(self) -> bool:
        """Whether a statement can be sent. A server speaks unasked only to say that it is closing."""
        if self._socket is None:
            return False
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        return not waiting.poll(0)

    def connect(self) -> None:
        self.close()
        try:
            self._connection = psycopg.connect(autocommit=True, **self._options)
        except psycopg.Error as error:
            raise self.unreachable(error) from None
        self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self.run(_SETTINGS)

    def close(self) -> None:
        for part in (self._connection, self._socket):
            if part is not None:
                part.close()
        self._connection = self._socket = None

    def interrupt(self) -> None:
        """Breaks the connection, so that a statement that hangs fails. Any thread may do this."""
        if (own := self._socket) is not None:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def run(self, statement: str, parameters: Parameters = None) -> list[tuple[Any, ...]]:
        """Returns a statement's rows. Outside a transaction, it commits by itself."""
        if self._connection is None:
            raise self.unreachable("the connection is closed")
        try:
            cursor = self._connection.execute(statement, parameters, binary=parameters is not None)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.errors.DiskFull:
            raise exhausted(
                f"the disk of {self.name} is full; nothing was changed, so free some space and try again"
            ) from None
        except psycopg.errors.InsufficientPrivilege as error:
            self.close()
            raise failed_precondition(
                f"cannot use {self.name}: {error.diag.message_primary}; "
                "connect as a user that owns fnmesh's tables, or that may create them"
            ) from None
        except psycopg.Error as error:
            self.close()
            raise self.unreachable(error) from None

    def has_tables(self) -> bool:
        return bool(
            self.run("SELECT FROM pg_class WHERE relname = 'fnmesh_head' AND pg_table_is_visible(oid)")
        )

    def prepare_tables(self) -> None:
        """Makes the tables if there are none, and refuses those of a newer format."""
        if not self.has_tables():
            self.run(f"BEGIN; SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
            self.run("COMMIT" if self.has_tables() else f"{_TABLES} COMMIT")
        for (found,) in self.run("SELECT format FROM fnmesh_head"):
            if found > FORMAT_VERSION:
                raise failed_precondition(
                    f"{self.name} has format {found}, and this fnmesh reads up to {FORMAT_VERSION}; "
                    "upgrade fnmesh"
                )

    def unreachable(self, cause: object) -> UnreachableError:
        first_line = " ".join(str(cause).partition("\n")[0].split())
        return UnreachableError(StatusCode.UNAVAILABLE, f"cannot use {self.name}: {first_line}")
