"""What every journal is: a durable map from keys to lists of records, which are stored in pieces.

A batch of changes is one transaction. A key's records are in the order of their pieces' ids. A record of
`size` bytes is cut into pieces of up to 4 MiB with consecutive ids, and `start` is a piece's offset. Its
`checksum` is the CRC-32C of the key in UTF-8, `start` and `size` as little-endian int64s, and `data`. The one
row of the head table has the number of the last batch, and the sum of all checksums.
"""

import abc
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import google_crc32c

from fnmesh_protos import buffers
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor

FORMAT_VERSION = 2
PIECE_BYTES = 4 << 20
# Each row takes five of the 32,766 parameters that SQLite allows.
_STATEMENT_ROWS = 1000


class Put(NamedTuple):
    """Replaces a key's records with one, given as buffers that follow each other."""

    key: str
    data: Sequence[bytes | memoryview]


class Append(NamedTuple):
    key: str
    data: Sequence[bytes | memoryview]


class Delete(NamedTuple):
    key: str


Change: TypeAlias = Put | Append | Delete


class Piece(NamedTuple):
    key: str
    start: int  # its offset in its record
    size: int  # of the whole record
    checksum: int
    data: bytes


class Summary(NamedTuple):
    """What can be said of a key without reading its records."""

    key: str
    head: bytes  # the first bytes of its last record, unchecked
    checksums: int  # the sum over all its pieces


class UnreachableError(Error):
    """The journal's database is away. Nothing can be read or written until `reconnect` has succeeded."""

    may_have_committed = False  # whether a write had got so far that only `reconnect` can tell


class SupersededError(Error):
    """Another process has taken the journal over, so this one can never use it again."""


class Journal(abc.ABC):
    """An open journal. Only one thread at a time may use it."""

    name: str  # its place, as messages give it
    batch: int  # the number of the last batch that is known to be stored

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def write(self, changes: Iterable[Change]) -> None:
        """Applies all the changes and syncs them, or raises RESOURCE_EXHAUSTED having applied none.

        It may go through the changes more than once.
        """

    def reconnect(self) -> None:  # noqa: B027
        """Ends an outage, or raises UnreachableError. `batch` then shows whether the last write is stored."""

    @abc.abstractmethod
    def size(self) -> int:
        """Returns the bytes that it takes on its disk. Any thread may ask."""

    @abc.abstractmethod
    def keys(self, prefix: str) -> list[str]:
        """Returns the keys that start with a prefix, oldest first."""

    @abc.abstractmethod
    def records(self, key: str) -> list[int]:
        """Returns the positions from which `read` gets the key's records, oldest first."""

    @abc.abstractmethod
    def summaries(self, prefix: str, size: int) -> list[Summary]:
        """Summarizes each key that starts with a prefix, with heads of up to `size` bytes."""

    def read(self, position: int) -> Tensor:
        """Returns a record's bytes, aligned."""
        return self._join(map(self._piece, itertools.count(position)))

    def scan(self, prefix: str) -> Iterator[Tensor]:
        """Yields every record of the keys that start with a prefix, oldest first."""
        pieces = self._pieces_under(prefix)
        for first in pieces:
            yield self._join(itertools.chain([first], pieces))

    @abc.abstractmethod
    def _piece(self, position: int) -> Piece | None: ...

    @abc.abstractmethod
    def _pieces_under(self, prefix: str) -> Iterator[Piece]: ...

    @abc.abstractmethod
    def _damaged(self, how: str) -> Error: ...

    def _checked(self, piece: Piece) -> Piece:
        if piece.checksum != _checksum(piece.key, piece.start, piece.size, piece.data):
            raise self._damaged(f"a record of {piece.key!r} fails its checksum")
        return piece

    def _join(self, pieces: Iterator[Piece | None]) -> Tensor:
        """Takes as many pieces as make one record."""
        record, filled = None, 0
        while record is None or filled < len(record):
            if (piece := next(pieces, None)) is None or self._checked(piece).start != filled:
                raise self._damaged("a part of a record is missing")
            record = buffers.allocate(piece.size) if record is None else record
            record.data[filled : filled + len(piece.data)] = piece.data
            filled += len(piece.data)
        return record


def cut(key: str, data: Sequence[bytes | memoryview]) -> Iterator[Piece]:
    """Yields the pieces of a record."""
    size, start = sum(map(len, data)), 0
    for part in _parts(data):
        yield Piece(key, start, size, _checksum(key, start, size, part), part)
        start += len(part)


@dataclass
class Statement:
    """The part of a batch that is sent to a database at once: first its deletions, and then its pieces."""

    deleted: set[str] = field(default_factory=set)
    pieces: list[Piece] = field(default_factory=list)
    is_last: bool = False


def statements(changes: Iterable[Change]) -> Iterator[Statement]:
    """Divides a batch into statements of bounded size. A small batch is one."""
    statement, size = Statement(), 0
    inserted: set[str] = set()
    for change in changes:
        if not isinstance(change, Append):
            statement.deleted.add(change.key)
            if change.key in inserted:
                statement.pieces = [piece for piece in statement.pieces if piece.key != change.key]
        for piece in [None] if isinstance(change, Delete) else cut(change.key, change.data):
            if piece is not None:
                statement.pieces.append(piece)
                inserted.add(piece.key)
                size += len(piece.data)
            if size >= PIECE_BYTES or len(statement.pieces) + len(statement.deleted) >= _STATEMENT_ROWS:
                yield statement
                statement, size, inserted = Statement(), 0, set()
    statement.is_last = True
    yield statement


def _checksum(key: str, start: int, size: int, data: bytes) -> int:
    return int(
        google_crc32c.extend(google_crc32c.value(key.encode() + struct.pack("<qq", start, size)), data)
    )


def _parts(data: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    pending: list[memoryview] = []
    room, is_first = PIECE_BYTES, True
    for buffer in data:
        rest = memoryview(buffer)
        while len(rest) >= room:
            yield b"".join([*pending, rest[:room]])
            pending, rest, room, is_first = [], rest[room:], PIECE_BYTES, False
        pending.append(rest)
        room -= len(rest)
    if is_first or room < PIECE_BYTES:
        yield b"".join(pending)
