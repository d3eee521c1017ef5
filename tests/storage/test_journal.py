"""What is particular to the journal in a folder. `test_journals.py` has what both kinds share."""

import contextlib
import os
import random
import shutil
import sqlite3

import pytest

from fnmesh_protos.errors import Error
from fnmesh_storage.journal import FORMAT_VERSION, Append, Delete, FolderJournal, Put
from tests.mutation import mutate_bytes


def opened(folder):
    return contextlib.closing(FolderJournal(folder))


def contents(folder):
    with opened(folder) as journal:
        return {key: [journal.read(at).tobytes() for at in journal.records(key)] for key in journal.keys("")}


def assert_refused(folder, code, words):
    with pytest.raises(Error, match=words) as caught:
        FolderJournal(folder)
    assert caught.value.code.name == code


def edit(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "journal.db", isolation_level=None)) as db:
        db.execute(statement)


@pytest.fixture
def folder(tmp_path):
    with opened(tmp_path / "state") as journal:
        journal.write([Put("a", [b"one"]), Append("a", [b"two"]), Put("b", [bytes(range(256)) * 40])])
    return tmp_path / "state"


@pytest.fixture
def crashed(folder, tmp_path):
    """The files as a crash leaves them, with a last batch that was written but not yet acknowledged."""
    with opened(folder) as journal:
        journal.write([Put("c", [b"acknowledged"])])
        mark = (folder / "acknowledged").read_bytes()
        journal.write([Put("d", [bytes(20_000)]), Delete("a")])
        shutil.copytree(folder, tmp_path / "crashed", ignore=shutil.ignore_patterns("reserve"))
    (tmp_path / "crashed/acknowledged").write_bytes(mark)
    return tmp_path / "crashed"


def test_only_its_owner_can_read_the_state(crashed, folder):
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *crashed.iterdir()))


@pytest.mark.parametrize("missing", [1, 100, 10_000])
def test_a_torn_tail_is_dropped(crashed, missing):
    log = crashed / "journal.db-wal"
    os.truncate(log, log.stat().st_size - missing)
    assert set(contents(crashed)) == {"a", "b", "c"}


def test_a_log_that_lacks_an_acknowledged_batch_is_refused(crashed):
    os.truncate(crashed / "journal.db-wal", 100)
    assert_refused(crashed, "DATA_LOSS", "was acknowledged")


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("UPDATE pieces SET data = x'6f6e66' WHERE id = 1", "fails its checksum"),
        ("UPDATE pieces SET key = 'c' WHERE key = 'b'", "fails its checksum"),
        ("DELETE FROM pieces WHERE id = 2", "records are missing"),
        ("DELETE FROM head", "wrong form"),
        ("PRAGMA application_id = 1", "not fnmesh's"),
    ],
)
def test_damage_is_refused(folder, statement, words):
    edit(folder, statement)
    assert_refused(folder, "DATA_LOSS", words)


def test_a_missing_or_emptied_database_is_refused(folder):
    (folder / "journal.db").write_bytes(b"")
    assert_refused(folder, "DATA_LOSS", "damaged")
    (folder / "journal.db").unlink()
    assert_refused(folder, "DATA_LOSS", "missing")


def test_a_newer_format_is_refused_and_left_alone(folder):
    edit(folder, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = (folder / "journal.db").read_bytes()
    assert_refused(folder, "FAILED_PRECONDITION", "upgrade fnmesh")
    assert (folder / "journal.db").read_bytes() == before


def test_a_second_user_is_refused(folder):
    with opened(folder):
        assert_refused(folder, "FAILED_PRECONDITION", "another coordinator")
    assert set(contents(folder)) == {"a", "b"}


def test_deleting_shrinks_the_files(folder):
    with opened(folder) as journal:
        journal.write([Put("large", [bytes(40 << 20)])])
        journal.write([Delete("large")])
        for count in range(1500):
            journal.write([Put("small", [count.to_bytes(4)])])
        assert sum(path.stat().st_size for path in folder.iterdir()) < 20 << 20


def test_mutated_files_give_what_was_written_or_a_refusal(crashed, tmp_path):
    def read_files():
        return {path.name: path.read_bytes() for path in sorted(crashed.iterdir()) if path.name != "reserve"}

    after_crash, latest, after_shutdown = read_files(), contents(crashed), read_files()
    acknowledged = {"a": [b"one", b"two"], "b": latest["b"], "c": latest["c"]}
    rng, refusals = random.Random(0), 0
    for round in range(3000 if os.environ.get("FNMESH_LONG_TESTS") else 300):
        folder = tmp_path / "mutated"
        folder.mkdir()
        given = dict(after_crash if round % 2 else after_shutdown)
        name = rng.choice([name for name in given for _ in range(1 if name == "acknowledged" else 5)])
        data = given[name]
        # Most of a database is padding, so the damage goes near a byte that is in use.
        start = max(0, rng.choice([at for at in range(0, len(data), 3) if data[at]]) - 8)
        end = start + 16
        given[name] = data[:start] + mutate_bytes(rng, data[start:end]).ljust(16, b"\0")[:16] + data[end:]
        for name, data in given.items():
            (folder / name).write_bytes(data)
        try:
            assert contents(folder) in ((latest, acknowledged) if round % 2 else (latest,)), round
        except Error as error:
            assert error.code.name in ("DATA_LOSS", "FAILED_PRECONDITION")
            refusals += 1
        shutil.rmtree(folder)
    assert refusals > 50
