"""What every kind of file system provides, and how its failures become errors."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_storage.files.locations import Location


class File(ABC):
    """An open file. Several threads may read it at once."""

    # How much to ask for at a time, when reading a lot.
    chunk_bytes = 16 << 20

    def __init__(self, label: str, size: int, signature: Hashable = None) -> None:
        self.label = label
        self.size = size
        # Changes whenever the contents do.
        self.signature = signature

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Reads exactly `size` bytes, or by default all the rest."""
        size = max(self.size - offset, 0) if size is None else size
        self.require(offset + size)
        content = bytearray(size)
        self.read_into(offset, memoryview(content))
        return bytes(content)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills a buffer of bytes. If the file ends first, it gets what there is, then OUT_OF_RANGE."""
        wanted = buffer[: max(self.size - offset, 0)]
        with translate_errors("read", self.label):
            count = self.fetch(offset, wanted) if wanted else 0
        if count < len(buffer):
            raise self._too_short(min(offset + count, self.size), offset + len(buffer))

    def require(self, size: int) -> None:
        if size > self.size:
            raise self._too_short(self.size, size)

    @abstractmethod
    def fetch(self, offset: int, buffer: memoryview) -> int:
        """Fills a buffer that is not empty, or stops at the end of the file. Returns the count of bytes."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def _too_short(self, size: int, needed: int) -> Error:
        return Error(
            StatusCode.OUT_OF_RANGE,
            f"{self.label} is truncated: it has {size} bytes, but {needed} are needed; copy it again",
        )


class Sink(Protocol):
    def write(self, data: memoryview, /) -> object: ...

    def close(self) -> None: ...


class Output:
    """A file that is being written."""

    def __init__(self, label: str, sink: Sink) -> None:
        self._label = label
        self._sink = sink
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        with translate_errors("write", self._label):
            self._sink.write(view)
        self.size += view.nbytes

    def close(self) -> None:
        with translate_errors("write", self._label):
            self._sink.close()


class FileSystem(Protocol):
    """A kind of storage. Its methods may raise whatever their libraries do: `Folder` translates."""

    def open(self, location: Location, label: str) -> File: ...

    def probe(self, location: Location, label: str) -> None:
        """Fails as `open` would, but never downloads anything."""

    def names(self, location: Location) -> list[str]: ...

    def create(self, location: Location) -> Sink:
        """Makes the folders above it too. The file is durable once it is closed."""

    def rename(self, source: Location, target: Location) -> None:
        """Replaces the target in one step."""

    def remove(self, location: Location) -> None: ...


@contextmanager
def translate_errors(action: str, label: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Plugins raise the exceptions of whichever library they wrap.
        code, advice = _classify(error)
        raise Error(code, f"cannot {action} {label}: {advice}") from error


def _classify(error: Exception) -> tuple[StatusCode, str]:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    number = getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError):
        return StatusCode.NOT_FOUND, "it does not exist; check the name, and that all files were copied"
    if isinstance(error, IsADirectoryError):
        return StatusCode.FAILED_PRECONDITION, "it is a folder; name a file"
    if isinstance(error, NotADirectoryError | FileExistsError):
        return StatusCode.FAILED_PRECONDITION, "part of its path is a file; name a place in a folder"
    if isinstance(error, PermissionError) or number == errno.EROFS:
        return StatusCode.PERMISSION_DENIED, f"{cause}; give the server the right to it"
    if isinstance(error, MemoryError) or number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE):
        return StatusCode.RESOURCE_EXHAUSTED, f"{cause}; make room, or raise the limit"
    if number in (errno.ELOOP, errno.ENAMETOOLONG):
        return StatusCode.INVALID_ARGUMENT, f"{cause}; use a plainer path"
    if isinstance(error, NotImplementedError):
        return StatusCode.UNIMPLEMENTED, "its file system cannot do that; use a disk or an object store"
    return StatusCode.UNAVAILABLE, f"{cause}; check the storage and its credentials, and try again"
