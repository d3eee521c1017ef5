"""The journal in a folder, in SQLite. This is a stored format, and `base` describes the pieces.

SQLite makes each batch atomic and drops a torn tail. On top of that, every piece of data has a checksum,
the database holds the sum of those checksums, and a separate file holds the number of the last batch
that was acknowledged. So damage is refused where SQLite would have passed over it.

- `journal.db` and `journal.db-wal` are the database, in WAL mode. Its `application_id` is 0x666E6D73, and its
  `user_version` is the format. The log shrinks back to 8 MiB at a later write.
- `acknowledged` holds that number as a uint64, and the CRC-32C of those 8 bytes as a uint32, little-endian.
  It is not synced itself, so after a power cut it may lag. The coordinator holds a `flock` on it.
- `reserve` holds nothing. It keeps room for a full disk, and is made again if it is missing.

Deleting may need room, since SQLite moves other pages into the gap before it shrinks the file.
"""

import fcntl
import itertools
import os
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import google_crc32c

from fnmesh_protos.errors import Error, data_loss, exhausted, failed_precondition
from fnmesh_storage.journal.base import (
    FORMAT_VERSION,
    Change,
    Journal,
    Piece,
    Summary,
    statements,
)

_APPLICATION_ID = int.from_bytes(b"fnms")
_LOG_BYTES = 8 << 20
_MARK = struct.Struct("<QI")
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE head (batch INTEGER NOT NULL, checksums INTEGER NOT NULL);
    INSERT INTO head VALUES (0, 0);
    CREATE TABLE pieces (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL, start INTEGER NOT NULL, size INTEGER NOT NULL,
        checksum INTEGER NOT NULL, data BLOB NOT NULL
    );
    CREATE INDEX pieces_by_key ON pieces (key);
    COMMIT;
