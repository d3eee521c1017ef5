import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_protos import buffers, dtypes
from fnmesh_protos.tensors import strings
from fnmesh_storage.bundle import BundleReader
from fnmesh_storage.bundle.slices import select
from fnmesh_storage.files import open_folder
from tests.storage.support import LFS_POINTER, assert_same, fails, save_with_tensorflow

GRID = np.arange(9000 * 6, dtype=np.float32).reshape(9000, 3, 2)
WORDS = strings([b"", b"a\0", b"\xff" * 200, b"x" * 20_000, b"b", b"cd"] * 2, (6, 2))
NUMERIC = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
TENSORS = {
    **{name: np.arange(6).reshape(3, 2).astype(name) for name in NUMERIC.split()},
    "bfloat16": np.arange(3).astype(dtypes.BFLOAT16),
    "scalar": np.array(2.5),
    "grid": GRID,
    "no rows": np.zeros((0, 3), np.int32),
    "no columns": np.zeros((3, 0), np.int32),
    "wörter": WORDS,
    "word": strings([b"one"], ()),
    "no words": strings([]),
}
PARTITIONED = {"by rows": GRID, "by boxes": GRID, "by words": WORDS}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """Two shards, each with some slices of every partitioned tensor."""
    path = tmp_path_factory.mktemp("checkpoint")
    first = [
        ("by rows", "9000 3 2 8200,800:-:-", GRID[8200:]),
        ("by rows", "9000 3 2 0,64:0,3:-", GRID[:64]),
        ("by boxes", "9000 3 2 -:0,1:-", GRID[:, :1]),
        ("by words", "6 2 -:1,1", WORDS[:, 1:]),
    ]
    second = [
        ("by rows", "9000 3 2 64,8136:-:-", GRID[64:8200]),
        ("by boxes", "9000 3 2 0,63:1,2:-", GRID[:63, 1:]),
        ("by boxes", "9000 3 2 63,8937:1,2:-", GRID[63:, 1:]),
        ("by words", "6 2 -:0,1", WORDS[:, :1]),
    ]
    save_with_tensorflow(path / "a", TENSORS, first)
    save_with_tensorflow(path / "b", {}, second)
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(path / "a"), str(path / "b")],
        destination_prefix=str(path / "model"),
        delete_old_dirs=False,
    )
    with BundleReader(open_folder(path), "model") as reader:
        yield reader


@pytest.mark.parametrize("key", [*TENSORS, *PARTITIONED])
def test_tensors_are_read_whole_and_in_blocks(reader, key):
    expected = (TENSORS | PARTITIONED)[key]
    assert (reader.entries[key].dtype, reader.entries[key].shape) == (expected.dtype, expected.shape)
    assert_same(reader.read(key), expected)
    blocks = list(reader.blocks(key, max(expected.nbytes // 7, 1)))
    assert_same(np.concatenate(blocks) if expected.ndim else blocks[0], expected)


@pytest.mark.parametrize("key", ["grid", "wörter", *PARTITIONED])
def test_any_range_of_rows_is_read(reader, key):
    expected = (TENSORS | PARTITIONED)[key]
    edges = sorted({min(edge, len(expected)) for edge in (0, 1, 4, 63, 64, 65, 8201, 9000)})
    for start, stop in [(start, stop) for start in edges for stop in edges if start <= stop]:
        assert_same(reader.read(key, start=start, stop=stop), expected[start:stop])
        assert_same(
            np.concatenate(list(reader.blocks(key, 9999, start=start, stop=stop))), expected[start:stop]
        )


def test_wrong_requests_are_explained(reader):
    assert reader.entries.keys() == (TENSORS | PARTITIONED).keys()
    with fails("NOT_FOUND", "no tensor 'absent'"):
        reader.read("absent")
    with fails("INVALID_ARGUMENT", "float32, not int32"):
        select(reader, "grid", dtype=np.dtype(np.int32))
    with fails("INVALID_ARGUMENT", "has 9000 rows"):
        reader.read("grid", start=0, stop=9001)


def test_a_slice_is_read_whole_and_in_blocks(reader):
    part = select(reader, "by boxes", "9000 3 2 60,8000:1,2:-")
    assert_same(part.read(), GRID[60:8060, 1:])
    assert_same(np.concatenate(list(part.blocks())), GRID[60:8060, 1:])


def test_memory_is_aligned_and_bounded(tmp_path):
    large = np.arange(4 << 20, dtype=np.int32).reshape(-1, 64)
    save_with_tensorflow(tmp_path / "model", {"large": large})
    with BundleReader(open_folder(tmp_path), "model") as reader:
        tracemalloc.start()
        try:
            sizes = [block.nbytes for block in reader.blocks("large", 1 << 20)]
            rows = reader.read("large", start=30_000, stop=30_002)
            streaming_peak = tracemalloc.get_traced_memory()[1]
            whole = reader.read("large")
            whole_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sizes == [1 << 20] * 16
    assert streaming_peak < 3 << 20 and whole_peak < large.nbytes + (1 << 20)
    assert whole.ctypes.data % buffers.ALIGNMENT == 0 and whole.flags.writeable
    assert_same(whole, large)
    assert_same(rows, large[30_000:30_002])


def test_damaged_data_files_have_tensorflows_codes(tmp_path):
    save_with_tensorflow(tmp_path / "model", {"grid": GRID})
    data = tmp_path / "model.data-00000-of-00001"
    content = data.read_bytes()
    data.write_bytes(content[:-1] + b"?")
    with BundleReader(open_folder(tmp_path), "model") as reader:
        with fails("DATA_LOSS", "checksum"):
            reader.read("grid", start=0, stop=2)
        blocks = reader.blocks("grid", GRID.nbytes // 2)
        assert_same(next(blocks), GRID[:4500])
        with fails("DATA_LOSS", "checksum"):
            next(blocks)
    for damaged, code in ((content[:-1], "OUT_OF_RANGE"), (LFS_POINTER, "FAILED_PRECONDITION")):
        data.write_bytes(damaged)
        with BundleReader(open_folder(tmp_path), "model") as reader, fails(code, data.name):
            reader.read("grid")
    data.unlink()
    with BundleReader(open_folder(tmp_path), "model") as reader:
        assert reader.entry("grid").shape == GRID.shape
        with fails("NOT_FOUND", data.name):
            reader.check_files()
    with fails("NOT_FOUND", "no checkpoint"):
        BundleReader(open_folder(tmp_path), "model.index")


def test_variants_are_listed_but_not_read_and_quantized_tensors_are_plain_integers(tmp_path):
    values = [
        tf.raw_ops.TensorListFromTensor(tensor=[1.0], element_shape=tf.constant([], tf.int32)),
        tf.constant([1], tf.qint8),
        tf.constant(7),
    ]
    keys = ["list", "quantized", "plain"]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "m"), tensor_names=keys, shape_and_slices=[""] * 3, tensors=values
    )
    with BundleReader(open_folder(tmp_path), "m") as reader:
        assert (reader.entries["list"].dtype, reader.read("plain")) == (dtypes.VARIANT, 7)
        assert (reader.entries["quantized"].dtype, reader.read("quantized")) == (np.int8, [1])
        with fails("UNIMPLEMENTED", "list"):
            reader.read("list")


def test_an_index_of_many_blocks_is_read(tmp_path):
    values = {f"{number}/{'long name ' * 200}": np.array(number) for number in range(300)}
    save_with_tensorflow(tmp_path / "model", values)
    with BundleReader(open_folder(tmp_path), "model") as reader:
        assert {key: reader.read(key) for key in reader.entries} == values
