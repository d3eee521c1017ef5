"""`Access.folder` contacts nothing, and the tests that go further stay on their own files and server."""

import pytest

from fnmesh_storage.files import Access, open_folder
from tests.storage.support import fails


@pytest.fixture
def data(tmp_path):
    for name in ("data", "data2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    return tmp_path / "data"


@pytest.mark.parametrize(
    "form", ["{}", "{}/", "{}/../data/.", "file://{}", "FILE://localhost{}", "local://{}"]
)
def test_every_spelling_of_an_allowed_path_works(data, form):
    assert Access([data]).folder(form.format(data)).read("file") == b"data"


@pytest.mark.parametrize(
    "form",
    [
        "{}2",
        "{}/..",
        "{}/../data2",
        "file://{}/%2e%2e/data2",
        "file://{}/%00",
        "file://elsewhere{}",
        "{}/\0",
        "simplecache::file://{}",
        "zip://file::{}/a.zip",
        "{0}/a::file://{0}2",
        "memory://{}",
        "",
    ],
)
def test_other_paths_are_refused(data, form):
    with fails("PERMISSION_DENIED"):
        Access([data]).folder(form.format(data))


def test_nothing_is_allowed_by_default(data):
    with fails("PERMISSION_DENIED", "ask the operator"):
        Access([]).folder(data)


@pytest.mark.parametrize(
    "tail",
    [
        "2",
        "/../b",
        "/%2e%2e/b",
        "/%252E%252e/b",
        "/..%2fb",
        "/..%5cb",
        "/..;/b",
        "/a?x=1",
        "/a#b",
        "/a::b",
        "/%0a",
    ],
)
def test_urls_cannot_leave_their_prefix(web, tail):
    for prefix in (f"{web.url}/models", "memory://bucket/models"):
        assert Access([prefix]).folder(f"{prefix}/a").label == f"{prefix}/a"
        with fails("PERMISSION_DENIED"):
            Access([prefix]).folder(prefix + tail)
    assert web.requests == []


def test_hosts_and_schemes_must_match_whole(web):
    for url in (f"{web.url}0/a", web.url.replace("http", "https"), f"{web.url}@127.0.0.1/a"):
        with fails("PERMISSION_DENIED"):
            Access([web.url]).folder(url)
    with fails("PERMISSION_DENIED"):
        Access(["memory://bucket"]).folder("memory://bucket2/a")
    assert Access(["memory://"]).folder("memory://bucket2/a").names() == []


@pytest.mark.parametrize("name", ["../data2/file", "a/../../data2/file", "{}2/file", "a\0", "."])
def test_names_stay_in_their_folder_even_where_more_is_allowed(data, name):
    folder, name = Access([data.parent]).folder(data), name.format(data)
    for use in (folder.read, folder.exists, folder.child, folder.remove, lambda n: folder.replace(n, b"")):
        with fails("PERMISSION_DENIED", "within its folder"):
            use(name)


def test_links_are_followed_only_within_the_prefixes(data):
    (data / "near").symlink_to("file")
    (data / "far").symlink_to("../data2/file")
    (data / "door").symlink_to("../data2")
    folder = open_folder(data)
    assert folder.read("near") == b"data"
    for use in (
        lambda: folder.read("far"),
        lambda: folder.read("door/file"),
        lambda: folder.child("door").names(),
        lambda: folder.replace("door/new", b""),
        lambda: Access([data]).folder(data / "door"),
    ):
        with fails("PERMISSION_DENIED"):
            use()
    assert Access([data, f"{data}2"]).folder(data).read("far") == b"data2"
    with folder.create("far") as output:
        output.write(b"new")
    assert (folder.read("far"), (data / "door/file").read_text()) == (b"new", "data2")


def test_redirects_are_followed_only_within_the_prefixes(web, data):
    (web.root / "models").mkdir()
    (web.root / "models/real").write_text("inside")
    (web.root / "private").write_text("outside")
    leaving = {"/models/a": "/private", "/models/b": "%2e%2e/private", "/models/c": "/models/a"}
    web.redirects = leaving | {"/models/moved": "real?signature=1", "/models/disk": (data / "file").as_uri()}
    folder = Access([f"{web.url}/models", data]).folder(f"{web.url}/models")
    assert folder.read("moved") == b"inside"
    for name in "abc":
        with fails("PERMISSION_DENIED"):
            folder.read(name)
    with fails("UNAVAILABLE", "not allowed"):
        folder.read("disk")
    assert not any("private" in path for path in web.requests)


def test_a_checkpoint_prefix_is_split_from_its_folder(data):
    access = Access([data])
    for place in (data / "my model", (data / "my model").as_uri()):
        folder, name = access.split(place)
        assert (folder.names(), name) == (["file"], "my model")
    # Its files would be data.index and the like, beside the allowed folder.
    with fails("PERMISSION_DENIED"):
        access.split(data)
    with fails("INVALID_ARGUMENT", "names a folder"):
        access.split(f"{data}/")
