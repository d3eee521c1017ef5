"""A sharded variable must behave as a whole one does in TensorFlow."""

import asyncio
import json

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

import fnmesh
from fnmesh.handles import placing
from tests import traced
from tests.large_models.conftest import MIB
from tests.large_models.support import IDS, ROWS, WIDTH, assert_as_in_tensorflow, register, table_values
from tests.server.support import refused


def handle(variable):
    variable.value()  # a raw op does not tell the trace which variable it uses
    return variable.handle


def rows_for(ids):
    return tf.cast(ids[..., None], tf.float32) + tf.range(WIDTH, dtype=tf.float32)


def in_loop(table, ids):
    total = tf.zeros([3, WIDTH])
    for step in tf.range(2):
        total += tf.gather(table, ids[step])
        table.scatter_add(tf.IndexedSlices(total, ids[step]))
    return total


def in_branch(table, ids):
    if ids[0, 0] > 3:
        table.scatter_sub(tf.IndexedSlices(rows_for(ids[0]), ids[0]))
    return tf.gather(table, ids)


def read_then_write(table, ids):
    before = table.read_value()
    table.scatter_update(tf.IndexedSlices(-rows_for(ids[0]), ids[0]))
    return tf.gather(before, ids), tf.gather(table, ids)


def dense(table, ids):
    spread = tf.math.unsorted_segment_sum(rows_for(ids), ids - 1, ROWS)
    table.assign(tf.sqrt(tf.abs(table * 0.5 + spread)) + tf.range(WIDTH, dtype=tf.float32), read_value=False)
    table.assign_add(tf.scatter_nd(ids[0][:, None], rows_for(ids[0]), [ROWS, WIDTH]), read_value=False)
    table.assign_sub(tf.ones([ROWS, WIDTH]) * tf.range(ROWS, dtype=tf.float32)[:, None], read_value=False)
    return tf.gather(tf.square(table), ids)


USES = {
    "gather": lambda table, ids: tf.gather(table, ids),
    "gather of a scalar": lambda table, ids: tf.gather(table, ids[0, 2]),
    "gather of nothing": lambda table, ids: tf.gather(table, ids[:0]),
    "narrow indices": lambda table, ids: tf.gather(table, tf.cast(ids, tf.int32)),
    "read and gather": lambda table, ids: tf.gather(tf.convert_to_tensor(table), ids),
    "embedding_lookup": lambda table, ids: tf.nn.embedding_lookup(table, ids, max_norm=1.0),
    "gather_nd": lambda table, ids: table.gather_nd(tf.stack([ids, ids % WIDTH], -1)),
    "shape": lambda table, ids: tf.raw_ops.VariableShape(input=handle(table)),
    "scatter_add": lambda table, ids: [table.scatter_add(tf.IndexedSlices(rows_for(ids), ids)), ids][1],
    "scatter a scalar": lambda table, ids: [
        tf.raw_ops.ResourceScatterMul(resource=handle(table), indices=ids, updates=2.0),
        ids,
    ][1],
    "scatter_nd": lambda table, ids: [table.scatter_nd_add(ids[..., None], rows_for(ids)), ids][1],
    "row norms": lambda table, ids: tf.reduce_sum(tf.square(table), -1),
    "loop": in_loop,
    "branch": in_branch,
    "read then write": read_then_write,
    "dense": dense,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_function_does_not_see_the_shards(mesh, use):
    table = tf.Variable(table_values())
    assert_as_in_tensorflow(mesh, lambda ids: use(table, ids), IDS)


def test_optimizer_ops_update_each_shard_with_its_slots(mesh):
    table, slot = tf.Variable(table_values()), tf.Variable(table_values(1))

    def step(ids, gradient):
        common = {"var": handle(table), "accum": handle(slot), "lr": 0.1}
        tf.raw_ops.ResourceSparseApplyAdagrad(**common, grad=rows_for(ids), indices=ids)
        tf.raw_ops.ResourceApplyAdagrad(**common, grad=gradient)
        return tf.gather(slot, ids)

    assert_as_in_tensorflow(mesh, step, IDS.ravel(), table_values(2), shards=4)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "RMSprop"])
