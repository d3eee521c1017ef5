"""Einsums, reshapes and the ops within rows give on a sharded variable what they give on a whole one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.large_models.support import IDS, ROWS, WIDTH, assert_as_in_tensorflow, descend, table_values

SIZES = {"v": ROWS, "d": WIDTH, "b": 2, "t": 3, "e": 4, ".": 1}


def operand(term):
    return table_values(len(term), [SIZES[label] for label in term.replace("...", "bt")])


def test_einsums_and_their_gradients(mesh):
    table, cube, scale = (tf.Variable(operand(term)) for term in ("vd", "vde", "bt"))
    equations = [
        "btd,vd->btv", "...d,vd->...v", "btv,vd->btd", "...v,vd->...d", "vb,vd->db", "bd,vd->vb", "d,vd->v",
        "bvd,vd->bv", "btv,vde->btde", "bde,vde->bv", "v...,vd->d...",
    ]  # fmt: skip

    def outputs():
        results = [
            tf.einsum(own, operand(own.split(",")[0]) * scale[0, 0], cube if ",vde" in own else table)
            for own in equations
        ]
        return [
            *results,
            tf.einsum("vd,vde->e", table, cube),
            tf.einsum("vd->d", table),
            tf.einsum("...d,d->...", table, operand("d")),
            tf.einsum("dv,bd->bv", tf.transpose(table), operand("bd")),
            tf.einsum("evd,be->bdv", tf.transpose(cube, [2, 0, 1]), operand("be")),
            tf.einsum("vd,d->dv", table, operand("d")) @ operand("vb"),
        ]

    assert_as_in_tensorflow(mesh, lambda: descend([table, cube, scale], outputs))


@pytest.mark.parametrize(
    ("equation", "inputs", "outputs", "bias"),
    [
        ("abc,cde->abde", (3, ROWS), (3, 2, 4), "de"),
        ("abc,dc->abd", (3, 4), (3, ROWS), "d"),
        ("abc,dce->abde", (3, 4), (3, ROWS, 2), "e"),
        ("abc,dec->abde", (3, 4), (3, ROWS, 2), "e"),
        ("abcd,cde->abe", (3, ROWS, 2), (3, 4), "e"),
        ("abcd,ced->abe", (3, ROWS, 2), (3, 4), "e"),
        ("abcd,ecd->abe", (3, 4, 2), (3, ROWS), None),
        ("...x,xy->...y", (3, ROWS), 4, "y"),
    ],
)
def test_keras_einsum_dense(mesh, equation, inputs, outputs, bias):
    layer = keras.layers.EinsumDense(equation, outputs, bias_axes=bias, bias_initializer="normal")
    x = table_values(shape=(2, *inputs))
    layer(x)
    weights = [weight.value for weight in layer.weights] + [scale := tf.Variable(1.0)]
    assert_as_in_tensorflow(mesh, lambda x: descend(weights, lambda: [layer(x * scale)]), x)


def test_scores_for_all_rows_come_together_where_they_are_needed(mesh):
    table, bias = tf.Variable(table_values()), tf.Variable(operand("v"))

    def search(queries):
        unit = tf.nn.l2_normalize(table, 1)
        scores = tf.matmul(unit, queries, transpose_b=True)
        logits = tf.tensordot(queries, table, [[1], [1]])
        return [
            scores,
            tf.math.top_k(tf.linalg.matvec(table, queries[0]), 3),
            tf.argmax(scores),
            tf.nn.softmax(tf.transpose(scores)),
            table @ operand("bde"),
            tf.nn.bias_add(logits, bias),
            logits + bias,
            tf.gather(table, [4, 0], axis=1),
            tf.gather(table, tf.argsort(queries)[:, :2], axis=1),
            tf.gather(table, IDS, axis=-2),
            table[scores[:, 0] > tf.reduce_mean(scores[:, 0])],
        ]

    assert_as_in_tensorflow(mesh, search, operand("bd"))


def test_ops_within_rows(mesh):
    table = tf.Variable(table_values())

    def outputs():
        left, right = tf.split(table, [2, 3], 1)
        values = [
            tf.concat([right, operand("vb"), left], 1),
            tf.nn.softmax(tf.nn.bias_add(table, operand("d"))),
            tf.cumsum(tf.reverse(table, [1]), 1),
            tf.squeeze(tf.nn.elu(tf.expand_dims(table, 1)), 1),
            tf.math.top_k(table, 2).values,
            tf.unstack(table, axis=1)[3],
            tf.reshape(table * 2, [-1, 1, WIDTH]),
        ]
        return [tf.gather(value, IDS) for value in values]

    def use():
        flipped = tf.transpose(table[:, 1:]) * 2
        sizes = [tf.raw_ops.Shape(input=flipped), tf.raw_ops.Size(input=flipped)]
        return outputs(), sizes, tf.argmax(table, 1), tf.gather(tf.reshape(table, [-1]), IDS * 5)

    assert_as_in_tensorflow(mesh, use)


def test_rows_are_added_before_a_lookup(mesh):
    table, other = tf.Variable(table_values()), tf.Variable(table_values(1))

    def outputs(extra):
        longer = tf.concat([tf.zeros([1, WIDTH]), table, extra, other], 0)
        return [tf.gather(longer, IDS * 2), tf.matmul(extra, longer, transpose_b=True)]

    assert_as_in_tensorflow(mesh, lambda x: descend([table, other], lambda: outputs(x)), operand("bd"))


def test_a_loop_may_change_the_width_of_a_sharded_value(mesh):
    table = tf.Variable(table_values())

    def widen(count):
        def step(value, total):
            return tf.concat([value, value[:, :1]], 1), total + tf.raw_ops.Size(input=value)

        shapes = tf.TensorShape([ROWS, None]), tf.TensorShape([])
        value, total = tf.while_loop(lambda *_: True, step, (table * 2, 0), shapes, maximum_iterations=count)
        return tf.gather(value, IDS), total

    assert_as_in_tensorflow(mesh, widen, 3)


def test_sparse_inputs_look_up_their_rows(mesh):
    table = tf.Variable(table_values())

    def outputs(ids):
        segments = tf.range(tf.size(ids, tf.int64)) // 2
        bags = tf.SparseTensor(tf.stack([segments, ids], 1), tf.cast(ids, tf.float32) / 9, [4, ROWS])
        return [
            tf.sparse.sparse_dense_matmul(bags, table),
            tf.sparse.sparse_dense_matmul(tf.sparse.transpose(bags), table, adjoint_a=True),
            tf.sparse.segment_mean(table, ids, segments),
            tf.sparse.segment_sum(table, ids, segments, num_segments=5),
        ]

    assert_as_in_tensorflow(mesh, lambda ids: descend([table], lambda: outputs(ids)), IDS.ravel())
    assert_as_in_tensorflow(mesh, outputs, np.zeros(0, np.int64))
