import os

import fsspec
import pytest

from fnmesh_storage.files import Access, BlockCache, open_folder
from tests.storage.support import fails

CONTENT = bytes(range(256))


def test_written_files_are_listed_and_read_by_range(folder):
    assert folder.names() == []
    with folder.create("deep/er/a b%41") as output:
        output.write(CONTENT[:100])
        output.write(memoryview(CONTENT)[100:])
    folder.replace("empty", b"")
    assert folder.names() == ["deep", "empty"]
    assert folder.child("deep/er").names() == ["a b%41"]
    assert [folder.exists(name) for name in ("empty", "deep", "other", "empty/x")] == [True] + [False] * 3
    assert (folder.size("deep/er/a b%41"), folder.read("empty")) == (256, b"")
    with folder.open("deep/er/a b%41") as file:
        assert file.read(60, 140) == CONTENT[60:200]
        buffer = bytearray(10)
        with fails("OUT_OF_RANGE", "has 256 bytes"):
            file.read_into(250, memoryview(buffer))
        assert buffer[:6] == CONTENT[250:]
    with fails("NOT_FOUND", "other"):
        folder.open("other")
    with fails("FAILED_PRECONDITION", "is a folder"):
        folder.open("deep")


def test_replacing_is_seen_and_a_failed_write_leaves_nothing(folder):
    for content in (b"old", b"new"):
        folder.replace("a", content)
        assert folder.read("a") == content
    with pytest.raises(KeyError), folder.create("b") as output:
        output.write(b"half")
        raise KeyError
    assert folder.names() == ["a"]


def test_odd_local_files_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    folder = open_folder(tmp_path)
    with fails("FAILED_PRECONDITION", "pipe or a device"):
        folder.open("pipe")
    with fails("FAILED_PRECONDITION", "is a file"):
        folder.open("file/below")
    with fails("INVALID_ARGUMENT", "symbolic links"):
        folder.open("loop")


def test_a_file_system_that_knows_no_sizes_is_refused():
    class Sizeless(fsspec.AbstractFileSystem):
        def info(self, path):
            return {"name": path, "type": "file", "size": None}

    fsspec.register_implementation("sizeless", Sizeless, clobber=True)
    with fails("UNIMPLEMENTED", "cannot tell its size"):
        open_folder("sizeless://store").read("file")


def test_an_unknown_scheme_asks_for_a_plugin():
    with fails("UNIMPLEMENTED", "fsspec plugin"):
        open_folder("nosuchscheme://bucket/model")


@pytest.mark.parametrize("manners", [{}, {"ranges": False}, {"most_bytes": 50}])
def test_web_servers_of_any_manners_are_read(web, manners):
    vars(web).update(manners)
    (web.root / "a b#.txt").write_bytes(CONTENT)
    (web.root / "empty").touch()
    folder = open_folder(web.url)
    with folder.open("a b#.txt") as file:
        assert (file.size, file.read(70, 130), file.read(3, 2)) == (256, CONTENT[70:200], CONTENT[3:5])
    assert (folder.exists("empty"), folder.read("empty"), folder.exists("other")) == (True, b"", False)
    assert folder.names() == []
    web.lists = True
    (web.root / "inner").mkdir()
    assert folder.names() == ["a b#.txt", "empty", "inner"]
    assert not folder.exists("inner")


def test_web_failures_keep_their_causes(web):
    (web.root / "file").write_bytes(CONTENT)
    web.statuses = {"/secret": 403, "/broken": 500}
    web.redirects = {"/circle": "/circle"}
    folder = open_folder(web.url)
    for name, code in {
        "secret": "PERMISSION_DENIED",
        "broken": "UNAVAILABLE",
        "circle": "UNAVAILABLE",
    }.items():
        with fails(code, name):
            folder.exists(name)
    with fails("UNIMPLEMENTED"):
        folder.replace("file", b"")
    with folder.open("file") as file, fails("UNAVAILABLE", "changed while"):
        (web.root / "file").write_bytes(CONTENT[::-1])
        file.read()
    web.hangs_up = True
    with fails("UNAVAILABLE"):
        folder.read("file")


def test_the_cache_saves_requests_until_the_file_changes(web):
    (web.root / "file").write_bytes(CONTENT)
    folder = Access([web.url], cache=BlockCache(block_size=100)).folder(web.url)
    assert folder.read("file") == CONTENT
    web.requests.clear()
    assert folder.read("file") == CONTENT
    assert len(web.requests) == 1
    (web.root / "file").write_bytes(CONTENT[::-1])
    assert folder.read("file") == CONTENT[::-1]
