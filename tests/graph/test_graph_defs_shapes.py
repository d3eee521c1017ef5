"""The shapes that a GraphDef records reach the function, where they choose the engines."""

import numpy as np
import pytest
import tensorflow as tf

from tests.graph.graph_defs_oracle import building, v1


def engines(mesh, graph, source, x):
    definition = graph.as_graph_def(add_shapes=True).SerializeToString()
    cut = mesh.register_graph(definition, name="cut", inputs=[source], outputs=["y:0"])
    return {piece.engine for piece in cut.explain(x).pieces}, cut(x)[0]


@pytest.mark.parametrize("source", ["x:0", "inner:0"])
@pytest.mark.parametrize("rows", [None, 3])
def test_a_fed_tensor_keeps_its_shape(mesh, source, rows):
    with building() as graph:
        tf.tanh(tf.identity(v1.placeholder(tf.float32, [rows, 2], "x"), "inner") @ tf.eye(2), "y")
    found, y = engines(mesh, graph, source, np.ones((3, 2), np.float32))
    assert ("ONNX Runtime" in found) == (rows is None)
    np.testing.assert_allclose(y, np.full((3, 2), np.tanh(1)), rtol=1e-5)


def test_a_loop_that_grows_a_tensor_is_not_compiled_for_each_size(mesh):
    with building() as graph:
        _, grown = v1.while_loop(
            lambda step, x: step < 3,
            lambda step, x: (step + 1, tf.concat([x, x * 2], 0)),
            [0, v1.placeholder(tf.float32, [1], "x")],
            [tf.TensorShape([]), tf.TensorShape([None])],
        )
        tf.identity(grown, "y")
    found, y = engines(mesh, graph, "x:0", np.ones(1, np.float32))
    assert "ONNX Runtime" in found
    assert y.tolist() == [1, 2, 2, 4, 2, 4, 4, 8]
