import threading

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from fnmesh_protos import dtypes
from tests.models.support import memory_used
from tests.storage.support import assert_same, fails, read_with_tensorflow, save_with_tensorflow


def test_tensorflow_reads_what_is_saved_and_a_restore_brings_it_back(mesh, tmp_path):
    values = {
        "scalar": np.array(1.5),
        "layer/kernel é": np.arange(6).reshape(2, 3).astype(dtypes.BFLOAT16),
        "empty": np.zeros((0, 4), np.int8),
        "words": np.array([b"a\0", b""], object),
        "large": np.arange(9 << 20, dtype=np.int32).reshape(-1, 3),
    }
    variables = {name: mesh.variable(name, value) for name, value in values.items()}
    assert mesh.save(tmp_path / "run/step") == sorted(values)
    saved = read_with_tensorflow(tmp_path / "run/step")
    assert saved.keys() == values.keys()
    before = memory_used(mesh)
    variables["scalar"].assign(7)
    variables["large"].assign(np.zeros_like(values["large"]))
    variables.pop("words").delete()
    assert mesh.restore(tmp_path / "run/step") == sorted(values)
    assert memory_used(mesh) == before
    for name, value in values.items():
        assert_same(saved[name], value)
        assert_same((variables.get(name) or mesh.variables[name]).read(), value)
    assert all(mesh.variables[name].device == variable.device for name, variable in variables.items())


def test_rows_that_were_edited_in_place_are_saved(mesh, tmp_path):
    save_with_tensorflow(tmp_path / "first", {"table": np.ones((5 << 20, 1), np.float32)})
    mesh.restore(tmp_path / "first")
    mesh.run_op("ResourceScatterAdd", mesh.variables["table"], np.array([-1 + (5 << 20)]), np.float32(2))
    mesh.save(tmp_path / "second")
    table = read_with_tensorflow(tmp_path / "second")["table"]
    assert table[-1] == 3 and (table[:-1] == 1).all()


def test_a_save_is_consistent_while_calls_write(mesh, tmp_path):
    a, b = (mesh.variable(name, 0, f"/job:worker/task:{task}") for task, name in enumerate("ab"))

    @fnmesh.trace
    def move(a, b):
        a.assign_add(1)
        b.assign_sub(1)

    def keep_moving():
        while not stop.is_set():
            move(a, b)

    stop, mover = threading.Event(), threading.Thread(target=keep_moving)
    mover.start()
    seen = set()
    try:
        while len(seen) < 10 and mover.is_alive():
            mesh.save(tmp_path / "moving")
            saved = read_with_tensorflow(tmp_path / "moving")
            assert saved["a"] == -saved["b"]
            seen.add(int(saved["a"]))
    finally:
        stop.set()
        mover.join()
    assert len(seen) == 10


def test_a_restore_is_all_or_nothing(mesh, tmp_path):
    first, last = mesh.variable("a", [1, 2]), mesh.variable("z", [3, 4])
    before, pair = memory_used(mesh), np.array([8, 9], np.int32)
    for wrong in (np.zeros(3, np.int32), np.zeros(2, np.float32)):
        save_with_tensorflow(tmp_path / "wrong", {"a": pair, "new": pair, "z": wrong})
        with fails("INVALID_ARGUMENT", r"'z' is int32\[2\].*nothing was restored"):
            mesh.restore(tmp_path / "wrong")
    save_with_tensorflow(tmp_path / "bad", {"a": pair, "new": pair, "z": pair})
    data = tmp_path / "bad.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1] + b"\1")
    with fails("DATA_LOSS", "checksum"):
        mesh.restore(tmp_path / "bad")
    with fails("NOT_FOUND"):
        mesh.restore(tmp_path / "absent")
    assert (first.read().tolist(), last.read().tolist(), list(mesh.variables)) == ([1, 2], [3, 4], ["a", "z"])
    assert memory_used(mesh) == before


def test_an_object_checkpoint_is_restored_by_its_keys(mesh, tmp_path):
    prefix = tf.train.Checkpoint(w=tf.Variable([1.0, 2.0])).write(str(tmp_path / "object"))
    (name,) = mesh.restore(prefix)
    assert (name, mesh.variables[name].read().tolist()) == ("w/.ATTRIBUTES/VARIABLE_VALUE", [1, 2])


def test_a_save_warns_of_the_tables_that_it_leaves_out(mesh, tmp_path):
    with tf.Graph().as_default() as graph:
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name="seen")
        one = tf.constant([1], tf.int64)
        tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=one, values=one, name="insert")
    mesh.register_graph(graph.as_graph_def(), name="insert", inputs=[], outputs=[], targets=["insert"])()
    with pytest.warns(UserWarning, match="leaves out 'seen'"):
        assert mesh.save(tmp_path / "tables") == []