def test_keras_trains_a_sharded_embedding(mesh, name):
    embedding, head = tf.keras.layers.Embedding(ROWS, WIDTH), tf.keras.layers.Dense(1)
    head(embedding(IDS))
    weights, optimizer = embedding.weights + head.weights, getattr(tf.keras.optimizers, name)(0.1)
    optimizer.build(weights)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(head(embedding(ids)) - 1))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    assert_as_in_tensorflow(mesh, step, IDS)


def test_reductions_over_any_axes(mesh):
    table = tf.Variable(table_values(shape=(ROWS, 2, 3)))
    kinds = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_prod, tf.math.reduce_euclidean_norm)

    def reduce():
        results = [kind(table, axes, keepdims=axes == 0) for kind in kinds for axes in (None, 0, [-3, 2])]
        results += [tf.nn.l2_loss(table), tf.reduce_any(table > 1.49), tf.reduce_all(table > 0.6, 0)]
        results.append(tf.gather(tf.reduce_min(table, 2), IDS))
        turned = tf.transpose(table, [2, 0, 1]) * table_values(1, (ROWS, 1))
        results += [tf.reduce_sum(turned, axes, keepdims=axes == 0) for axes in (None, 0, 1, 2, [0, 2])]
        # Each shard's own sum would overflow in half precision.
        results.append(tf.reduce_mean(tf.cast(table * 30_000, tf.float16)) > 20_000)
        table.assign(table / tf.reduce_max(table, 1, keepdims=True))
        return results

    assert_as_in_tensorflow(mesh, reduce)


def test_matrix_products(mesh):
    table, whole = tf.Variable(table_values()), table_values(1, (ROWS, 2))

    def multiply(ids):
        projected = tf.matmul(table, table_values(2, (3, WIDTH)), transpose_b=True)
        pairs = [(table, projected), (table, whole), (whole, table)]
        results = [tf.gather(projected, ids), *(tf.matmul(*pair, transpose_a=True) for pair in pairs)]
        flipped, rows = tf.transpose(table), tf.gather(table, ids)
        for x in (rows, rows[0]):
            scores = x @ flipped
            results += [scores, scores @ table, tf.matmul(scores, flipped, transpose_b=True)]
        stacked = table_values(3, (2, ROWS, 4))
        return [*results, flipped @ table, flipped @ stacked, tf.matmul(table, stacked, transpose_a=True)]

    assert_as_in_tensorflow(mesh, multiply, IDS)


