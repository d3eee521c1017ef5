"""Damaged checkpoints give an Error or the right values, and never take much memory."""

import random
import struct
import tracemalloc
from collections import Counter

import cramjam
import numpy as np
import pytest

from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import strings
from fnmesh_protos.tf.bundle_pb2 import BundleEntryProto, BundleHeaderProto
from fnmesh_storage.bundle import BundleReader, table
from fnmesh_storage.bundle.coding import extend_crc, mask, read_varints, varint
from fnmesh_storage.files import open_folder
from tests.storage.support import assert_same, fails, read_with_tensorflow, save_with_tensorflow

GRID = np.arange(12, dtype=np.float32).reshape(4, 3)
WHOLE = {"flags": np.array([True, False]), "one": np.array(7), "words": strings([b"", b"ab", b"c" * 130])}
EXPECTED = WHOLE | {"parts": GRID}
INDEX, DATA = "model.index", "model.data-00000-of-00001"


@pytest.fixture
def path(tmp_path):
    slices = [("parts", "4 3 0,2:-", GRID[:2]), ("parts", "4 3 2,2:-", GRID[2:])]
    save_with_tensorflow(tmp_path / "model", WHOLE, slices)
    tracemalloc.start()
    yield tmp_path
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


def load(path):
    with BundleReader(open_folder(path), "model") as reader:
        return {key: reader.read(key) for key in reader.entries}


def outcome(path, check_values):
    try:
        loaded = load(path)
    except Error as error:
        assert "; " in error.message
        return error.code.name
    if check_values:
        assert loaded.keys() == EXPECTED.keys()
        for key, value in EXPECTED.items():
            assert_same(loaded[key], value)
    return "OK"


def mutate(generator, content):
    at = generator.randrange(len(content))
    new = generator.choice([generator.randbytes(1), b"\0", b"\xff" * 9 + b"\1", b"\xff\xff\xff\x7f", b""])
    return content[:at] + new + content[at + generator.choice([0, 1, len(new), len(new)]) :]


def rows_block(index):
    """The first block of an index, as it is stored."""
    (_, _, offset, _), _ = read_varints(index[-48:], 0, 4)
    (_, key_size, _), position = read_varints(index, offset, 3)
    (_, size), _ = read_varints(index, position + key_size, 2)
    return index[:size]


def index_around(block, compression):
    """An index with valid checksums around any one block."""

    def sealed(block, compression=0):
        block += bytes([compression])
        return block + struct.pack("<I", mask(extend_crc(0, block)))

    handle = varint(0) + varint(len(block))
    directory = bytes([0, 1, len(handle)]) + b"\xff" + handle + struct.pack("<II", 0, 1)
    footer = (varint(len(block) + 5) + varint(len(directory))) * 2
    return sealed(block, compression) + sealed(directory) + footer.ljust(40, b"\0") + table.encode({})[-8:]


def test_snappy_blocks_are_read_as_tensorflow_reads_them(path):
    block = rows_block((path / INDEX).read_bytes())
    (path / INDEX).write_bytes(index_around(bytes(cramjam.snappy.compress_raw(block)), 1))
    assert_same(read_with_tensorflow(path / "model")["parts"], GRID)
    assert outcome(path, check_values=True) == "OK"


@pytest.mark.parametrize(("name", "code"), [(INDEX, "DATA_LOSS"), (DATA, "OUT_OF_RANGE")])
def test_every_truncation_is_noticed(path, name, code):
    content = (path / name).read_bytes()
    for size in range(len(content)):
        (path / name).write_bytes(content[:size])
        assert outcome(path, check_values=True) == code


@pytest.mark.parametrize("name", [INDEX, DATA])
def test_mutated_files_never_give_wrong_values(path, name):
    content, generator, outcomes = (path / name).read_bytes(), random.Random(1), Counter()
    for _ in range(250):
        (path / name).write_bytes(mutate(generator, content))
        outcomes[outcome(path, check_values=True)] += 1
    assert outcomes.keys() <= {"OK", "DATA_LOSS", "OUT_OF_RANGE"} and outcomes["DATA_LOSS"] > 150


@pytest.mark.parametrize("level", ["block", "snappy", "row"])
def test_mutations_behind_valid_checksums_fail_cleanly(path, level):
    index, generator, outcomes = (path / INDEX).read_bytes(), random.Random(2), Counter()
    block, rows = rows_block(index), table.decode(index)
    for _ in range(250):
        if level == "row":
            key = generator.choice(sorted(rows))
            damaged = table.encode(rows | {key: mutate(generator, rows[key])})
        else:
            stored = bytes(cramjam.snappy.compress_raw(block)) if level == "snappy" else block
            damaged = index_around(mutate(generator, stored), level == "snappy")
        (path / INDEX).write_bytes(damaged)
        outcomes[outcome(path, check_values=False)] += 1
    assert outcomes["DATA_LOSS"] > 125


def resize(entry, *sizes):
    del entry.shape.dim[:]
    for size in sizes:
        entry.shape.dim.add(size=size)


@pytest.mark.parametrize(
    ("key", "change", "code"),
    [
        (b"one", lambda e: resize(e, 1 << 40), "DATA_LOSS"),
        (b"one", lambda e: (resize(e, 1 << 40), setattr(e, "size", 8 << 40)), "OUT_OF_RANGE"),
        (b"one", lambda e: resize(e, 1 << 40, 1 << 40, 0), "DATA_LOSS"),
        (b"one", lambda e: resize(e, *[1] * 70), "DATA_LOSS"),
        (b"one", lambda e: setattr(e, "offset", -8), "DATA_LOSS"),
        (b"one", lambda e: setattr(e, "shard_id", 1), "DATA_LOSS"),
        (b"words", lambda e: resize(e, 1 << 40), "DATA_LOSS"),
        (b"words", lambda e: resize(e, 4), "DATA_LOSS"),
        (b"parts", lambda e: resize(e, 1 << 40, 3), "DATA_LOSS"),
        (b"parts", lambda e: e.slices.pop(), "DATA_LOSS"),
        (b"parts", lambda e: e.slices[1].CopyFrom(e.slices[0]), "DATA_LOSS"),
        (b"", lambda h: setattr(h, "num_shards", 1 << 30), "DATA_LOSS"),
        (b"", lambda h: setattr(h, "endianness", h.BIG), "UNIMPLEMENTED"),
        (b"", lambda h: setattr(h.version, "min_consumer", 2), "UNIMPLEMENTED"),
    ],
)
def test_false_claims_in_the_index_are_refused(path, key, change, code):
    rows = table.decode((path / INDEX).read_bytes())
    message = (BundleEntryProto if key else BundleHeaderProto).FromString(rows[key])
    change(message)
    (path / INDEX).write_bytes(table.encode(rows | {key: message.SerializeToString()}))
    with fails(code):
        load(path)
