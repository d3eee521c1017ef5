"""Makes HTTP requests: it reuses connections, checks redirects, and tries again after transient failures.

urllib3's own retries end once the headers have come, and its redirects lead anywhere, so both are done here.
"""

import contextlib
import random
import re
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from fnmesh_storage.files.locations import WEB_PORTS, Location, denied, parse

T = TypeVar("T")

TIMEOUT_SECONDS = 60
MAX_TRIES = 7
FIRST_PAUSE_SECONDS = 0.2  # each later pause is twice as long
RETRY_SECONDS = 60  # no try starts later than this after the first failure
_MAX_REDIRECTS = 10
_MAX_IDLE_CONNECTIONS = 16  # for each host
# The rest of a response is read only to keep its connection, which is not worth more bytes than this.
_MAX_DRAINED_BYTES = 1 << 16
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRORS = (exceptions.ProtocolError, exceptions.TimeoutError, exceptions.ProxyError)


class StatusError(OSError):
    """A server answered with a status that is not a success."""

    def __init__(self, response: BaseHTTPResponse) -> None:
        super().__init__(f"HTTP Error {response.status}: {response.reason}")
        self.status = response.status
        self.retry_after = 0.0
        with contextlib.suppress(exceptions.InvalidHeader):
            self.retry_after = urllib3.Retry().get_retry_after(response) or 0.0


class WebClient:
    """Several threads may use it at once."""

    def __init__(self, allows: Callable[[Location], bool]) -> None:
        self._allows = allows
        self._direct = urllib3.PoolManager(maxsize=_MAX_IDLE_CONNECTIONS)
        self._proxied: dict[str, urllib3.PoolManager] = {}  # by the proxy's URL

    def get(self, url: str, span: str | None, read: Callable[[BaseHTTPResponse, str], T]) -> T:
        """Returns `read(response, final URL)`. If the body breaks off, `read` gets a new response."""
        deadline, tries = None, 1
        while True:
            try:
                with self._follow_redirects(url, {"Range": span} if span else {}) as answer:
                    return read(*answer)
            except (StatusError, exceptions.HTTPError) as error:
                if not _is_transient(error):
                    raise
                asked = error.retry_after if isinstance(error, StatusError) else 0.0
                pause = max(asked, FIRST_PAUSE_SECONDS * 2 ** (tries - 1) * random.uniform(0.5, 1))
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                if tries == MAX_TRIES or time.monotonic() + pause > deadline:
                    wish = f", and the server asks to wait {asked:.0f} seconds" if asked else ""
                    raise OSError(f"{error} (at try {tries}){wish}") from error
            time.sleep(pause)
            tries += 1

    @contextlib.contextmanager
    def _follow_redirects(self, url: str, headers: dict[str, str]) -> Iterator[tuple[BaseHTTPResponse, str]]:
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._pools_for(url).request(
                "GET",
                url,
                headers=headers,
                timeout=TIMEOUT_SECONDS,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            try:
                if not (target := response.get_redirect_location()):
                    _check_status(response)
                    yield response, url
                    return
                url = self._check_redirect(url, target)
            finally:
                _release(response)
        raise OSError(f"its server redirects more than {_MAX_REDIRECTS} times")

    def _check_redirect(self, url: str, target: str) -> str:
        """Returns the URL that a redirect leads to, if it may be followed."""
        target = urljoin(url, quote(target, string.punctuation, "latin-1"))  # headers are decoded as Latin-1
        # A query is welcome here, since stores redirect to signed URLs, but it stays out of messages.
        source, place = (re.split(r"[?#]", text)[0] for text in (url, target))
        if urlsplit(place).scheme not in WEB_PORTS:
            raise OSError(f"a redirect to {place} is not allowed, as that is not a web address")
        if not self._allows(parse(place)):
            raise denied(
                f"{source} redirects to {place}, which is outside the allowed prefixes; "
                "ask the operator to allow it"
            )
        return target

    def _pools_for(self, url: str) -> urllib3.PoolManager:
        """Honours `http_proxy`, `https_proxy` and `no_proxy`, which urllib3 does not read."""
        parts = urlsplit(url)
        proxy = urllib.request.getproxies().get(parts.scheme)
        if not proxy or urllib.request.proxy_bypass(parts.netloc):
            return self._direct
        if proxy not in self._proxied:
            address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            self._proxied[proxy] = urllib3.ProxyManager(
                address._replace(auth=None).url,
                proxy_headers=urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth)),
                maxsize=_MAX_IDLE_CONNECTIONS,
            )
        return self._proxied[proxy]


def _check_status(response: BaseHTTPResponse) -> None:
    if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise FileNotFoundError
    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise PermissionError(str(StatusError(response)))
    if response.status >= HTTPStatus.MULTIPLE_CHOICES:
        raise StatusError(response)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, StatusError):
        return error.status in _TRANSIENT_STATUSES
    if isinstance(error, exceptions.SSLError):  # only if the connection closed, and not for a bad certificate
        return any(isinstance(cause, ssl.SSLEOFError) for cause in error.args)
    return isinstance(error, _TRANSIENT_ERRORS)


def _release(response: BaseHTTPResponse) -> None:
    if response.length_remaining is not None and response.length_remaining <= _MAX_DRAINED_BYTES:
        response.drain_conn()
    response.close()  # a connection whose response was read to its end is already back in the pool
    response.release_conn()
