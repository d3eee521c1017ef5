"""Every other scheme, through whichever fsspec file system is installed for it."""

import glob
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.utils import tokenize

from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_storage.files.base import File, Sink
from fnmesh_storage.files.locations import Location


class PluggedFileSystem:
    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        try:
            fsspec.get_filesystem_class(scheme)
        except (ValueError, ImportError) as error:
            raise unimplemented(
                f"the server has no file system for {scheme}:// ({error}); install an fsspec plugin for it"
            ) from error
        self._options = options

    def open(self, location: Location, label: str) -> File:
        system, path = self._connect(location)
        details = system.info(path)
        if details["type"] == "directory":
            raise IsADirectoryError(label)
        if details["size"] is None:
            raise unimplemented(f"the file system of {label} cannot tell its size; copy it to one that can")
        return _PluggedFile(system, path, label, details)

    def probe(self, location: Location, label: str) -> None:
        self.open(location, label)

    def names(self, location: Location) -> list[str]:
        system, path = self._connect(location)
        found = [name.strip("/") for name in system.ls(path, detail=False)]
        return [name.rpartition("/")[2] for name in found if name != path.strip("/")]

    def create(self, location: Location) -> Sink:
        system, path = self._connect(location)
        # fsspec would expand such a name when moving the file, and reach others.
        if glob.has_magic(path):
            raise invalid(f"{location} looks like a pattern; choose a name without `*` or `[`")
        try:
            sink: Sink = system.open(path, "wb")
        except FileNotFoundError:
            # Only now: object stores have no folders, and would make a bucket.
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            sink = system.open(path, "wb")
        return sink

    def rename(self, source: Location, target: Location) -> None:
        system, path = self._connect(source)
        system.mv(path, self._connect(target)[1])

    def remove(self, location: Location) -> None:
        system, path = self._connect(location)
        system.rm_file(path)

    def _connect(self, location: Location) -> tuple[Any, str]:
        system, path = fsspec.url_to_fs(str(location), **self._options)
        # A remembered listing would hide a new version of a model.
        system.invalidate_cache()
        return system, path


class _PluggedFile(File):
    def __init__(self, system: Any, path: str, label: str, details: Mapping[str, Any]) -> None:
        super().__init__(label, int(details["size"]), tokenize(details))
        self._system = system
        self._path = path

    def fetch(self, offset: int, buffer: memoryview) -> int:
        content = self._system.cat_file(self._path, start=offset, end=offset + len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        """Connections belong to the file system, which fsspec shares."""
