"""Files on web servers.

fsspec's own HTTP file system follows redirects to anywhere, and cannot seek on a server that ignores
ranges, so this one is built on urllib.
"""

import io
import os
import re
import shutil
import tempfile
import urllib.request
from collections.abc import Callable
from html.parser import HTMLParser
from http import HTTPStatus
from http.client import HTTPResponse, IncompleteRead
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin, urlsplit

from fnmesh_protos.errors import Error, unavailable
from fnmesh_storage.files.base import File, Sink
from fnmesh_storage.files.local import LocalFile
from fnmesh_storage.files.locations import WEB_PORTS, Location, denied, parse

TIMEOUT_SECONDS = 60
_MAX_LISTING_BYTES = 4 << 20


class WebFileSystem:
    def __init__(self, allows: Callable[[Location], bool]) -> None:
        self._opener = urllib.request.build_opener(_CheckedRedirects(allows))

    def open(self, location: Location, label: str) -> File:
        response = self._first_byte(location)
        if response is None:
            return _RangedFile(self, str(location), label, 0, None)
        with response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                return _download(label, response)
            _, size = _content_range(label, response)
            return _RangedFile(self, str(location), label, size, _signature(size, response))

    def probe(self, location: Location, label: str) -> None:
        if response := self._first_byte(location):
            response.close()

    def names(self, location: Location) -> list[str]:
        """Returns the links on the folder's page that lead one level down. Many servers have no such page."""
        url = f"{location}/"
        links = _Links()
        try:
            with self.get(url) as response:
                links.feed(response.read(_MAX_LISTING_BYTES).decode(errors="replace"))
        except (FileNotFoundError, PermissionError):
            return []
        targets = [urljoin(url, link) for link in links.found]
        below = [target.removeprefix(url).rstrip("/") for target in targets if target.startswith(url)]
        return [unquote(name) for name in below if re.fullmatch(r"[^/?#]+", name)]

    def create(self, location: Location) -> Sink:
        raise NotImplementedError

    def rename(self, source: Location, target: Location) -> None:
        raise NotImplementedError

    def remove(self, location: Location) -> None:
        raise NotImplementedError

    def get(self, url: str, span: str | None = None) -> HTTPResponse:
        request = urllib.request.Request(url, headers={"Range": span} if span else {})
        try:
            response: HTTPResponse = self._opener.open(request, timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            error.close()
            if error.code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                raise FileNotFoundError(url) from error
            if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise PermissionError(str(error)) from error
            raise
        return response

    def _first_byte(self, location: Location) -> HTTPResponse | None:
        """Fetches a file's first byte, or None for an empty file. Signed URLs refuse a HEAD request."""
        try:
            response = self.get(str(location), "bytes=0-0")
        except HTTPError as error:
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return None
            raise
        if urlsplit(response.url).path.endswith("/"):
            response.close()
            raise IsADirectoryError(str(location))
        return response


class _RangedFile(File):
    def __init__(self, web: WebFileSystem, url: str, label: str, size: int, signature: str | None) -> None:
        super().__init__(label, size, signature)
        self._web = web
        self._url = url

    def fetch(self, offset: int, buffer: memoryview) -> int:
        done = 0
        # A server may send less than the range that it was asked for.
        while done < len(buffer) and offset + done < self.size:
            with self._web.get(self._url, f"bytes={offset + done}-{offset + len(buffer) - 1}") as response:
                start, size = _content_range(self.label, response)
                if _signature(size, response) != self.signature:
                    raise unavailable(f"{self.label} changed while it was being read; try again")
                count = response.readinto(buffer[done:]) if start == offset + done else 0
            if not count:
                raise unavailable(f"the server of {self.label} did not send the bytes asked for; try again")
            done += count
        return done

    def close(self) -> None:
        """Does nothing, as each request closes its own connection."""


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, allows: Callable[[Location], bool]) -> None:
        self._allows = allows

    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        # A query is welcome here, since stores redirect to signed URLs, but it stays out of messages.
        target = re.split(r"[?#]", newurl)[0]
        try:
            location = parse(target)
            if location.scheme not in WEB_PORTS or not self._allows(location):
                raise denied(
                    f"{req.full_url.partition('?')[0]} redirects to {target}, which is outside the allowed "
                    "prefixes; ask the operator to allow it"
                )
        except Error:
            fp.close()
            raise
        return super().redirect_request(req, fp, code, msg, headers, newurl)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


def _download(label: str, response: HTTPResponse) -> File:
    """Copies a file from a server that ignores ranges into a temporary file, which vanishes when closed."""
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(response, spool, 1 << 20)
        if response.length:
            raise IncompleteRead(b"", response.length)
        spool.flush()
        return LocalFile(label, io.FileIO(os.dup(spool.fileno())))


def _content_range(label: str, response: HTTPResponse) -> tuple[int, int]:
    """Returns where the reply starts, and the size of the whole file."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not found:
        raise unavailable(f"the server of {label} did not say which bytes it sent; use another server")
    return int(found[1]), int(found[2])


def _signature(size: int, response: HTTPResponse) -> str:
    return f"{size} {response.headers.get('ETag') or response.headers.get('Last-Modified')}"
