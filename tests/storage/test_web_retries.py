"""Reads from a web server that fails now and then."""

import email.utils
import time

import pytest

from fnmesh_storage.files import open_folder, web_client
from tests.storage.support import fails

CONTENT = bytes(range(256)) * 10_000


@pytest.fixture
def site(web):
    (web.root / "file").write_bytes(CONTENT)
    return open_folder(web.url)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["drop", "truncate", (429, {}), (503, {"Retry-After": "soon"})], ids=str)
def test_transient_failures_are_passed_over(web, site, fault, ranges):
    web.ranges, web.faults = ranges, [fault, fault]
    with site.open("file") as file:
        web.faults = [fault, fault]
        assert file.read() == CONTENT
    assert len(web.requests) >= 3
    web.lists, web.faults = True, [(502, {})]
    assert site.names() == ["file"]


def test_a_file_that_changes_between_tries_is_not_mixed(web, site):
    with site.open("file") as file, fails("UNAVAILABLE", "changed while"):
        web.faults = [(503, {})]
        (web.root / "file").write_bytes(CONTENT[::-1])
        file.read()


def test_retry_after_is_waited_for(web, site):
    web.faults = [(503, {"Retry-After": 1})]
    started = time.monotonic()
    assert site.exists("file")
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("as_date", [False, True])
def test_a_wait_that_is_too_long_fails_at_once(web, site, as_date):
    wait = email.utils.formatdate(time.time() + 3600, usegmt=True) if as_date else 3600
    web.faults = [(429, {"Retry-After": wait})]
    with fails("UNAVAILABLE", r"429.*asks to wait 3\d{3} seconds"):
        site.read("file")
    assert len(web.requests) == 1


@pytest.mark.parametrize(("status", "tries"), [(503, web_client.MAX_TRIES), (400, 1), (501, 1)])
def test_only_transient_failures_are_tried_again_and_not_for_ever(web, site, status, tries):
    web.statuses = {"/file": status}
    with fails("UNAVAILABLE", f"HTTP Error {status}"):
        site.read("file")
    assert len(web.requests) == tries


def test_one_connection_serves_many_requests(web, site):
    web.redirects, web.faults = {"/moved": "/file"}, [(503, {})]
    with site.open("moved") as file:
        assert b"".join(file.read(start, 256_000) for start in range(0, file.size, 256_000)) == CONTENT
    assert site.exists("file")
    assert (len(web.requests), web.connections) == (24, 1)


def test_the_environments_proxy_is_used(web, site, monkeypatch):
    """The server stands in as its own proxy, and so sees whole URLs."""
    monkeypatch.setenv("http_proxy", web.url.replace("//", "//me:p%40ss@"))
    site.exists("file")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    site.exists("file")
    assert web.requests == [f"{web.url}/file", "/file"]
    assert [headers["Proxy-Authorization"] for headers in web.headers] == ["Basic bWU6cEBzcw==", None]
