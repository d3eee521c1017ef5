"""The operator's policy: which paths and URLs the server may touch."""

import os
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from fnmesh_protos.errors import invalid
from fnmesh_storage.files.base import FileSystem
from fnmesh_storage.files.block_cache import BlockCache
from fnmesh_storage.files.folder import Folder
from fnmesh_storage.files.local import LocalFileSystem
from fnmesh_storage.files.locations import LOCAL, WEB_PORTS, Location, denied, parse
from fnmesh_storage.files.plugged import PluggedFileSystem
from fnmesh_storage.files.web import WebFileSystem


class Access:
    """Hands out folders below the allowed prefixes, and refuses all else with PERMISSION_DENIED.

    A prefix is a folder (`/data`, `s3://bucket/models`) or a whole scheme (`s3://`). `options` holds
    fsspec's storage options for each scheme, and `cache` serves all remote files.
    """

    def __init__(
        self,
        prefixes: Iterable[str | os.PathLike[str]],
        *,
        cache: BlockCache | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._prefixes = [parse(os.fspath(prefix)) for prefix in prefixes]
        self._cache = cache
        self._options = options or {}

    def with_prefixes(self, *prefixes: str) -> "Access":
        """Returns a policy that also allows these, and shares the cache."""
        wider = Access(prefixes, cache=self._cache, options=self._options)
        wider._prefixes += self._prefixes
        return wider

    def allows_below(self, name: str, path_or_url: str) -> bool:
        """Returns whether a place lies in the folder of a name, directly below one of the prefixes."""
        location = parse(path_or_url)
        return any(prefix.child(name).resolved().contains(location) for prefix in self._prefixes)

    def folder(self, path_or_url: str | os.PathLike[str], *, label: str | None = None) -> Folder:
        """Opens a folder that a client named.

        `label` names the folder in messages, where its path would mean nothing to their reader.
        """
        text = os.fspath(path_or_url)
        location = parse(text)
        if not self._allows(location):
            raise denied(
                f"{text} is outside the prefixes that the server may touch; "
                "use an allowed one, or ask the operator to pass it to `fnmesh serve --allow`"
            )
        return Folder(location, label or text, self._file_system(location.scheme), self._allows, self._cache)

    def split(self, path_or_url: str | os.PathLike[str]) -> tuple[Folder, str]:
        """Returns the folder and the last part of a path, such as the prefix of a checkpoint."""
        text = os.fspath(path_or_url)
        above, slash, name = text.rpartition("/")
        location = parse(text)
        if name in ("", ".", "..") or not location.parts:
            raise invalid(f"{text} names a folder; add a name for the files in it, as in folder/model")
        folder = self.folder(above or slash or ".")
        is_quoted = location.scheme in (LOCAL, *WEB_PORTS) and "://" in text
        return folder, unquote(name) if is_quoted else name

    def _allows(self, location: Location) -> bool:
        return any(prefix.contains(location) for prefix in self._prefixes)

    def _file_system(self, scheme: str) -> FileSystem:
        if scheme == LOCAL:
            return LocalFileSystem()
        if scheme in WEB_PORTS:
            return WebFileSystem(self._allows)
        return PluggedFileSystem(scheme, self._options.get(scheme, {}))


def open_folder(path_or_url: str | os.PathLike[str], *, label: str | None = None) -> Folder:
    """Opens a folder that the server chose itself, such as that of an upload.

    Links may not lead out of it.
    """
    return Access([path_or_url]).folder(path_or_url, label=label)
