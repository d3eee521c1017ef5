"""Ref variables, tables, assets and restore ops."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from fnmesh_graph.graph_defs import Importer, to_library
from fnmesh_protos.errors import Error
from tests.graph.graph_defs_oracle import Twins, assert_same, building, ours, ref_variable, session, v1


def test_updates_of_a_ref_variable(mesh):
    with building() as graph:
        v, count = ref_variable([1.0, 2.0, 3.0]), ref_variable(0)
        is_set = v1.is_variable_initialized(v)
        copy = ref_variable(v.initialized_value() * 2)
        updates = [
            v1.assign_add(v, [1.0, 1.0, 1.0]) * 2,
            v1.assign_sub(v1.assign(v, v * v), [0.5, 0.5, 0.5]),
            v1.scatter_add(v, [0, 0], [1.0, 2.0]),
            v1.scatter_update(v, [2], [9.0]),
            v1.scatter_nd_sub(v, [[1]], [4.0]),
            v[1:].assign([5.0, 6.0]),
            v1.assign(v, [1.0], validate_shape=False),
            v1.count_up_to(count, 5),
        ]
        initialize = v1.global_variables_initializer()
    twins = Twins(mesh, graph)
    assert twins.check([is_set]) == [False]
    twins.check(targets=[initialize])
    for update in updates:
        twins.check([update])
        twins.check([v, count, copy, is_set])


def test_a_value_is_read_when_its_user_runs(mesh):
    with building() as graph:
        v, flag = ref_variable(1.0), ref_variable(False)
        before = v * 10
        with tf.control_dependencies([before]):
            update = v1.assign_add(v, 1.0)
        with tf.control_dependencies([update]):
            after = v * 10

        def step(i, total):
            with tf.control_dependencies([i, total]):
                bump = v1.assign_add(v, 1.0)
            with tf.control_dependencies([bump]):
                return i + 1, total + v

        _, total = tf.while_loop(lambda i, _: i < 3, step, [0, 0.0], parallel_iterations=1)
        with tf.control_dependencies([v1.assign(flag, True)]):
            chosen = tf.cond(flag, lambda: v1.assign(v, 0.0), lambda: v + 1)
        initialize = v1.global_variables_initializer()
    twins = Twins(mesh, graph)
    twins.check(targets=[initialize])
    assert twins.check([before, after]) == [10, 20]
    assert twins.check([total]) == [3 + 4 + 5]
    assert twins.check([chosen]) == [0]


def test_a_temporary_variable_starts_anew_in_every_call(mesh):
    with building() as graph:
        x = v1.placeholder(tf.float32, [2])
        temporary = tf.raw_ops.TemporaryVariable(shape=[2], dtype=tf.float32, var_name="sum")
        total = tf.raw_ops.DestroyTemporaryVariable(
            ref=v1.assign_add(v1.assign(temporary, x), x), var_name="sum"
        )
    twins = Twins(mesh, graph)
    for value in ([1, 2], [3, 4]):
        twins.check([total], {x: value})


@pytest.mark.parametrize(
    "optimizer", ["AdamOptimizer", "AdagradOptimizer", "FtrlOptimizer", "GradientDescentOptimizer"]
)
def test_training(mesh, optimizer):
    with building() as graph:
        ids = v1.placeholder(tf.int32, [None])
        table, weights = (
            ref_variable(np.float32(np.arange(8).reshape(4, 2) / 8)),
            ref_variable([[1.0], [-2.0]]),
        )
        loss = tf.reduce_sum((tf.gather(table, ids) @ weights - 1) ** 2)
        train = getattr(v1.train, optimizer)(0.1).minimize(loss)
        initialize = v1.global_variables_initializer()
    twins = Twins(mesh, graph)
    twins.check(targets=[initialize])
    for batch in ([0, 2], [3, 3], [1, 0]):
        twins.check([loss], {ids: batch}, [train])
    twins.check([table, weights])


def test_unnamed_ref_tables_are_distinct_and_shared_between_cuts(mesh):
    with building() as graph:
        fills, finds = [], []
        for value in (1, 2):
            table = tf.raw_ops.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
            fills.append(tf.raw_ops.InitializeTable(table_handle=table, keys=["a"], values=np.int64([value])))

            def find(table=table):
                return tf.raw_ops.LookupTableFind(
                    table_handle=table, keys=["a", "b"], default_value=np.int64(-1)
                )

            finds += [find(), tf.cond(tf.constant(True), find, find)]
    twins = Twins(mesh, graph)
    twins.check(targets=fills)
    twins.check(finds)


def test_containers_keep_two_imports_apart(mesh):
    with building() as graph:
        count = ref_variable(0)
        bump = v1.assign_add(count, 1)
    bumps = []
    for container in ("a", "b"):
        importer = Importer(ours(graph), container=container)
        mesh.register(importer.cut(f"{container}/init", [], [], [count.initializer.name]))()
        bumps.append(mesh.register(importer.cut(f"{container}/bump", [], [bump.name])))
    assert [bumps[i]() for i in (0, 0, 1)] == [[1], [2], [1]]


def restore(mesh, importer, restore_op, prefix):
    steps = importer.restore_steps("restore", restore_op)
    for step in steps:
        values = [
            tf.raw_ops.RestoreV2(
                prefix=prefix,
                tensor_names=[key],
                shape_and_slices=[spec],
                dtypes=[tf.string if dtype.kind == "O" else dtype],
            )[0].numpy()
            for key, spec, dtype in step.tensors
        ]
        mesh.register(step.library)(
            *(np.asarray(value, item.dtype) for value, item in zip(values, step.tensors))
        )
    return steps


@pytest.fixture
def vocabulary(tmp_path):
    path = tmp_path / "colours.txt"
    path.write_text("red\ngreen\nblue\n")
    return path


def test_a_sharded_saver_is_split_by_variable(mesh, tmp_path):
    with building() as graph:
        with tf.device("/job:ps/task:0"):
            parts = v1.get_variable(
                "parts", [5, 2], partitioner=v1.fixed_size_partitioner(2), use_resource=False
            )
        with tf.device("/job:ps/task:1"):
            bias = v1.get_variable("bias", [2], use_resource=True)
        y = tf.convert_to_tensor(parts) + bias
        saver = v1.train.Saver(sharded=True)
        initialize = v1.global_variables_initializer()
    local = graph.as_graph_def()
    for node in local.node:
        node.device = ""
    with building() as copy:
        tf.import_graph_def(local, name="")
    prefix = str(tmp_path / "checkpoint")
    with session(copy) as running:
        running.run(initialize.name)
        running.run(saver.saver_def.save_tensor_name, {saver.saver_def.filename_tensor_name: prefix})
        wanted = running.run([y.name])
    importer = Importer(ours(graph), container="model", clear_devices=True)
    steps = restore(mesh, importer, saver.saver_def.restore_op_name, prefix)
    assert {step.resource: [tensor[:2] for tensor in step.tensors] for step in steps} == {
        "model/parts/part_0": [("parts", "5 2 0,3:0,2")],
        "model/parts/part_1": [("parts", "5 2 3,2:0,2")],
        "model/bias": [("bias", "")],
    }
    assert_same(mesh.register(importer.cut("f", [], [y.name]))(), wanted)


def test_a_modern_export_restores_and_reads_its_asset(mesh, tmp_path, vocabulary):
    index = tf.lookup.TextFileIndex
    module = tf.Module()
    lines = tf.lookup.TextFileInitializer(
        str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    module.ids = tf.lookup.StaticHashTable(lines, -1)
    module.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    module.counts.insert(["red"], np.int64([10]))
    module.scale = tf.Variable(np.int64(3))
    serve = tf.function(lambda words: module.ids.lookup(words) * module.scale + module.counts.lookup(words))
    folder = tmp_path / "model"
    tf.saved_model.save(module, folder, serve.get_concrete_function(tf.TensorSpec([None], tf.string)))
    (saved,) = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs

    importer = Importer(ours(saved.graph_def), container="model", prefix="model/")
    steps = restore(mesh, importer, saved.saver_def.restore_op_name, str(folder / "variables/variables"))
    assert sorted(len(step.tensors) for step in steps) == [1, 2]
    (init,) = saved.signature_def["__saved_model_init_op"].outputs.values()
    assets = [asset.tensor_info.name for asset in saved.asset_file_def]
    mesh.register(importer.cut("init", [], [], [init.name], assets=assets))(vocabulary.read_bytes())
    signature = saved.signature_def["serving_default"]
    names = [[info.name for info in infos.values()] for infos in (signature.inputs, signature.outputs)]
    words = np.array([b"red", b"blue", b"teal"], object)
    assert_same(mesh.register(importer.cut("serve", *names))(words), [serve(words)])


def test_feature_columns(mesh, vocabulary):
    columns = tf.feature_column
    with building() as graph:
        colour = columns.categorical_column_with_vocabulary_file("colour", str(vocabulary), num_oov_buckets=1)
        size = columns.numeric_column("size")
        crossed = columns.crossed_column(["colour", columns.bucketized_column(size, [1.0])], 7)
        deep = [
            columns.embedding_column(colour, 2, initializer=v1.constant_initializer(np.arange(8))),
            columns.indicator_column(colour),
            size,
        ]
        records = v1.placeholder(tf.string, [None])
        features = tf.io.parse_example(records, columns.make_parse_example_spec(deep))
        with v1.variable_scope("model", use_resource=False, partitioner=v1.fixed_size_partitioner(1)):
            outputs = [
                v1.feature_column.input_layer(features, deep),
                v1.feature_column.linear_model(features, [crossed, colour]),
            ]
        setup = [v1.global_variables_initializer(), v1.tables_initializer()]
        assets = [tensor.name for tensor in graph.get_collection(v1.GraphKeys.ASSET_FILEPATHS)]
    examples = [tf.train.Example() for _ in range(3)]
    for example, colours in zip(examples, ([b"red", b"teal"], [], [b"blue"])):
        example.features.feature["colour"].bytes_list.value.extend(colours)
        example.features.feature["size"].float_list.value.append(len(colours))
    batch = np.array([example.SerializeToString() for example in examples], object)
    with session(graph) as running:
        running.run(setup)
        wanted = running.run(outputs, {records: batch})
    importer = Importer(ours(graph))
    initialize = importer.cut("init", [], [], [op.name for op in setup], assets=assets)
    mesh.register(initialize)(*[vocabulary.read_bytes()] * len(assets))
    assert_same(mesh.register(importer.cut("f", [records.name], [y.name for y in outputs]))(batch), wanted)


@pytest.mark.parametrize("source", ["constant", "variable", "input"])
def test_only_an_asset_may_name_a_vocabulary(source):
    with building() as graph:
        path = tf.constant("colours.txt", name="path")
        if source == "variable":
            path = v1.assign(ref_variable(""), path)
        table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
        fill = tf.raw_ops.InitializeTableFromTextFileV2(
            table_handle=table, filename=path, key_index=-2, value_index=-1
        )
    with pytest.raises(Error, match="not an asset"):
        to_library(ours(graph), "f", ["path"] if source == "input" else [], [], [fill.name])
