"""What each kind of input gets, overrides, placement, and the errors."""

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

import fnmesh
from tests.traced import library_of, on, register, trace

FLOAT, VECTOR = tf.TensorSpec([]), tf.TensorSpec([None])


def registered(mesh, function, *specs):
    return mesh.register(library_of(trace(function, *specs)))


def test_integer_string_and_unconnected_inputs_get_zeros(mesh):
    def function(x, count, label, unused):
        return x * tf.cast(count + tf.strings.length(label), tf.float32) + tf.floor(unused[0]), count

    f = registered(mesh, function, FLOAT, tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.string), VECTOR)
    args = (2.0, 3, b"ab", [1.5, 2.5])
    assert [g.tolist() for g in f.vjp()(*args, 1.0, 7)] == [5, 0, b"", [0, 0]]
    assert [y.tolist() for y in f.jvp()(*args, 1.0, 7, b"x", [1, 1])] == [11, 3, 5, 0]
    assert f.vjp().name == f.vjp().name
    with pytest.raises(fnmesh.Error, match="only floats and complex numbers"):
        f.value_and_grad("count")
    assert f.value_and_grad(np.int64(-4))(*args)[1] == [5]
    with pytest.raises(fnmesh.Error, match=r"names argument -5, but .* has only 4"):
        f.value_and_grad(-5)
    with pytest.raises(fnmesh.Error, match="neither a variable"):
        f.value_and_grad("absent")(*args)


def test_ties_and_kinks_follow_tensorflow(mesh):
    def function(x, y):
        return (
            tf.maximum(x, y)
            + 2 * tf.abs(x)
            + 4 * tf.nn.relu(x)
            + 8 * tf.clip_by_value(y, 0, 1)
            + (x - 2) ** y
        )

    assert registered(mesh, function, FLOAT, FLOAT).vjp()(0.0, 0.0, 1.0) == [1, 8]


def test_writes_and_random_numbers_in_a_loop_happen_once(mesh):
    steps, scale = tf.Variable(0.0), tf.Variable(2.0)

    def function(x):
        for _ in tf.range(3):
            steps.assign_add(1)
            x *= scale * tf.random.uniform([], 1, 2)
        return x

    f, captured, pairs = register(mesh, function, FLOAT)
    remote = {id(local): variable for variable, local in pairs}
    (y,), (by_x, by_scale) = f.value_and_grad(["x", remote[id(scale)]])(1.0, *captured)
    np.testing.assert_allclose([by_x, by_scale], [y, 3 * y / 2], rtol=1e-5)
    assert remote[id(steps)].read() == 3


def test_a_backward_node_runs_where_its_forward_node_does(mesh):
    def function(x):
        with on(1):
            y = tf.sin(x, "far")
        with on(0):
            return tf.cos(y, "near")

    nodes = registered(mesh, function, FLOAT).vjp().definition().node_def
    assert {node.device for node in nodes if node.name.startswith("far/grad")} == {"/job:worker/task:1"}
    assert {node.device for node in nodes if node.name.startswith("near/grad")} == {"/job:worker/task:0"}


def test_a_gradient_def_overrides_the_body_in_both_modes(mesh):
    square = tf.function(lambda x: x * x).get_concrete_function(FLOAT)
    outer = registered(mesh, lambda x: 3 * square(x), FLOAT)
    assert outer.vjp()(2.0, 1.0) == [12]
    mesh.functions[square.function_def.signature.name].set_gradient(
        registered(mesh, lambda x, g: 5 * x * g, FLOAT, FLOAT)
    )
    assert outer.vjp()(2.0, 1.0) == [30]
    assert outer.jvp()(2.0, 1.0) == [12, 30]


def test_symbolic_gradient_runs_and_is_differentiable(mesh):
    cube = trace(lambda x: x * x * x, FLOAT)
    mesh.register(library_of(cube))

    def slope(x):
        return tf.raw_ops.SymbolicGradient(input=[x, 1.0], Tout=[tf.float32], f=cube)[0]

    f = registered(mesh, slope, FLOAT)
    assert f(2.0) == [12]
    assert f.vjp()(3.0, 1.0) == [18]


def test_a_custom_gradient_that_did_not_travel_is_refused(mesh):
    halved = tf.custom_gradient(lambda x: (x * x, lambda g: g / 2))
    f = registered(mesh, lambda x, y: halved(x) * y, FLOAT, FLOAT)
    for derive in (f.vjp, f.jvp):
        with pytest.raises(fnmesh.Error, match="custom gradient") as raised:
            derive()
        assert (raised.value.code, raised.value.node) == (StatusCode.UNIMPLEMENTED, "IdentityN")
    assert f.value_and_grad("y")(3.0, 2.0) == ([18], [9])


def test_an_op_with_no_gradient_is_refused(mesh):
    with pytest.raises(fnmesh.Error, match="RandomShuffle has no gradient"):
        registered(mesh, lambda x: tf.raw_ops.RandomShuffle(value=x), VECTOR).vjp()
    with pytest.raises(fnmesh.Error, match="Unique has no gradient"):
        registered(mesh, lambda x: tf.unique(x).y, VECTOR).vjp()([1, 2], [1, 1])
    stopped = registered(mesh, lambda x: x * tf.unique(tf.stop_gradient(x)).y, VECTOR)
    assert stopped.vjp()([1, 2], [1, 1])[0].tolist() == [1, 2]


def test_a_gradient_of_the_wrong_shape_is_refused(mesh):
    with pytest.raises(fnmesh.Error) as raised:
        registered(mesh, lambda x: x + 1, VECTOR).vjp()([1], [1, 1, 1])
    assert raised.value.code is StatusCode.INVALID_ARGUMENT
