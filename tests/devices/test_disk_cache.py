import os
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from fnmesh_worker import disk_cache
from fnmesh_worker.disk_cache import DiskCache


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def test_code_for_another_machine_is_never_read(folder):
    DiskCache(folder, "avx512").put("key", b"code")
    assert DiskCache(folder, "avx512").get("key") == b"code"
    assert DiskCache(folder, "avx2").get("key") is None


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:40], lambda b: b[:-1] + b"?", lambda b: b + b"?"]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    cache = DiskCache(folder, "")
    cache.put("key", b"code" * 10)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"code")
    assert cache.get("key") == b"code"


def test_what_others_can_write_is_not_trusted(folder):
    cache = DiskCache(folder, "")
    cache.put("key", b"code")
    (entry,) = folder.iterdir()
    for path in (entry, folder):
        path.chmod(0o770)
        assert cache.get("key") is None
        path.chmod(0o700)
        assert cache.get("key") == b"code"


def test_another_users_folder_is_not_trusted(folder, monkeypatch):
    DiskCache(folder, "")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(PermissionError):
        DiskCache(folder, "")


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 3500)])
def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch, limit, value):
    monkeypatch.setattr(disk_cache, limit, value)
    cache = DiskCache(folder, "")
    (folder / "notes").write_bytes(bytes(5000))
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(folder / cache._name(key), (age, age))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
    assert (folder / "notes").exists()


def test_users_of_one_folder_never_see_part_of_an_entry(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_ENTRIES", 8)

    def use(number):
        cache, value = DiskCache(folder, ""), bytes([number % 3]) * 100_000
        cache.put(str(number % 3), value)
        return cache.get(str(number % 3)) == value

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(use, range(60)))
    assert len(list(folder.iterdir())) == 3


def test_the_folder_may_be_deleted_at_any_time(folder):
    cache = DiskCache(folder, "")
    folder.rmdir()
    cache.put("key", b"code")
    assert cache.get("key") == b"code"


@pytest.fixture
def enabled():
    before = jax.config.jax_enable_compilation_cache
    yield lambda: jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", before)


@pytest.mark.parametrize("home", ["absent", "file"])
def test_a_user_without_a_usable_home_quietly_has_no_cache(tmp_path, monkeypatch, caplog, enabled, home):
    (tmp_path / "file").touch()
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / home))
    disk_cache.enable(None)
    assert (enabled(), caplog.text, os.listdir(tmp_path)) == (False, "", ["file"])


def test_a_named_folder_that_is_open_to_others_gets_a_warning(tmp_path, caplog, enabled):
    tmp_path.chmod(0o777)
    disk_cache.enable(str(tmp_path))
    assert not enabled()
    assert f"{tmp_path}: other users can write to it" in caplog.text
