"""Folders that are old, or on a disk that fills up."""

import contextlib
import json
import sqlite3
import struct

import google_crc32c
import numpy as np

import fnmesh
from tests.server.small_disk import run_on_small_disk
from tests.server.support import long_test, refused, run_to_end


def field(number, value):
    """One protobuf field. Bytes are written by hand, so that no change to a .proto file can change them."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def record(message=b"", layout=(), *arrays):
    description = struct.pack(f"<{len(layout)}q", *layout)
    head = struct.pack("<II", len(message), len(description)) + message + description
    return b"".join(part + bytes(-len(part) % 64) for part in (head, *(array.tobytes() for array in arrays)))


def write_format_1(folder, records):
    with contextlib.closing(sqlite3.connect(folder / "journal.db")) as db, db:
        db.executescript(
            """
            PRAGMA application_id = 1718513011;
            PRAGMA user_version = 1;
            CREATE TABLE head (batch INTEGER NOT NULL, checksums INTEGER NOT NULL);
            CREATE TABLE pieces (
                id INTEGER PRIMARY KEY, key TEXT NOT NULL, start INTEGER NOT NULL, size INTEGER NOT NULL,
                checksum INTEGER NOT NULL, data BLOB NOT NULL
            );
            CREATE INDEX pieces_by_key ON pieces (key);
            """
        )
        for key, data in records:
            checksum = google_crc32c.value(key.encode() + struct.pack("<qq", 0, len(data)) + data)
            db.execute("INSERT INTO pieces VALUES (NULL, ?, 0, ?, ?, ?)", (key, len(data), checksum, data))
        db.execute("INSERT INTO head SELECT 5, sum(checksum) FROM pieces")
    batch = struct.pack("<Q", 5)
    (folder / "acknowledged").write_bytes(batch + struct.pack("<I", google_crc32c.value(batch)))


def write_every_kind_of_record(folder):
    float32, int64 = 1, 9
    default, device = field(1, b"default"), b"/job:worker/replica:0/task:0/device:CPU:0"
    x, y = (field(1, name) + field(3, float32) for name in (b"x", b"y"))
    same = field(1, field(1, b"same") + field(2, x) + field(3, y)) + field(4, field(1, b"y") + field(2, b"x"))
    info = field(1, b"v") + field(2, 77) + field(3, device) + field(4, float32) + field(5, 3) + field(6, 12)
    edits = (0, 4, 2, *b"rows", int64, 8, 1, 1, float32, 4, 1, 1)
    row = field(3, device) + field(4, float32) + field(5, 1) + field(6, 4)
    first, second = field(1, b"s") + row + 2 * field(8, field(1, 1)), field(1, b"s\x021") + row
    signature = field(1, field(1, b"x") + field(2, field(2, float32))) + field(
        2, field(1, b"y") + field(2, field(2, float32))
    )
    serve = same + field(1, field(1, b"signatures/s"))  # the later name wins
    model = field(2, b"m") + field(3, b"\x01scope") + field(4, 7) + field(6, field(1, serve))
    write_format_1(
        folder,
        [
            (
                'model/["default", "m"]',
                record(default + model + field(7, field(1, b"s") + field(2, signature))),
            ),
            ("variable/60", record(field(1, b"\x01scope") + field(2, field(1, b"w") + row) + field(3, 60))),
            ("value/60", record(b"", (float32, 4, 1, 1), np.float32([8]))),
            ("variable/50", record(default + field(2, first) + field(3, 50))),
            ("value/50", record(b"", (float32, 4, 1, 1), np.float32([5]))),
            ("variable/51", record(default + field(2, second) + field(3, 51))),
            ("value/51", record(b"", (float32, 4, 1, 1), np.float32([6]))),
            (f"function/{json.dumps(['default', 'same'])}", record(default + field(2, same) + field(3, 1))),
            ("variable/42", record(default + field(2, info) + field(3, 42) + field(4, 128))),
            ("value/42", record(b"", (float32, 12, 1, 3), np.float32([1, 2, 3]))),
            ("value/42", record(b"", edits, np.int64([1]), np.float32([20]))),
            (
                f"outcome/{json.dumps(['default', 'paid'])}",
                record(default + field(2, b"paid"), (float32, 4, 0), np.float32(9)),
            ),
        ],
    )


def check_every_kind_of_record(state):
    with fnmesh.local(workers=1, state=state) as mesh:
        assert mesh.variables["v"].read().tolist() == [1, 20, 3]
        assert (list(mesh.variables), mesh.variables["s"].read().tolist()) == (["s", "v"], [5, 6])
        assert mesh.call("same", 4.0) == [4]
        assert mesh.call("same", 4.0, call_id="paid") == [9]
        assert mesh.models["m"].signatures["s"](x=4)["y"] == 4
        mesh.variables["v"].assign([4, 5, 6])
    with fnmesh.local(workers=1, state=state) as mesh:
        assert (mesh.models["m"].version, mesh.models["m"].info.size) == (7, 4)
        mesh.models["m"].unload()


@long_test
def test_a_folder_in_format_1_is_copied_whole_to_a_database(postgres, tmp_path):
    write_every_kind_of_record(tmp_path)
    url = postgres.new_database()
    assert run_to_end("copy-state", tmp_path, url).returncode == 0
    check_every_kind_of_record(url)
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)


def test_a_folder_in_format_1_opens(tmp_path):
    write_every_kind_of_record(tmp_path)
    check_every_kind_of_record(tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        assert not db.execute("SELECT key FROM pieces WHERE key LIKE 'model/%'").fetchall()


def test_a_damaged_folder_is_a_clear_refusal(tmp_path):
    (tmp_path / "journal.db").write_bytes(b"not a database" * 100)
    with refused("DATA_LOSS", "restore the folder"):
        fnmesh.local(workers=1, state=tmp_path)


def fill_the_disk(folder):
    """Runs in a process for which `folder` is a disk of 16 MiB."""

    @fnmesh.trace
    def grow(variable, value):
        fnmesh.op.AssignVariableOp(variable, value)

    piece = np.ones(1 << 19, np.uint8)
    with fnmesh.local(workers=1, state=folder) as mesh:
        count = mesh.variable("count", 1)
        with refused("RESOURCE_EXHAUSTED", "free some space"):
            grow(count, np.ones(4 << 20, np.int32))
        assert count.read() == 1
        count.assign(2)
        made = []
        with refused("RESOURCE_EXHAUSTED"):
            for index in range(40):
                made.append(mesh.variable(f"piece{index}", piece))
        assert len(made) >= 4
        for _ in range(3):
            made.pop().delete()
        made.append(mesh.variable("after", piece))
    with fnmesh.local(workers=1, state=folder) as mesh:
        assert set(mesh.variables) == {"count", *(variable.name for variable in made)}
        assert mesh.variables["count"].read() == 2
        assert all(mesh.variables[variable.name].read().all() for variable in made)


def test_a_full_disk_fails_the_call_and_loses_nothing(tmp_path):
    run_on_small_disk(fill_the_disk, tmp_path, 16)
