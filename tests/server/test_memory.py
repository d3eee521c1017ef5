"""`--memory` bounds a worker's process, whatever a call asks for and whichever engine runs it."""

import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import fnmesh
from fnmesh_protos import machine
from tests.traced import library_of

GIB = 1 << 30
SIZE, FLOATS, ROWS = tf.TensorSpec([], tf.int32), tf.TensorSpec([None]), tf.TensorSpec([None, 8])
FIXED, TEXT = tf.TensorSpec([24_000]), tf.TensorSpec([], tf.string)
ONES = np.ones(24_000, np.float32)


def blank_png():
    Image.new("1", (13_000, 13_000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def grow_a_list(n):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for i in tf.range(n):
        items = items.write(i, tf.fill([1 << 20], tf.cast(i, tf.float32)))
    return tf.reduce_sum(items.stack())


def keep_doubling(x):
    for _ in tf.range(17):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(x, tf.TensorShape([None]))])
        x = tf.concat([x, x + 1], 0)
    return tf.reduce_sum(tf.tanh(x))


def many_at_once(x):
    parts = [x[:6000, None] * (x[:6000] + i) for i in range(12)]
    return tf.reduce_sum(tf.sort(tf.concat(parts, 0))[0])


def after_a_mask(x):
    kept = x[x > 0]
    return tf.reduce_sum(tf.tanh(kept[:, None] @ kept[None]))


def convolve(x):
    image = tf.reshape(tf.tile(x, [10])[:160_000], [1, 400, 400, 1])
    return tf.nn.conv2d(image, tf.ones([3, 3, 1, 4096]), 1, "SAME")


# Each needs more than the limit. The first ones are run by default.
KINDS = {
    "a fill": (lambda n: tf.fill([n, n], 1.0), SIZE, 24_000),
    "a product for XLA": (lambda x: tf.tanh(x[:, None] @ x[None]), FIXED, ONES),
    "a product of open sizes": (lambda x: tf.tanh(x @ tf.transpose(x)), ROWS, np.ones((24_000, 8), "f")),
    "a product after a mask": (after_a_mask, FLOATS, ONES),
    "a sparse tensor made dense": (lambda n: tf.raw_ops.SparseToDense(
        sparse_indices=[[0, 0]], output_shape=[n, n], sparse_values=[1.0], default_value=2.0), SIZE, 24_000),
    "joined strings": (lambda n: tf.tile([b"x" * 100_000], [n]) + b"y", SIZE, 24_000),
    "a broadcast result": (lambda n: tf.broadcast_to(1.0, [n, n]), SIZE, 24_000),
    "a growing list": (grow_a_list, SIZE, 600),
    "a doubling loop": (keep_doubling, FLOATS, ONES),
    "many tensors that each fit": (many_at_once, FLOATS, ONES),
    "a repeated string as the result": (lambda n: tf.tile([b"x" * 100_000], [n]), SIZE, 24_000),
    "a tiling": (lambda x: tf.tile(x, [24_000]), FLOATS, ONES),
    "a range": (lambda n: tf.range(n), SIZE, 600_000_000),
    "one-hot rows": (lambda x: tf.one_hot(tf.cast(x, tf.int32), 24_000), FLOATS, ONES),
    "random numbers": (lambda n: tf.random.normal([n, n]), SIZE, 24_000),
    "padding": (lambda n: tf.pad([[1.0]], [[0, n], [0, n]]), SIZE, 24_000),
    "a convolution": (convolve, FIXED, ONES),
    "a resized image": (lambda n: tf.image.resize(tf.ones([1, 2, 2, 1]), [n, n]), SIZE, 24_000),
    "segment sums": (lambda n: tf.math.unsorted_segment_sum([1.0], [0], n) + 1, SIZE, 600_000_000),
    "ragged ranges": (lambda n: tf.ragged.range(tf.fill([n], n)).values, SIZE, 24_000),
    "gathered rows": (lambda x: tf.gather(x[None], tf.zeros_like(x, tf.int32)), FLOATS, ONES),
    "a decoded image": (lambda png: tf.io.decode_png(png, 4, tf.uint16), TEXT, blank_png),
    "a large argument": (tf.reduce_sum, FLOATS, lambda: np.zeros(350_000_000, np.float32)),
}  # fmt: skip
CHOSEN = list(KINDS)[: None if os.environ.get("FNMESH_LONG_TESTS") else 7]


def status(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def register(mesh, function, spec):
    return mesh.register(library_of(tf.function(function).get_concrete_function(spec)))


@pytest.fixture(scope="module")
def mesh():
    with fnmesh.local(workers=1, memory=GIB) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def idle(mesh):
    mesh.variable("bystander", np.arange(5))
    return status(mesh.workers()[0].pid, "VmRSS")


@pytest.fixture
def bounded(mesh, idle):
    pid = mesh.workers()[0].pid
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak
    yield
    assert status(pid, "VmHWM") - idle < 1.3 * GIB
    assert mesh.variables["bystander"].read().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", CHOSEN)
def test_an_oversized_call_is_refused_alone_and_eight_at_once(mesh, bounded, kind):
    python, spec, argument = KINDS[kind]
    function, argument = register(mesh, python, spec), argument() if callable(argument) else argument
    for count in (1, 2 if kind == "a large argument" else 8):
        for call in [function.submit(argument) for _ in range(count)]:
            with pytest.raises(fnmesh.Error) as raised:
                call.result(120)
            assert raised.value.code.name == "RESOURCE_EXHAUSTED", raised.value


@pytest.mark.parametrize("spec", [tf.TensorSpec([10_000]), FLOATS])
def test_calls_that_fit_only_in_turn_wait_for_each_other(mesh, bounded, spec):
    function = register(mesh, lambda x: tf.reduce_max((x[:, None] @ x[None]) @ x[:, None]), spec)
    calls = [function.submit(ONES[:10_000]) for _ in range(6)]
    assert [call.result(120) for call in calls] == [[10_000]] * 6


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": GIB, "pod/box/memory.max": "max", "pod/box/cpu.max": "500 1000"}),
        ("0::/hidden", {"memory.max": GIB, "cpu.max": "100000 100000"}),
        (
            "4:memory:/box\n1:cpu,cpuacct:/",
            {"memory/box/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 9, "cpu/cpu.cfs_period_us": 10},
        ),
    ],
)  # fmt: skip
def test_the_limits_of_a_cgroup_and_of_those_above_it_are_read(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_MOUNT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.memory(), machine.cores.__wrapped__()) == (GIB, 1)
