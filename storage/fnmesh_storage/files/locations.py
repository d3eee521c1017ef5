"""Paths and URLs in one form, so that a comparison of two means what the file system will do."""

import os
import re
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

from grpc import StatusCode

from fnmesh_protos.errors import Error

LOCAL = "file"
# Files that a client offers. No URL can have this scheme.
OFFERED = "<client>"
WEB_PORTS = {"http": ":80", "https": ":443"}

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://([^/]*)(.*)", re.DOTALL)
_WEB_HOST = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.ASCII)
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_MAX_DECODINGS = 4


@dataclass(frozen=True)
class Location:
    scheme: str
    host: str
    parts: tuple[str, ...]

    def __str__(self) -> str:
        if self.scheme == LOCAL:
            return "/" + "/".join(self.parts)
        parts = [quote(part) for part in self.parts] if self.scheme in WEB_PORTS else self.parts
        return f"{self.scheme}://{'/'.join([self.host, *parts])}"

    def child(self, name: str) -> "Location":
        """Returns what a relative name stands for. It is never above this location."""
        parts = tuple(part for part in name.split("/") if part not in ("", "."))
        if name.startswith("/") or not parts or not all(map(self._is_plain, parts)):
            raise denied(
                f"the name {name!r} does not stay within its folder; use a relative name without `..`"
            )
        return replace(self, parts=self.parts + parts)

    def contains(self, other: "Location") -> bool:
        whole_scheme = not self.host and not self.parts
        return (
            self.scheme == other.scheme
            and (whole_scheme or self.host == other.host)
            and other.parts[: len(self.parts)] == self.parts
        )

    def resolved(self) -> "Location":
        """Returns the same place, with symbolic links followed."""
        return _local(str(self)) if self.scheme == LOCAL else self

    def _is_plain(self, part: str) -> bool:
        if self.scheme in (LOCAL, OFFERED):
            return part != ".." and not _UNPRINTABLE.search(part)
        # fsspec takes URLs unquoted, so it would give these marks a meaning.
        return _is_one_step(part) and (self.scheme in WEB_PORTS or not re.search(r"::|[?#]", part))


def parse(text: str) -> Location:
    """Reads a local path or a URL, and refuses any whose meaning is open to doubt."""
    if not text or _UNPRINTABLE.search(text):
        raise denied(f"{text!r} is not a path or URL; give one that is made of printable characters")
    url = _URL.fullmatch(text)
    scheme, host, path = (url[1].lower(), url[2], url[3]) if url else (LOCAL, "", text)
    if "::" in path or ("::" in host and scheme not in WEB_PORTS):
        raise denied(f"{text} is a chained URL, which could reach anywhere; give one URL without `::`")
    if not url:
        return _local(path)
    if scheme in (LOCAL, "local"):
        if host not in ("", "localhost") or _UNPRINTABLE.search(unquote(path)):
            raise denied(f"{text} is not a local path; write it as file:///folder/name")
        return _local(unquote(path) or "/")
    if re.search(r"[?#]", host + path):
        raise denied("a URL with a query or a fragment cannot name a folder; leave out `?` and `#`")
    parts = [part for part in path.split("/") if part]
    if scheme in WEB_PORTS:
        host = host.lower().removesuffix(WEB_PORTS[scheme])
        if host and not _WEB_HOST.fullmatch(host):
            raise denied(f"a URL must start with {scheme}://host or {scheme}://host:port, with no user name")
        parts = [unquote(part) for part in parts]
    if not all(map(_is_one_step, [host, *parts])):
        raise denied(f"{text} could lead out of its prefix; write it without `..`, `.` or encoded slashes")
    return Location(scheme, host, tuple(parts))


def denied(message: str) -> Error:
    return Error(StatusCode.PERMISSION_DENIED, message)


def _local(path: str) -> Location:
    return Location(LOCAL, "", tuple(part for part in os.path.realpath(path).split("/") if part))


def _is_one_step(part: str) -> bool:
    """Returns whether a part of a URL goes one level down, however often proxies and servers decode it."""
    for _ in range(_MAX_DECODINGS):
        # Some servers drop whatever follows a semicolon.
        if part.partition(";")[0] in (".", "..") or re.search(r"[/\\]", part) or _UNPRINTABLE.search(part):
            return False
        if (decoded := unquote(part)) == part:
            return True
        part = decoded
    return False
