"""Cutting a graph: feeds, pruning, options, old ops and refusals."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from grpc import StatusCode

from fnmesh_graph import definitions
from fnmesh_graph.graph_defs import Importer, to_library
from fnmesh_protos.errors import Error
from fnmesh_protos.tf.graph_pb2 import GraphDef
from tests.graph.graph_defs_oracle import Twins, assert_same, building, ops_in, ours, ref_variable, v1

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'
X = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'


def parsed(*nodes):
    return text_format.Parse(X + "".join(f"node {{ {node} }}" for node in nodes), GraphDef())


def test_any_tensor_can_be_fed_or_fetched(mesh):
    with building() as graph:
        x = v1.placeholder(tf.float32, [4], name="Input/X")
        scale = v1.placeholder_with_default(2.0, [])
        left, right = tf.split(x * scale, 2)
        total = left - right
    twins = Twins(mesh, graph)
    twins.check([total, right, x, total], {x: [1, 2, 3, 5]})
    twins.check([total], {x: [1, 2, 3, 5], scale: 3})
    twins.check([total], {x: [1, 2, 3, 5], right: [7, 9]})
    twins.check([total], {left: [1, 1], right: [7, 9]})


def test_what_is_not_needed_does_not_matter(mesh):
    graph = parsed(
        f'name: "y" op: "Neg" input: "x" input: "^x" {FLOAT}', 'name: "z" op: "Exotic" input: "gone"'
    )
    assert mesh.register(to_library(graph, "f", ["x"], ["y:0"]))(np.float32(2)) == [-2]


@pytest.mark.parametrize(
    ("node", "inputs", "output", "code", "message"),
    [
        (f'op: "Neg" input: "x" {FLOAT}', [], "logits", "INVALID_ARGUMENT", "placeholder 'x'"),
        (f'op: "Neg" input: "x" {FLOAT}', ["x"], "logit:0", "NOT_FOUND", "did you mean 'logits'"),
        (f'op: "Neg" input: "x" {FLOAT}', ["x"], "logits:1", "INVALID_ARGUMENT", "no output 1"),
        (f'op: "Neg" input: "x" {FLOAT}', ["x"], "logits:y", "INVALID_ARGUMENT", "not the name of a tensor"),
        (f'op: "Neg" input: "x" {FLOAT}', ["x", "x:0"], "logits", "INVALID_ARGUMENT", "twice"),
        (f'op: "Neg" input: "x:3" {FLOAT}', ["x"], "logits", "INVALID_ARGUMENT", "no output 3"),
        (f'op: "Neg" input: "logits" {FLOAT}', [], "logits", "INVALID_ARGUMENT", "cycle outside a loop"),
        (f'op: "Neg" input: "gone" {FLOAT}', [], "logits", "INVALID_ARGUMENT", "no node named 'gone'"),
        (f'op: "Switch" input: "x" {FLOAT}', ["x"], "logits", "INVALID_ARGUMENT", "takes 2 inputs"),
        ('op: "Neg" input: "x"', ["x"], "logits", "NOT_FOUND", "attribute 'T'"),
        ('op: "Exotic" input: "x"', ["x"], "logits", "UNIMPLEMENTED", "Exotic"),
    ],
)
def test_refusals(node, inputs, output, code, message):
    with pytest.raises(Error, match=message) as caught:
        to_library(parsed(f'name: "logits" {node}'), "f", inputs, [output])
    assert caught.value.code == StatusCode[code]


@pytest.mark.parametrize(("producer", "scalar"), [(21, None), (22, ())])
def test_placeholder_shapes_reach_the_arguments(producer, scalar):
    with building() as graph:
        names = [v1.placeholder(tf.float32, shape).name for shape in ([None, 3], [], None)]
    graph_def = ours(graph)
    graph_def.versions.producer = producer
    (function,) = to_library(graph_def, "f", names, names).function
    assert [definitions.declared_shape(function, i) for i in range(3)] == [(-1, 3), scalar, None]


def test_a_long_chain_needs_no_recursion():
    graph = parsed(f'name: "n0" op: "Neg" input: "x" {FLOAT}')
    for i in range(1, 10_000):
        node = graph.node.add(name=f"n{i}", op="Identity" if i % 2 else "Neg", input=[f"n{i - 1}"])
        node.attr["T"].CopyFrom(graph.node[1].attr["T"])
    assert ops_in(to_library(graph, "f", ["x"], ["n9999"])) == ["Neg"] * 5000


def test_options_reach_the_library():
    with building(modern=True) as graph, tf.device("/job:ps"):
        weight = ref_variable(1.0, "weight")

        @tf.function
        def inner():
            with tf.device("/job:ps"):
                return tf.raw_ops.LookupTableSizeV2(
                    table_handle=tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.int64)
                )

        size = tf.function(lambda: inner())()
        tf.function(lambda: tf.constant(1))()
    importer = Importer(ours(graph), container="model", prefix="model/", clear_devices=True)
    library = importer.cut("f", [], [size.name, weight.name])
    *callees, main = library.function
    assert main.signature.name == "f"
    assert [function.signature.name.startswith("model/__inference") for function in callees] == [True, True]
    nodes = [node for function in library.function for node in function.node_def]
    assert {name for node in nodes for name in definitions.callees(node)} == {
        f.signature.name for f in callees
    }
    assert not any(node.device for node in nodes)
    handles = {node.op: node for node in nodes if "container" in node.attr}
    assert {op: node.attr["container"].s for op, node in handles.items()} == {
        "HashTableV2": b"model",
        "VarHandleOp": b"model",
    }
    assert handles["VarHandleOp"].attr["shared_name"].s == b"weight"
    assert handles["HashTableV2"].attr["shared_name"].s
    assert any(
        node.device == "/job:ps"
        for node in to_library(ours(graph), "f", [], [weight.name]).function[0].node_def
    )


def test_old_ops_are_upgraded(mesh):
    rng = np.random.default_rng(0)
    image, square = (
        rng.random((1, 2, 2, 3), np.float32),
        rng.random((2, 3, 3), np.float32) + np.eye(3, dtype="f"),
    )
    mean, variance, offset, gain = rng.random((4, 3), np.float32)
    with building() as graph:
        names = "image", "square", "mean", "variance", "offset", "gain"
        for name, value in zip(names, (image, square, mean, variance, offset, gain)):
            tf.constant(value, name=name)
    # TensorFlow no longer builds these ops, so the modern forms are the oracle.
    graph_def = ours(graph)
    norm = 'op: "BatchNormWithGlobalNormalization" input: ["image", "mean", "variance", "offset", "gain"]'
    norm += 'attr { key: "variance_epsilon" value { f: 0.01 } }'
    old = {
        "top": 'op: "TopK" input: "image" attr { key: "k" value { i: 2 } }',
        "inv": 'op: "Inv" input: "image"',
        "inverse": 'op: "BatchMatrixInverse" input: "square"',
        "scaled": norm + 'attr { key: "scale_after_normalization" value { b: true } }',
        "unscaled": norm + 'attr { key: "scale_after_normalization" value { b: false } }',
        "rounded": 'op: "QuantizeAndDequantize" input: "image" attr { key: "num_bits" value { i: 3 } }',
        "sum": 'op: "AccumulateNV2" input: ["image", "image"] attr { key: "N" value { i: 2 } }',
    }
    for name, text in old.items():
        text_format.Merge(f'name: "{name}" {text} {FLOAT}', graph_def.node.add())
    wanted = [
        *reversed(tf.math.top_k(image, 2)),
        1 / image,
        tf.linalg.inv(square),
        tf.nn.batch_normalization(image, mean, variance, offset, gain, 0.01),
        tf.nn.batch_normalization(image, mean, variance, offset, None, 0.01),
        tf.raw_ops.QuantizeAndDequantizeV2(input=image, input_min=0.0, input_max=0.0, num_bits=3),
        image * 2,
    ]
    assert_same(mesh.register(to_library(graph_def, "f", [], ["top:1", *old]))(), wanted)


def test_a_library_function_that_wraps_an_old_graph_is_converted(mesh):
    with building() as old:
        x = v1.placeholder(tf.int32, [], name="x")
        y = v1.while_loop(lambda y: y < 20, lambda y: tf.cond(y > 5, lambda: y * 2, lambda: y + 3), [x])
    wrapped = v1.wrap_function(lambda: tf.import_graph_def(old.as_graph_def(), name=""), []).prune(
        x.name, y.name
    )
    with building(modern=True) as graph:
        start = v1.placeholder(tf.int32, [])
        end = wrapped(start)
    assert "Enter" in ops_in(ours(graph).library)
    Twins(mesh, graph).check([end], {start: 1})
