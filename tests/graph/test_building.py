"""The graph builder."""

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

from fnmesh_graph import definitions
from fnmesh_graph.attrs import Callee
from fnmesh_graph.building import BuiltFunction, GraphBuilder, Placeholder, op_function
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.tf.graph_pb2 import AttrValue
from tests.graph.building_oracle import refused, run_in_tensorflow


def node_named(graph, name):
    return next(node for node in graph.graph_def().node if node.name == name)


def scaler():
    graph = GraphBuilder()
    x = graph.input("x", Placeholder("T"))
    return graph.function("scale", [graph.op("Mul", x, 3)], append_hash=True)


def test_tensorflow_runs_a_built_function():
    graph = GraphBuilder()
    a = graph.input("a", np.float32, shape=(None, 2))
    product = graph.op("MatMul", a, a, transpose_a=True)
    left, right = graph.op("Split", 1, graph.op("AddV2", product, 1), num_split=2)
    rows = graph.op("StridedSlice", graph.op("Shape", a), [0], [1], [1], shrink_axis_mask=1)
    joined = graph.op("ConcatV2", [right, left, [[0], [1]]], -1)
    unique, index = graph.op("Unique", [7, 7, 9], out_idx=np.int64)
    outputs = [joined, graph.op("Reshape", a, [-1, rows]), unique, index]
    value = np.arange(6, dtype=np.float32).reshape(3, 2)
    built = graph.function("many_ops", outputs, append_hash=True)

    results = run_in_tensorflow(built, value)

    expected = np.hstack([(value.T @ value + 1)[:, ::-1], np.float32([[0], [1]])])
    for result, wanted in zip(
        results, [expected, value.reshape(2, 3), np.int32([7, 9]), np.int64([0, 0, 1])]
    ):
        np.testing.assert_array_equal(result, wanted, strict=True)
    assert len(definitions.read(built.definition, {}, None).results) == 4


@pytest.mark.parametrize(
    ("op", "inputs", "dtype"),
    [
        ("AddV2", [1, 2], "int32"),
        ("AddV2", [1, 2.5], "float32"),
        ("AddV2", [1, 2**40], "int64"),
        ("AddV2", [1, 1e300], "float64"),
        ("AddV2", [1, 2j], "complex64"),
        ("AddV2", [1, np.float64(2)], "float64"),
        ("AddV2", [0.5, np.zeros(2, dtypes.BFLOAT16)], "bfloat16"),
        ("Sqrt", [4], "float32"),
        ("Range", [0, 1, 0.25], "float32"),
        ("Identity", [[True]], "bool"),
        ("Identity", [["a", b"b\0"]], "string"),
        ("Identity", [np.array(["a"])], "string"),
    ],
)
def test_python_values_take_a_fitting_dtype(op, inputs, dtype):
    assert dtypes.name(GraphBuilder().op(op, *inputs).dtype) == dtype


