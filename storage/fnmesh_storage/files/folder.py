"""A folder on any file system. Names are relative to it, and cannot lead out of it."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_storage.files.base import File, FileSystem, Output, translate_errors
from fnmesh_storage.files.block_cache import BlockCache, CachedFile
from fnmesh_storage.files.locations import LOCAL, Location, denied

_ABSENT = (StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION)
_MAX_DEPTH = 4  # links may lead in circles


@dataclass(frozen=True)
class Folder:
    """A folder on any file system, made by `Access.folder` or `open_folder`. It need not exist yet."""

    location: Location
    # What messages call it.
    label: str
    system: FileSystem = field(repr=False)
    allows: Callable[[Location], bool] = field(repr=False)
    cache: BlockCache | None = field(repr=False)

    def child(self, name: str) -> "Folder":
        return replace(self, location=self.location.child(name), label=self.describe(name))

    def describe(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}" if name else self.label

    def open(self, name: str) -> File:
        """Opens a file to read. The empty name is for a "folder" that proves to be a file itself."""
        location, label = self._locate(name), self.describe(name)
        with translate_errors("read", label):
            file = self.system.open(location, label)
        # Only remote files have signatures: the kernel already caches local ones.
        return CachedFile(file, self.cache, str(location)) if self.cache and file.signature else file

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def size(self, name: str) -> int:
        with self.open(name) as file:
            return file.size

    def exists(self, name: str) -> bool:
        """Returns whether there is a file of this name. Folders do not count, as many stores have none."""
        try:
            with translate_errors("read", self.describe(name)):
                self.system.probe(self._locate(name), self.describe(name))
        except Error as error:
            if error.code in _ABSENT:
                return False
            raise
        return True

    def names(self) -> list[str]:
        """Returns the files and folders in it, sorted.

        The list is empty if it is missing, or its server gives no lists.
        """
        try:
            with translate_errors("list", self.label):
                return sorted(set(self.system.names(self._locate(""))))
        except Error as error:
            if error.code in (*_ABSENT, StatusCode.UNIMPLEMENTED):
                return []
            raise

    def fingerprint(self, names: Iterable[str], depth: int = _MAX_DEPTH) -> Iterator[object]:
        """Yields facts about some files and subfolders that change for as long as those are being copied.

        A remote store shows a file only once it is whole, so there its name is enough.
        """
        for name in names:
            try:
                if not self.exists(name):
                    child = self.child(name)
                    yield from child.fingerprint(child.names(), depth - 1) if depth else ()
                elif self.location.scheme == LOCAL:
                    found = os.stat(str(self._locate(name)))
                    yield self.describe(name), found.st_size, found.st_mtime_ns
                else:
                    yield self.describe(name)
            except (Error, OSError) as error:
                yield str(error)

    @contextmanager
    def create(self, name: str) -> Iterator[Output]:
        """Writes a file in place of any other of its name, and removes it if the block fails."""
        location, label = self._locate_for_writing(name), self.describe(name)
        with translate_errors("write", label):
            output = Output(label, self.system.create(location))
        try:
            yield output
            output.close()
        except BaseException:
            with suppress(Error):
                output.close()
            with suppress(Error):
                self.remove(name)
            raise
        self._forget(location)

    def replace(self, name: str, content: bytes) -> None:
        """Writes a small file so that readers find either the old contents or the new."""
        draft = f"{name}.{uuid.uuid4().hex}.tmp"
        with self.create(draft) as output:
            output.write(content)
        try:
            target = self._locate_for_writing(name)
            with translate_errors("write", self.describe(name)):
                self.system.rename(self._locate_for_writing(draft), target)
        except Error:
            with suppress(Error):
                self.remove(draft)
            raise
        self._forget(target)

    def remove(self, name: str) -> None:
        location = self._locate_for_writing(name)
        with translate_errors("remove", self.describe(name)):
            self.system.remove(location)
        self._forget(location)

    def _locate(self, name: str) -> Location:
        location = (self.location.child(name) if name else self.location).resolved()
        if not self.allows(location):
            raise denied(
                f"{self.describe(name)} is a link that leads outside the allowed prefixes; "
                "put the file itself there, or ask the operator to allow the link's target"
            )
        return location

    def _locate_for_writing(self, name: str) -> Location:
        """Returns the place to write a file.

        A link is itself replaced or removed, not the file that it leads to, which others may share.
        """
        *above, last = self.location.child(name).parts[len(self.location.parts) :]
        return self._locate("/".join(above)).child(last)

    def _forget(self, location: Location) -> None:
        if self.cache:
            self.cache.forget(str(location))
