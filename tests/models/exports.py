"""Small SavedModels, exported by TensorFlow."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def affine(path, scale=2.0):
    """`y = scale * x + 1`, a counter, and a loop that takes as long as it is told."""
    module = tf.Module()
    module.scale, module.count = tf.Variable(np.full(3, scale, np.float32)), tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.float32, name="x")])
    def serve(x):
        tf.debugging.assert_all_finite(module.scale, "the weights are not finite")
        return {"y": x * module.scale + 1, "total": tf.reduce_sum(x)}

    @tf.function(input_signature=[])
    def count():
        return {"count": module.count.assign_add(1)}

    @tf.function(input_signature=[tf.TensorSpec([], tf.int64, name="steps")])
    def spin(steps):
        value = tf.constant(0.5)
        for _ in tf.range(steps):
            value = tf.sin(value) + 1
        return {"value": value, "scale": module.scale[0]}

    tf.saved_model.save(module, str(path), {"serving_default": serve, "count": count, "spin": spin})
    return path


def tables(path, count, rows, columns=256):
    """Table `k` holds `k + row` throughout each row."""
    module = tf.Module()
    column = np.arange(rows, dtype=np.float32)[:, None]
    module.tables = [tf.Variable(np.broadcast_to(column + k, (rows, columns))) for k in range(count)]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, name="ids")])
    def serve(ids):
        return {"sum": tf.add_n([tf.gather(table, ids) for table in module.tables])[:, -1]}

    tf.saved_model.save(module, str(path), serve)
    return path


def examples(*rows):
    def feature(values):
        if isinstance(values[0], bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
        if isinstance(values[0], int):
            return tf.train.Feature(int64_list=tf.train.Int64List(value=values))
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))

    features = (tf.train.Features(feature={key: feature(row[key]) for key in row}) for row in rows)
    return np.array([tf.train.Example(features=item).SerializeToString() for item in features], object)


def wide_and_deep(path, vocabulary, use_resource):
    """As an Estimator exports one: feature columns, partitioned variables, a sharded saver, and assets."""
    columns = tf.feature_column
    with tf.Graph().as_default(), v1.Session() as session:
        age = columns.numeric_column("age", default_value=30.0)
        ages = columns.bucketized_column(age, [18.0, 35.0, 65.0])
        colour = columns.categorical_column_with_vocabulary_file("colour", str(vocabulary), num_oov_buckets=2)
        size = columns.categorical_column_with_vocabulary_list("size", ["S", "M", "L"])
        job = columns.categorical_column_with_hash_bucket("job", 50)
        weighted = columns.weighted_categorical_column(job, "hours")
        floor = columns.categorical_column_with_identity("floor", 5, default_value=0)
        wide = [ages, colour, weighted, columns.crossed_column([ages, "job"], 100)]
        deep = [
            age,
            columns.indicator_column(size),
            columns.indicator_column(floor),
            columns.embedding_column(colour, 4, combiner="sqrtn"),
            columns.embedding_column(job, 6),
        ]
        serialized = v1.placeholder(tf.string, [None])
        features = tf.io.parse_example(serialized, columns.make_parse_example_spec(wide + deep))
        with v1.variable_scope("model", partitioner=v1.fixed_size_partitioner(2), use_resource=use_resource):
            hidden = v1.feature_column.input_layer(features, deep)
            logits = hidden @ v1.get_variable("kernel", [hidden.shape[1], 3]) / 30
            logits += v1.feature_column.linear_model(features, wide, units=3)
        v1.train.get_or_create_global_step()
        scores = tf.nn.softmax(logits)
        classes = tf.tile(tf.as_string(tf.range(3))[None], [tf.shape(scores)[0], 1])
        session.run(v1.global_variables_initializer())
        random = np.random.default_rng(0)
        for variable in v1.trainable_variables():
            variable.load(random.normal(size=variable.shape).astype(np.float32), session)
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {
                "serving_default": v1.saved_model.classification_signature_def(serialized, classes, scores),
                "predict": v1.saved_model.predict_signature_def(
                    {"examples": serialized}, {"logits": logits, "class_ids": tf.argmax(logits, 1)}
                ),
            },
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=tf.group(v1.local_variables_initializer(), v1.tables_initializer()),
            saver=v1.train.Saver(sharded=True),
            strip_default_attrs=True,
        )
        builder.save()
    return path


def version_one(path, build):
    """`build` returns the inputs and the outputs."""
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), inputs, outputs)
    return path


def run_in_session(path, key, **inputs):
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(path)).signature_def[key]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)
