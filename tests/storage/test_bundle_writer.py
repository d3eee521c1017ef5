import itertools
import tracemalloc

import numpy as np
import pytest

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import strings
from fnmesh_storage.bundle import BundleReader, write_bundle
from fnmesh_storage.files import open_folder
from fnmesh_storage.files.local import LocalFileSystem
from tests.storage.support import assert_same, fails, read_with_tensorflow

GRID = np.arange(60, dtype=np.float32).reshape(10, 6)
TENSORS = {
    "z": GRID,
    "strided": GRID.T[::2],
    "broadcast": np.broadcast_to(np.int64(3), (4, 5)),
    "scalar": np.array(1j, np.complex64),
    "flags": np.array([True, False]),
    "bfloat16": np.arange(3).astype(dtypes.BFLOAT16),
    "empty": np.zeros((0, 2), np.uint8),
    "wörter": strings([b"", b"a\0", b"\xff" * 200, b"x" * 20_000], (2, 2)),
    "word": strings([b"one"], ()),
    "no words": strings([]),
}


def save(folder, values):
    with write_bundle(folder, "model") as writer:
        for key, value in values.items():
            writer.add(key, value)


def load(folder):
    with BundleReader(folder, "model") as reader:
        return {key: reader.read(key) for key in reader.entries}


def test_tensorflow_and_fnmesh_read_what_was_written(folder, tmp_path):
    for generation in range(3):
        expected = TENSORS | {"generation": np.array(generation)}
        save(folder, expected)
        assert len(folder.names()) == 2 + generation % 2
        copy = tmp_path / str(generation)
        copy.mkdir()
        for name in folder.names():
            (copy / name).write_bytes(folder.read(name))
        for loaded in (load(folder), read_with_tensorflow(copy / "model")):
            assert loaded.keys() == expected.keys()
            for key, value in expected.items():
                assert_same(loaded[key], value)


@pytest.mark.parametrize("count", [0, 2500])
def test_tensorflow_finds_every_key(tmp_path, count):
    values = {f"v{number}": np.array(number) for number in range(count)}
    save(open_folder(tmp_path), values)
    assert read_with_tensorflow(tmp_path / "model") == values


def test_large_tensors_stream_in_bounded_memory(tmp_path):
    shape = (64 << 10, 128)
    numbers = (np.full((1024, 128), block, np.int32) for block in range(64))
    words = (strings([bytes([block]) * (1 << 20)]) for block in range(24))
    tracemalloc.start()
    try:
        with write_bundle(open_folder(tmp_path), "model") as writer:
            writer.add_blocks("numbers", np.dtype(np.int32), shape, numbers)
            writer.add_blocks("words", dtypes.STRING, (24,), words)
            writer.add("ones", np.broadcast_to(np.int32(1), shape))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    loaded = read_with_tensorflow(tmp_path / "model")
    assert (loaded["numbers"] == np.arange(shape[0])[:, None] // 1024).all() and loaded["ones"].all()
    assert loaded["words"].tolist() == [bytes([block]) * (1 << 20) for block in range(24)]


def test_a_failed_source_leaves_the_earlier_checkpoint(folder):
    def blocks():
        yield GRID[:5]
        raise ConnectionError

    save(folder, {"a": GRID})
    names = folder.names()
    with pytest.raises(ConnectionError), write_bundle(folder, "model") as writer:
        writer.add_blocks("a", GRID.dtype, GRID.shape, blocks())
    with (
        fails("FAILED_PRECONDITION", "start the checkpoint again"),
        write_bundle(folder, "model") as writer,
        pytest.raises(ConnectionError),
    ):
        writer.add_blocks("a", GRID.dtype, GRID.shape, blocks())
    assert folder.names() == names
    assert_same(load(folder)["a"], GRID)


@pytest.mark.parametrize("earlier_saves", [1, 2])
def test_a_disk_that_dies_at_any_step_leaves_a_whole_checkpoint(tmp_path, monkeypatch, earlier_saves):
    def dying(method, steps, last):
        def call(*args):
            if next(steps) >= last:
                raise OSError("the disk is gone")
            return method(*args)

        return call

    outcomes = []
    for last in range(8):
        folder, steps = open_folder(tmp_path / str(last)), itertools.count()
        for _ in range(earlier_saves):
            save(folder, {"a": np.array(1)})
        with monkeypatch.context() as patch:
            for name in ("create", "rename", "remove"):
                patch.setattr(LocalFileSystem, name, dying(getattr(LocalFileSystem, name), steps, last))
            try:
                save(folder, {"a": np.array(2)})
                outcomes.append(2)
            except Error:
                outcomes.append(1)
        assert load(folder) == {"a": outcomes[-1]}
    assert set(outcomes) == {1, 2}


@pytest.mark.parametrize(
    ("key", "dtype", "shape", "blocks", "cause"),
    [
        ("", GRID.dtype, GRID.shape, [GRID], "empty"),
        ("taken", GRID.dtype, GRID.shape, [GRID], "taken"),
        ("a", GRID.dtype, GRID.shape, [GRID[1:]], "hold 9"),
        ("a", GRID.dtype, GRID.shape, itertools.repeat(GRID), "hold 20"),
        ("a", GRID.dtype, GRID.shape, [GRID.T], "whole rows"),
        ("a", np.dtype(np.int32), GRID.shape, [GRID], "is float32"),
        ("a", dtypes.STRING, (1,), [np.array(["text"], object)], "encode"),
        ("a", dtypes.VARIANT, (), [], "variant"),
    ],
)
def test_bad_tensors_are_refused(tmp_path, key, dtype, shape, blocks, cause):
    with fails("INVALID_ARGUMENT", cause), write_bundle(open_folder(tmp_path), "model") as writer:
        writer.add("taken", GRID)
        writer.add_blocks(key, dtype, shape, blocks)
    assert list(tmp_path.iterdir()) == []
