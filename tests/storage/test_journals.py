"""What a journal in a folder and one in PostgreSQL both do, and the copy from either to the other."""

import random
import subprocess
import sys
import time

import pytest

from fnmesh_storage.journal import Append, Delete, Put
from fnmesh_storage.journal.copying import opened
from tests.server.support import PATIENCE, run_to_end

WRITER = """
import sys
from fnmesh_storage.journal import Put, copying

copying.LEASE_SECONDS = 0.1
with copying.opened(sys.argv[1]) as journal:
    for count in range(1, 100_000):
        journal.write([Put(key, [count.to_bytes(4) * int(sys.argv[2])]) for key in "ab"])
        print(count, flush=True)
"""


def contents(place):
    with opened(place) as journal:
        return {key: [journal.read(at).tobytes() for at in journal.records(key)] for key in journal.keys("")}


def test_records_come_back_in_order_whatever_their_size(state_place):
    blobs = [random.Random(0).randbytes(size) for size in (0, 1, 4 << 20, (8 << 20) + 1)]
    with opened(state_place) as journal:
        journal.write([Append("sizes", [blob[:3], memoryview(blob)[3:]]) for blob in blobs])
        journal.write([Put("old", [b"1"]), Append("old", [b"2"]), Put("old", [b"3"]), Put("gone", [b"4"])])
        journal.write([Delete("gone"), Delete("never")])
        assert [record.tobytes() for record in journal.scan("s")] == blobs
    assert contents(state_place) == {"sizes": blobs, "old": [b"3"]}


def test_random_batches_leave_what_a_dictionary_would_hold(state_place):
    rng, expected = random.Random(0), {}
    keys = ["a/1", "a/10", "a/%", "a_1", "b/'\\é\"", "b/" + rng.randbytes(5000).hex()]
    with opened(state_place) as journal:
        for _ in range(100):
            batch = []
            for key in rng.choices(keys, k=rng.randrange(5)):
                kind, data = rng.choice([Put, Append, Delete]), rng.randbytes(rng.randrange(20))
                batch.append(Delete(key) if kind is Delete else kind(key, [data]))
                before = expected.pop(key, [])
                if kind is not Delete:
                    expected[key] = [*before, data] if kind is Append else [data]
            journal.write(batch)
            heads = {key: own[-1][:8] for key, own in expected.items() if key.startswith("a/")}
            assert {own.key: own.head for own in journal.summaries("a/", 8)} == heads
        assert journal.batch == 100 and journal.size() > 0
    assert contents(state_place) == expected


@pytest.mark.parametrize(("seed", "words"), [(0, 50_000), (1, 1), (2, 800_000)])
def test_a_kill_at_any_instant_keeps_whole_batches_and_all_that_were_acknowledged(state_place, seed, words):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, state_place, str(words)], stdout=subprocess.PIPE
    ) as writer:
        first = writer.stdout.readline()
        time.sleep(random.Random(seed).uniform(0, 0.2))
        writer.kill()
        writer.wait(PATIENCE)
        acknowledged = int((first + writer.stdout.read()).split()[-1])
    found = contents(state_place)
    assert found["a"] == found["b"]
    assert int.from_bytes(found["a"][0][:4]) in (acknowledged, acknowledged + 1)


def test_a_copy_goes_either_way_and_overwrites_nothing(postgres, tmp_path):
    first, url, last = str(tmp_path / "first"), postgres.new_database(), str(tmp_path / "last")
    with opened(first) as journal:
        journal.write([Put("b", [random.Random(0).randbytes(9 << 20)]), Put("a", [b""]), Append("a", [b"2"])])
    for source, destination in ((first, url), (url, last)):
        assert run_to_end("copy-state", source, destination).stdout.startswith("copied 3 records")
    assert list(contents(last).items()) == list(contents(first).items())
    for source, destination, said in (
        (first, url, "holds a mesh's state already"),
        (tmp_path / "absent", tmp_path / "new", "holds no mesh's state"),
        (postgres.new_database(), tmp_path / "new", "holds no mesh's state"),
        (first, "mysql://host/state", "give a folder, or a postgresql:// URL"),
    ):
        done = run_to_end("copy-state", source, destination)
        assert done.returncode == 1 and said in done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"first", "last"}
