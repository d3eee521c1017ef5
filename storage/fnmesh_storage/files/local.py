"""Files on this machine, read straight into the caller's memory."""

import io
import os
import stat
from contextlib import suppress

from fnmesh_protos.errors import failed_precondition
from fnmesh_storage.files.base import File, Sink
from fnmesh_storage.files.locations import Location


class LocalFile(File):
    # Small enough to be in the processor's cache still when its checksum is taken.
    chunk_bytes = 1 << 20

    def __init__(self, label: str, stream: io.FileIO) -> None:
        super().__init__(label, os.fstat(stream.fileno()).st_size)
        self._stream = stream

    def fetch(self, offset: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer):
            count = os.preadv(self._stream.fileno(), [buffer[done:]], offset + done)
            if not count:
                break
            done += count
        return done

    def close(self) -> None:
        self._stream.close()


class LocalFileSystem:
    """Takes locations whose links were already followed and checked."""

    def open(self, location: Location, label: str) -> File:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        extra = os.O_NOFOLLOW | os.O_NONBLOCK
        stream = io.FileIO(str(location), opener=lambda path, flags: os.open(path, flags | extra))
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            stream.close()
            raise failed_precondition(f"{label} is a pipe or a device; name a regular file")
        return LocalFile(label, stream)

    def probe(self, location: Location, label: str) -> None:
        self.open(location, label).close()

    def names(self, location: Location) -> list[str]:
        return os.listdir(str(location))

    def create(self, location: Location) -> Sink:
        path = str(location)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # A new file, so that those who have the old one open can go on reading it.
        with suppress(FileNotFoundError):
            os.unlink(path)
        return _SyncedWriter(io.FileIO(path, "x"))

    def rename(self, source: Location, target: Location) -> None:
        os.replace(str(source), str(target))
        _sync_folder_of(str(target))

    def remove(self, location: Location) -> None:
        os.unlink(str(location))


class _SyncedWriter:
    def __init__(self, stream: io.FileIO) -> None:
        self._writer = io.BufferedWriter(stream)

    def write(self, data: memoryview) -> None:
        self._writer.write(data)

    def close(self) -> None:
        with self._writer:
            self._writer.flush()
            os.fsync(self._writer.fileno())
        _sync_folder_of(self._writer.name)


def _sync_folder_of(path: str) -> None:
    descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