"""


class FolderJournal(Journal):
    """An open state folder."""

    def __init__(self, folder: Path, upgrades: bool = True) -> None:
        """Without `upgrades`, an older format keeps its number, so the journal must only be read."""
        self.name = str(folder)
        self._folder = folder
        self._upgrades = upgrades
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._mark = os.open(folder / "acknowledged", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise failed_precondition(
                f"cannot keep state in {folder}: {error.strerror}; give a folder that you can write"
            ) from None
        self.batch = self._checksums = 0
        self._db: sqlite3.Connection | None = None
        try:
            self._lock()
            with self._reading():
                self._open()
        except Error:
            self.close()
            raise

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        os.close(self._mark)

    def write(self, changes: Iterable[Change]) -> None:
        if self._try_batch(changes):
            return
        # What earlier batches deleted is free only once the log is folded in.
        self._fold_log()
        if self._try_batch(changes):
            return
        # Deleting needs room too, so the reserve is lent to a batch that does not grow the database.
        self._free_reserve()
        written = self._try_batch(changes, max_pages=self._pages_in_use())
        self._fold_log()
        if not written:
            raise exhausted(
                f"the disk of {self._folder} is full, or refuses writes; "
                "nothing was changed, so free some space and try again"
            )

    def size(self) -> int:
        total = 0
        for name in ("journal.db", "journal.db-wal"):
            with suppress(OSError):
                total += (self._folder / name).stat().st_size
        return total

    def keys(self, prefix: str) -> list[str]:
        query = "SELECT key FROM pieces WHERE key >= ? AND key < ? GROUP BY key ORDER BY min(id)"
        with self._reading():
            return [key for (key,) in self._connection.execute(query, (prefix, prefix + "\U0010ffff"))]

    def records(self, key: str) -> list[int]:
        with self._reading():
            return [
                row
                for (row,) in self._connection.execute(
                    "SELECT id FROM pieces WHERE key = ? AND start = 0 ORDER BY id", (key,)
                )
            ]

    def summaries(self, prefix: str, size: int) -> list[Summary]:
        query = """
            SELECT key, substr(data, 1, ?), checksums FROM pieces JOIN (
                SELECT max(id * (start = 0)) AS last, sum(checksum) AS checksums FROM pieces
                WHERE key >= ? AND key < ? GROUP BY key
            ) ON id = last
        """
        with self._reading():
            rows = self._connection.execute(query, (size, prefix, prefix + "\U0010ffff"))
            return [Summary(key, head or b"", checksums) for key, head, checksums in rows]

    def _piece(self, position: int) -> Piece | None:
        return next(self._select("WHERE id = ?", position), None)

    def _pieces_under(self, prefix: str) -> Iterator[Piece]:
        ids = "SELECT id FROM pieces WHERE key >= ? AND key < ?"  # so that no data is sorted
        return self._select(f"WHERE id IN ({ids}) ORDER BY id", prefix, prefix + "\U0010ffff")

    def _select(self, clause: str, *parameters: object) -> Iterator[Piece]:
        with self._reading():
            query = f"SELECT key, start, size, checksum, data FROM pieces {clause}"
            yield from map(Piece._make, self._connection.execute(query, parameters))

    @property
    def _connection(self) -> sqlite3.Connection:
        assert self._db is not None
        return self._db

    def _lock(self) -> None:
        try:
            fcntl.flock(self._mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise failed_precondition(
                f"another coordinator is using {self._folder}; stop it, or give this one its own folder"
            ) from None

    def _open(self) -> None:
        acknowledged = self._read_mark()
        path = self._folder / "journal.db"
        if acknowledged and not path.exists():
            raise self._damaged("journal.db is missing")
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        db = self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        ((application,), (found,)) = (
            db.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "user_version")
        )
        is_new = not acknowledged and not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
        if not is_new and application != _APPLICATION_ID:
            raise self._damaged("journal.db is not fnmesh's")
        if found > FORMAT_VERSION:
            raise failed_precondition(
                f"{self._folder} has format {found}, and this fnmesh reads up to {FORMAT_VERSION}; "
                "upgrade fnmesh"
            )
        if is_new:
            db.execute("PRAGMA auto_vacuum = FULL")
        for setting in (
            "journal_mode = WAL",
            "synchronous = FULL",
            f"journal_size_limit = {_LOG_BYTES}",
            "secure_delete = OFF",
        ):
            db.execute(f"PRAGMA {setting}")
        if is_new:
            db.executescript(_SCHEMA)
        if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise self._damaged(verdict)
        self.batch, self._checksums = db.execute("SELECT batch, checksums FROM head").fetchone()
        if self.batch < acknowledged:
            raise self._damaged(f"it ends at batch {self.batch}, but batch {acknowledged} was acknowledged")
        if sum(self._checked(piece).checksum for piece in self._select("")) != self._checksums:
            raise self._damaged("records are missing")
        if self._upgrades and not is_new and found < FORMAT_VERSION:
            # The tables are the same. An older fnmesh must not misread the records that will now be written.
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._write_mark()
        self._make_reserve()

    def _try_batch(self, changes: Iterable[Change], max_pages: int | None = None) -> bool:
        """Writes a batch, and returns False if there is no room for it."""
        db, checksums = self._connection, self._checksums
        try:
            db.execute("BEGIN")
            # Few statements, since each gives the GIL away and must win it back from the event loop.
            for statement in statements(changes):
                checksums += -self._delete([*statement.deleted]) + self._insert(statement.pieces)
            db.execute("UPDATE head SET batch = ?, checksums = ?", (self.batch + 1, checksums))
            if max_pages is not None and self._pages_in_use() > max_pages:
                return False
            db.execute("COMMIT")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname not in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
                raise  # after a failed sync, nobody knows what the disk holds
            return False
        finally:
            db.rollback()  # unless it was committed
        self.batch, self._checksums = self.batch + 1, checksums
        self._write_mark()
        return True

    def _delete(self, keys: Sequence[str]) -> int:
        """Deletes the pieces of some keys, and returns the sum of their checksums."""
        # `DELETE ... RETURNING` would need SQLite 3.35.
        where = f"FROM pieces WHERE key IN ({', '.join('?' * len(keys))})"
        ((checksums,),) = self._connection.execute(f"SELECT sum(checksum) {where}", keys)
        if checksums is not None:
            self._connection.execute(f"DELETE {where}", keys)
        return int(checksums or 0)

    def _insert(self, pieces: Sequence[Piece]) -> int:
        if pieces:
            rows = ", ".join(["(NULL, ?, ?, ?, ?, ?)"] * len(pieces))
            self._connection.execute(f"INSERT INTO pieces VALUES {rows}", [*itertools.chain(*pieces)])
        return sum(piece.checksum for piece in pieces)

    def _pages_in_use(self) -> int:
        (total,), (free,) = (
            self._connection.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "freelist_count")
        )
        return int(total - free)

    def _fold_log(self) -> None:
        """Moves the log into the database, which for a moment needs room for both."""
        self._free_reserve()
        with suppress(sqlite3.OperationalError):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._make_reserve()

    def _make_reserve(self) -> None:
        """Sets room aside for a full disk, as far as the disk and the system allow."""
        with suppress(OSError), open(self._folder / "reserve", "ab", opener=_open_privately) as reserve:
            if allocate := getattr(os, "posix_fallocate", None):
                allocate(reserve.fileno(), 0, _LOG_BYTES)

    def _free_reserve(self) -> None:
        with suppress(OSError):
            os.truncate(self._folder / "reserve", 0)

    def _read_mark(self) -> int:
        mark = os.pread(self._mark, _MARK.size + 1, 0)
        if not mark:
            return 0
        if len(mark) != _MARK.size or _MARK.unpack(mark)[1] != google_crc32c.value(mark[:8]):
            raise self._damaged("the file `acknowledged` fails its checksum")
        return int(_MARK.unpack(mark)[0])

    def _write_mark(self) -> None:
        # Neither synced nor required: a mark that lags only makes the check weaker.
        with suppress(OSError):
            os.pwrite(
                self._mark, _MARK.pack(self.batch, google_crc32c.value(self.batch.to_bytes(8, "little"))), 0
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(
                ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")
            ):
                raise failed_precondition(
                    f"cannot use {self._folder}: {error}; check its disk and permissions"
                ) from None
            raise self._damaged(str(error)) from None
        except (TypeError, ValueError, AttributeError, struct.error) as error:
            raise self._damaged(f"a row has the wrong form ({error})") from None

    def _damaged(self, how: str) -> Error:
        return data_loss(f"the state in {self._folder} is damaged: {how}; restore the folder from a backup")


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