def test_seeded_lookups_and_updates_match_numpy(mesh):
    random = np.random.default_rng(7)
    for shards in (2, 5, ROWS):
        expected = table_values(shards)
        table = mesh.variable(f"table{shards}", expected, shards=shards)
        for _ in range(10):
            ids = random.integers(0, ROWS, random.integers(0, 4, random.integers(0, 3)))
            updates = random.normal(size=(*ids.shape, WIDTH)).astype(np.float32)
            mesh.run_op("ResourceScatterAdd", table, ids, updates)
            np.add.at(expected, ids, updates)
            np.testing.assert_allclose(table.read_rows(ids), expected[ids], atol=1e-5)
        np.testing.assert_allclose(table.read(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("use", "node"),
    [
        (lambda table: tf.matmul(table, table, transpose_b=True, name="scores"), "scores"),
        (lambda table: tf.reduce_mean(tf.cast(table, tf.int32), name="mean"), "mean"),
        (lambda table: tf.reverse(table, [0], name="backwards"), "backwards"),
        (lambda table: tf.nn.softmax(tf.reshape(table, [-1]), name="flat"), "flat"),
        (lambda table: tf.reshape(table, [WIDTH, ROWS], name="mixed"), "mixed"),
        (lambda table: tf.raw_ops.Einsum(inputs=[table], equation="ab->ba", name="flipped"), "flipped"),
        (lambda table: tf.nn.softmax(tf.transpose(table), name="shares"), "shares"),
        (lambda table: tf.multiply(table, 2.0, name="doubled"), "doubled"),
        (lambda table: tf.subtract(tf.expand_dims(table, 1), table, name="pairs"), "pairs"),
    ],
)
def test_assembling_a_table_is_refused_by_the_name_of_the_node(mesh, use, node):
    table = tf.Variable(table_values())
    function, _, remote = register(mesh, lambda: use(table), [], 3)
    with pytest.raises(fnmesh.Error, match="assemble a sharded variable") as raised:
        function(*remote)
    assert (raised.value.code, raised.value.node) == (StatusCode.INVALID_ARGUMENT, node)
    assert "write `variable[:]`" in str(raised.value)
    assert_as_in_tensorflow(mesh, lambda: use(table[:]))


def test_one_draw_of_random_numbers_is_the_same_for_all_who_use_it(mesh):
    a, b = tf.Variable(table_values()), tf.Variable(table_values())

    def shake():
        noise = tf.random.uniform([ROWS, WIDTH])
        a.assign_add(noise)
        b.assign(b + noise)

    function, _, remote = register(mesh, shake, [], 3)
    function(*remote)
    np.testing.assert_array_equal(remote[0].read(), remote[1].read())


def test_a_sum_that_broadcasts_along_the_columns_is_not_cut_by_rows(mesh):
    table = tf.Variable(table_values(shape=(ROWS, 1)))

    def scale(ids):
        return tf.reduce_sum(table * tf.math.unsorted_segment_sum(tf.ones([2, 3]), ids, ROWS), 1)

    function, _, remote = register(mesh, scale, [IDS], 3)
    with refused("INVALID_ARGUMENT", "give it the variable's shape"):
        function(IDS, *remote)


def test_a_bad_index_fails_the_call_on_every_shard(mesh):
    table = mesh.variable("table", table_values(), shards=3)
    for bad in (ROWS, -1):
        with refused("INVALID_ARGUMENT", rf"{bad} is not in \[0, {ROWS}\)"):
            table.assign_rows([0, 10, bad], np.zeros((3, WIDTH), np.float32))
    np.testing.assert_array_equal(table.read(), table_values())


def test_it_is_one_variable_to_its_user(mesh):
    values = table_values(shape=(100 * MIB // 4096, 1024))  # no two workers could hold it
    table = mesh.variable("table", values, shards=3)
    assert list(mesh.variables) == ["table"]
    assert mesh.variables["table"].shape == table.shape == values.shape
    assert len({shard.device for shard in table.shards}) == 3
    assert [w.memory_used for w in mesh.workers()] == [shard.rows * 4096 for shard in table.shards]
    table.assign(values[::-1])
    table.assign_rows(1, 0.0)
    np.testing.assert_array_equal(
        table.read_rows([0, 1, len(values) - 1]), [values[-1], 0 * values[0], values[0]]
    )
    with refused("INVALID_ARGUMENT", "must have shape"):
        table.assign(values[:5])
    with refused("ALREADY_EXISTS"):
        mesh.variable("table", values[:5], shards=2)
    table.delete()
    assert not mesh.variables


def test_a_name_can_return_with_other_shards_and_be_found_by_name(mesh):
    def look_up(ids):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[ROWS, WIDTH], shared_name="table")
        return tf.raw_ops.ResourceGather(resource=handle, indices=ids, dtype=tf.float32)

    function = mesh.register(traced.library_of(traced.trace(look_up, tf.TensorSpec(None, tf.int64))))
    for shards in (3, 1, 2):
        table = mesh.variable("table", table_values(shards), shards=shards)
        np.testing.assert_array_equal(function(IDS)[0], table_values(shards)[IDS])
        table.delete()


def test_slots_follow_their_table_and_strings_can_be_sharded(mesh):
    table = mesh.variable("table", table_values(), ["/task:2", "/task:0"], shards=2)
    assert [shard.device.split("/")[3] for shard in table.shards] == ["task:2", "task:0"]
    assert mesh.variable("slot", np.zeros(ROWS), beside=table).shards == table.shards
    assert mesh.variable("step", 0, beside="table").device == table.device
    words = mesh.variable("words", ["a", "bb", "ccc"], shards=2)
    assert words.read_rows([2, 0]).tolist() == [b"ccc", b"a"]


@pytest.mark.parametrize(
    ("value", "options", "match"),
    [
        (1.0, {"shards": 2}, "is a scalar"),
        ([1.0], {"shards": 2}, "has only 1 rows"),
        ([1.0], {"shards": 0}, "at least one shard"),
        ([1.0] * 4, {"shards": 3, "device": ["/task:0", "/task:1"]}, "one device for each shard"),
    ],
)
def test_bad_shards_are_refused(mesh, value, options, match):
    with refused("INVALID_ARGUMENT", match):
        mesh.variable("table", value, **options)


def test_a_table_that_does_not_fit_leaves_no_shard(mesh):
    mesh.variable("ballast", np.zeros(40 * MIB, np.uint8), "/task:1")
    with refused("RESOURCE_EXHAUSTED"):
        mesh.variable("table", np.zeros((3, 10 * MIB), np.uint8), ["/task:0", "/task:1", "/task:2"], shards=3)
    assert [worker.memory_used for worker in mesh.workers()] == [0, 40 * MIB, 0]


INITIALIZERS = {
    "uniform": lambda shape: tf.random.stateless_uniform(shape, [1, 2], -0.05, 0.05),
    "normal": lambda shape: tf.random.stateless_normal(shape, [1, 2], 3.0),
    "truncated": lambda shape: tf.random.stateless_truncated_normal(shape, [1, 2]),
    "wide": lambda shape: tf.cast(
        tf.random.stateless_truncated_normal(shape, [3, 4], dtype=tf.float64), tf.float32
    ),
    "constant": lambda shape: 0.1 * tf.ones(shape),
    "identity": lambda shape: tf.eye(*shape),
}


def initialized(mesh, initializer, shape, shards):
    library = traced.library_of(traced.trace(lambda: initializer(shape)))
    library = fnmesh.definitions.read_library(library)
    new = placing.NewVariable("table", np.dtype(np.float32), shape, shards=shards, initializer=library)
    return placing.create(mesh, [new])[0]


@pytest.mark.parametrize("initializer", INITIALIZERS.values(), ids=INITIALIZERS)
def test_each_shard_initializes_its_own_rows(mesh, initializer):
    table = initialized(mesh, initializer, (ROWS, WIDTH), 3)
    traced.assert_close(table.read(), initializer((ROWS, WIDTH)), 1e-6)


@pytest.mark.parametrize(
    "initializer", [INITIALIZERS["uniform"], INITIALIZERS["truncated"], tf.random.normal]
)
def test_an_initializer_needs_no_more_room_than_its_shards(mesh, initializer):
    table = initialized(mesh, initializer, (120 * MIB // 256, 64), 3)
    rows = table.read_rows([0, table.shards[0].rows])
    assert rows.std() > 0.01 and not np.array_equal(*rows)


def test_an_initializer_must_give_the_shape_that_it_declares(mesh):
    for shards in (1, 3):
        with refused("INVALID_ARGUMENT"):
            initialized(mesh, lambda shape: tf.zeros([ROWS, WIDTH + 1]), (ROWS, WIDTH), shards)
    assert not mesh.variables


def test_only_the_rows_travel(mesh, tmp_path):
    table = tf.Variable(table_values(shape=(ROWS, 50_000)))

    def step(ids):
        rows = tf.gather(tf.convert_to_tensor(table), ids)
        table.scatter_add(tf.IndexedSlices(tf.tanh(rows), ids))

    ids = np.array([0, 22])
    function, _, remote = register(mesh, step, [ids], 3)
    with mesh.profile(tmp_path / "trace.json"):
        function(ids, *remote)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    moved = sum(event["args"].get("bytes", 0) for event in events if event.get("cat") == "transfer")
    assert 0 < moved <= 2 * len(ids) * 200_100


def test_checkpoints_and_snapshots_hold_the_whole_table(mesh, tmp_path):
    table = mesh.variable("table", table_values(), shards=3)
    assert mesh.save(tmp_path / "ckpt") == ["table"]
    np.testing.assert_array_equal(tf.train.load_variable(str(tmp_path / "ckpt"), "table"), table_values())
    table.assign(table_values(1))
    assert mesh.restore(tmp_path / "ckpt") == ["table"]
    assert mesh.variables["table"].shards == table.shards
    blocks = list(mesh.snapshot([table]))
    assert [(name, start) for name, start, _ in blocks] == [("table", 0), ("table", 8), ("table", 16)]
    np.testing.assert_array_equal(np.concatenate([block for *_, block in blocks]), table_values())


def test_a_model_that_fills_the_mesh_is_restored_where_it_was(mesh, tmp_path):
    values = table_values(shape=(90 * MIB // 4096, 1024))
    table = mesh.variable("table", values, ["/task:2", "/task:0", "/task:1"], shards=3)
    bias = mesh.variable("bias", 1.0, "/task:2")
    mesh.save(tmp_path / "ckpt")
    table.delete()
    bias.delete()
    assert mesh.restore(tmp_path / "ckpt") == ["bias", "table"]
    assert (mesh.variables["table"].shards, mesh.variables["bias"].device) == (table.shards, bias.device)
    np.testing.assert_array_equal(mesh.variables["table"].read(), values)
    with fnmesh.local(workers=1) as smaller:
        smaller.restore(tmp_path / "ckpt")
        np.testing.assert_array_equal(smaller.variables["table"].read_rows([0, 20_000]), values[[0, 20_000]])


def test_an_abandoned_snapshot_lets_writers_go_on(mesh):
    table = mesh.variable("table", np.zeros((60, MIB), np.uint8), shards=3)
    blocks = mesh.snapshot([table])
    next(blocks)
    blocks.close()
    table.assign_rows([0], 1, timeout=60)
    assert table.read_rows([0]).all()


@pytest.mark.long
def test_shards_outlive_a_restart_and_serve_asyncio(tmp_path):
    expected = table_values(shape=(ROWS, 5000))
    with fnmesh.local(state=tmp_path) as mesh:
        table = mesh.variable("table", expected, shards=3)
        table.assign_rows([0, 22], 9.0)
        expected[[0, 22]] = 9

    async def check(address):
        async with fnmesh.aio.connect(address) as mesh:
            again = (await mesh.variables)["table"]
            assert again.shards == table.shards
            np.testing.assert_array_equal(await again.read_rows(slice(None)), expected)

    with fnmesh.local(state=tmp_path) as mesh:
        asyncio.run(check(mesh.address))


def test_a_keras_step_never_reads_a_whole_table_that_it_looks_up(mesh):
    embedding = tf.keras.layers.Embedding(ROWS, WIDTH)
    embedding(IDS)

    def look_up(ids):
        embedding.embeddings.value.read_value()
        return embedding(ids), tf.raw_ops.Shape(input=embedding.embeddings.value.read_value())

    function, _, remote = register(mesh, look_up, [IDS], 1)
    assert "ReadVariableOp" not in {node.op for node in function.explain(IDS, *remote).nodes}
    assert_as_in_tensorflow(mesh, look_up, IDS, shards=1)


@pytest.mark.parametrize(("end", "selections"), [(ROWS, 1), (ROWS - 1, 4)])
def test_each_shard_works_out_simple_indices_for_itself(mesh, end, selections):
    table = tf.Variable(table_values())

    def wrapped(ids):
        return tf.gather(table, tf.where(ids < 0, ids + tf.cast(tf.constant([end])[0], tf.int64), ids))

    assert_as_in_tensorflow(mesh, wrapped, IDS - 8)
    function, _, remote = register(mesh, wrapped, [IDS], shards=3)
    plan = function.explain(IDS, *remote)
    assert len(plan.transfers) == 2  # the rows of the other two shards
    assert sum(node.op == "SelectV2" for node in plan.nodes) == selections
    for bad in (ROWS, -end - 1):
        with refused("INVALID_ARGUMENT", f"not in .0, {ROWS}"):
            function(np.full_like(IDS, bad), *remote)
