"""The helpers that a plugin calls. `tests/client/test_plugins.py` runs whole plugins on a mesh."""

from dataclasses import replace

import numpy as np
import pytest

from fnmesh_graph import plugins
from fnmesh_graph.graph import Arg, Graph, Ref

FLOAT = np.dtype(np.float32)


def test_an_expansion_keeps_all_that_its_node_asked_for(monkeypatch):
    def expand(node):
        copy = plugins.make_node("copy", "Identity", *node.inputs, T=FLOAT)
        return [copy, plugins.make_node("product", "Mul", *node.inputs, *copy.outputs, T=FLOAT)]

    monkeypatch.setitem(plugins.EXPANSIONS, "Square", expand)
    square = plugins.make_node("square", "Square", Ref("x"), T=FLOAT)
    square = replace(square, device="/task:1", beside=("x",), must_compile=True)
    nodes = plugins.apply(Graph((Arg("x", FLOAT),), (square,), square.outputs)).nodes
    assert [(node.op, node.device, node.beside, node.must_compile) for node in nodes] == [
        ("Identity", "/task:1", ("x",), True),
        ("Mul", "/task:1", ("x",), True),
    ]


def test_a_misspelt_attribute_is_refused():
    with pytest.raises(TypeError, match="MatMul has no attribute 'transpose'; it has transpose_a"):
        plugins.make_node("product", "MatMul", Ref("x"), Ref("x"), T=FLOAT, transpose=True)