def test_string_constants_keep_trailing_nuls():
    graph = GraphBuilder()
    graph.constant(["é", b"b\0"], name="text")
    value = tensors.from_proto(node_named(graph, "text").attr["value"].tensor)
    assert value.tolist() == ["é".encode(), b"b\0"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.op("AddV2", x), r"takes 2 inputs \(x, y\), but 1"),
        (lambda g, x: g.op("AddV2", x, np.float32(1)), "must be int8, but is float32"),
        (lambda g, x: g.op("AddV2", x, 0.5), "0.5 does not fit int8"),
        (lambda g, x: g.op("AddV2", x, 128), "128 does not fit int8"),
        (lambda g, x: g.op("AddV2", x, True), "True does not fit int8"),
        (lambda g, x: g.op("AddV2", 1, "a"), "no dtype that AddV2 allows"),
        (lambda g, x: g.op("Tanh", x), "int8 is not an allowed dtype"),
        (lambda g, x: g.op("LogicalNot", x), "must be bool, but is int8"),
        (lambda g, x: g.op("Neg", x, T=np.int32), "must be int32, but is int8"),
        (lambda g, x: g.op("AddN", x), "put it in brackets"),
        (lambda g, x: g.op("AddN", [x, x], N=3), "a list of 3 tensors, but has 2"),
        (lambda g, x: g.op("ConcatV2", [x], 0), "must be at least 2"),
        (lambda g, x: g.op("Cast", x), "needs the attribute 'DstT'"),
        (lambda g, x: g.op("Cast", x, DstT="floot"), "'floot' is not a dtype"),
        (lambda g, x: g.op("Neg", x, colour=1), "no attribute 'colour'"),
        (lambda g, x: g.op("Pack", [x], axis=1.5), "expected a value of type int"),
        (lambda g, x: g.op("Squeeze", x, squeeze_dims=1), "give a list"),
        (lambda g, x: g.op("MirrorPad", x, [[1, 1]], mode="WRAP"), "not one of REFLECT, SYMMETRIC"),
        (lambda g, x: g.op("Split", 0, x, num_split=Placeholder("N")), "sets the length"),
        (lambda g, x: g.op("Neg", x, name="x"), "already has a node named 'x'"),
        (lambda g, x: g.op("Neg", x, name="a:b"), "not a node name"),
        (lambda g, x: g.op("Neg", x, device="CPU:0"), "not a device name"),
        (lambda g, x: GraphBuilder().op("Neg", x), "belongs to another graph"),
        (lambda g, x: g.constant([[1], [2, 3]]), "is not a tensor"),
        (lambda g, x: g.constant(1e10, np.float16), "does not fit float16"),
        (lambda g, x: g.function("f", [g.op("NoOp")]), "is a node, not a tensor"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(build, message):
    graph = GraphBuilder()
    x = graph.input("x", np.int8)
    with refused(message):
        build(graph, x)


@pytest.mark.parametrize("op", ["Matmul", "_Send"])
def test_an_unknown_op_is_not_found(op):
    with refused(f"no op or function is named '{op}'", StatusCode.NOT_FOUND):
        GraphBuilder().op(op)


def test_names_devices_and_control_inputs_reach_the_node():
    graph = GraphBuilder()
    first, second = graph.op("NoOp"), graph.op("NoOp")
    graph.op("Neg", 1, name="minus", device="/task:1", after=[second, first, second], _note="kept")
    node = node_named(graph, "minus")
    assert (node.device, node.input, node.attr["_note"].s) == (
        "/task:1",
        ["Const", "^NoOp_0", "^NoOp"],
        b"kept",
    )


def test_control_outputs_run_in_tensorflow():
    graph = GraphBuilder()
    handle = graph.input("total", "resource")
    first = graph.op("AssignVariableOp", handle, 3.0)
    second = graph.op("AssignAddVariableOp", handle, 4.0, after=[first])
    total = tf.Variable(0.0)
    run_in_tensorflow(graph.function("effects", control_outputs=[second], append_hash=True), total)
    assert total.numpy() == 7


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_polymorphic_function_takes_the_callers_dtype(dtype):
    scale = scaler()
    graph = GraphBuilder()
    result = graph.call(scale, graph.op(scale, graph.input("x", dtype))).outputs[0]
    built = graph.function("twice", [result], append_hash=True)
    assert [f.signature.name for f in built.library.function] == [scale.name, built.name]
    np.testing.assert_array_equal(run_in_tensorflow(built, dtype(2))[0], dtype(18), strict=True)


def test_a_placeholder_is_passed_on_to_a_callee():
    inner = GraphBuilder()
    x = inner.input("x", np.float32)
    leaky = inner.function("leaky", [inner.op("LeakyRelu", x, alpha=Placeholder("slope"))], append_hash=True)
    middle = GraphBuilder()
    call = middle.call(leaky, middle.input("x", np.float32), slope=Placeholder("outer_slope"))
    passing = middle.function("passing", call.outputs, append_hash=True)
    assert [(a.name, a.type) for a in passing.definition.signature.attr] == [("outer_slope", "float")]
    outer = GraphBuilder()
    built = outer.function("fixed", [outer.op(passing, -8.0, outer_slope=0.25)], append_hash=True)
    assert run_in_tensorflow(built) == [-2]


def test_a_call_op_runs_the_callees_effects():
    inner = GraphBuilder()
    add = inner.op("AssignAddVariableOp", inner.input("total", "resource"), inner.input("x", np.float64))
    adder = inner.function("adder", control_outputs=[add], append_hash=True)
    graph = GraphBuilder()
    call = graph.call(adder, graph.input("total", "resource"), 2)
    built = graph.function("add_two", control_outputs=[call], append_hash=True)
    total = tf.Variable(np.float64(1))
    run_in_tensorflow(built, total)
    assert (built.definition.node_def[-1].op, total.numpy()) == ("StatefulPartitionedCall", 3)


def test_a_placeholder_in_a_function_attribute_is_declared():
    graph = GraphBuilder()
    callee = Callee(graph.include(scaler()), {"T": AttrValue(placeholder="U")})
    graph.op("PartitionedCall", [1], f=callee, Tout=[np.int32])
    assert [(a.name, a.type) for a in graph.function("f").definition.signature.attr] == [("U", "type")]


def test_a_library_holds_only_the_functions_that_are_needed():
    graph = GraphBuilder()
    graph.include(scaler())
    assert graph.function("one", [graph.constant(1)]).callees == ()


def test_two_functions_cannot_share_a_name():
    def constant(value):
        graph = GraphBuilder()
        return graph.function("f", [graph.constant(value)])

    graph = GraphBuilder()
    assert graph.include(constant(1)) == graph.include(constant(1))
    with refused("another function named 'f'"):
        graph.include(constant(2))


def test_one_op_runs_as_a_function():
    definition = op_function("ConcatV2", [[np.float32] * 2, np.int32])
    assert [node.op for node in definition.node_def] == ["ConcatV2"]
    (joined,) = run_in_tensorflow(BuiltFunction(definition), [1.0], [2.0], 0)
    assert joined.tolist() == [1, 2]


def test_one_op_with_no_outputs_still_runs():
    total = tf.Variable(1.0)
    run_in_tensorflow(BuiltFunction(op_function("AssignAddVariableOp", ["resource", np.float32])), total, 2.0)
    assert total.numpy() == 3


def test_one_op_is_named_by_its_dtypes_and_attributes():
    def name(dtype, **attrs):
        return op_function("MatMul", [dtype, dtype], attrs).signature.name

    assert name(np.float32) == name("float32", transpose_a=False)
    assert len({name(np.float32), name(np.float64), name(np.float32, transpose_a=True)}) == 3
