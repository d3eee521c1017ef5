"""Files on web servers.

fsspec's own HTTP file system follows redirects to anywhere, and cannot seek on a server that ignores
ranges, so it is not used.
"""

import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from html.parser import HTMLParser
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from urllib3 import BaseHTTPResponse

from fnmesh_protos.errors import unavailable
from fnmesh_storage.files.base import File, Sink
from fnmesh_storage.files.local import LocalFile
from fnmesh_storage.files.locations import Location
from fnmesh_storage.files.web_client import StatusError, WebClient

T = TypeVar("T")

_MAX_LISTING_BYTES = 4 << 20
_COPY_BYTES = 1 << 20


class WebFileSystem:
    def __init__(self, allows: Callable[[Location], bool]) -> None:
        self._client = WebClient(allows)

    def open(self, location: Location, label: str) -> File:
        def read(response: BaseHTTPResponse) -> File:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                return _download(label, response)
            _, size = _content_range(label, response)
            return _RangedFile(self._client, str(location), label, size, _signature(size, response))

        return self._first_byte(location, read) or _RangedFile(self._client, str(location), label, 0, None)

    def probe(self, location: Location, label: str) -> None:
        self._first_byte(location, lambda _: None)

    def names(self, location: Location) -> list[str]:
        """Returns the links on the folder's page that lead one level down. Many servers have no such page."""
        url = f"{location}/"
        try:
            page = self._client.get(url, None, lambda response, _: response.read(_MAX_LISTING_BYTES))
        except (FileNotFoundError, PermissionError):
            return []
        links = _Links()
        links.feed(page.decode(errors="replace"))
        targets = [urljoin(url, link) for link in links.found]
        below = [target.removeprefix(url).rstrip("/") for target in targets if target.startswith(url)]
        return [unquote(name) for name in below if re.fullmatch(r"[^/?#]+", name)]

    def create(self, location: Location) -> Sink:
        raise NotImplementedError

    def rename(self, source: Location, target: Location) -> None:
        raise NotImplementedError

    def remove(self, location: Location) -> None:
        raise NotImplementedError

    def _first_byte(self, location: Location, read: Callable[[BaseHTTPResponse], T]) -> T | None:
        """Asks for a file's first byte, since signed URLs refuse a HEAD request. An empty file gives None."""

        def read_file(response: BaseHTTPResponse, url: str) -> T:
            if urlsplit(url).path.endswith("/"):
                raise IsADirectoryError(str(location))
            return read(response)

        try:
            return self._client.get(str(location), "bytes=0-0", read_file)
        except StatusError as error:
            if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None
            raise


class _RangedFile(File):
    def __init__(self, client: WebClient, url: str, label: str, size: int, signature: str | None) -> None:
        super().__init__(label, size, signature)
        self._client = client
        self._url = url

    def fetch(self, offset: int, buffer: memoryview) -> int:
        done = 0
        # A server may send less than the range that it was asked for.
        while done < len(buffer) and offset + done < self.size:
            span = f"bytes={offset + done}-{offset + len(buffer) - 1}"
            done += self._client.get(
                self._url, span, functools.partial(self._fill, offset + done, buffer[done:])
            )
        return done

    def close(self) -> None:
        """Does nothing, as the connections belong to the file system."""

    def _fill(self, offset: int, buffer: memoryview, response: BaseHTTPResponse, url: str) -> int:
        start, size = _content_range(self.label, response)
        if _signature(size, response) != self.signature:
            raise unavailable(f"{self.label} changed while it was being read; try again")
        count = 0
        while start == offset and (piece := response.read(min(len(buffer) - count, _COPY_BYTES))):
            buffer[count : count + len(piece)] = piece
            count += len(piece)
        if not count:
            raise unavailable(f"the server of {self.label} did not send the bytes asked for; try again")
        return count


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


def _download(label: str, response: BaseHTTPResponse) -> File:
    """Copies a file from a server that ignores ranges into a temporary file, which vanishes when closed."""
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(response, spool, _COPY_BYTES)
        spool.flush()
        return LocalFile(label, io.FileIO(os.dup(spool.fileno())))


def _content_range(label: str, response: BaseHTTPResponse) -> tuple[int, int]:
    """Returns where the reply starts, and the size of the whole file."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not found:
        raise unavailable(f"the server of {label} did not say which bytes it sent; use another server")
    return int(found[1]), int(found[2])


def _signature(size: int, response: BaseHTTPResponse) -> str:
    return f"{size} {response.headers.get('ETag') or response.headers.get('Last-Modified')}"
