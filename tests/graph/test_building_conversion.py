"""Graph to function. Every case also goes through TensorFlow's TF_GraphToFunction, which must agree."""

import re

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

from fnmesh_graph.building import GraphBuilder, Placeholder, graph_to_function
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from tests.graph.building_oracle import refused


def in_tensorflow(graph_def, *, inputs=(), outputs=(), body=None, control_outputs=(), **options):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(graph_def.SerializeToString()), name="")

    def operation(name):
        return graph.get_operation_by_name(name)._c_op

    def tensor(text):
        node, _, index = text.partition(":")
        return c_api_util.tf_output(operation(node), int(index or 0))

    with graph._c_graph.get() as c_graph:
        function = c_api.TF_GraphToFunction_wrapper(
            c_graph,
            "f",
            options.get("append_hash", False),
            None if body is None else list(map(operation, body)),
            list(map(tensor, inputs)),
            list(map(tensor, outputs)),
            [name.encode() for name in options.get("output_names", ())],
            list(map(operation, control_outputs)),
            [name.encode() for name in options.get("control_output_names", ())],
            None,
            options.get("description"),
        )
    owner = c_api_util.ScopedTFFunction(function, "f")
    with owner.get() as function, c_api_util.tf_buffer() as buffer:
        c_api.TF_FunctionToFunctionDef(function, buffer)
        return FunctionDef.FromString(c_api.TF_GetBuffer(buffer))


def comparable(definition):
    """TensorFlow's importer reorders nodes, and notes their old names and their inferred types."""
    copy = FunctionDef.FromString(definition.SerializeToString())
    copy.node_def.sort(key=lambda node: node.name)
    for node in copy.node_def:
        node.ClearField("experimental_debug_info")
        node.ClearField("experimental_type")
    return copy


def convert(graph, **options):
    definition = graph_to_function(graph.graph_def(), "f", **options).definition
    assert comparable(definition) == comparable(in_tensorflow(graph.graph_def(), **options))
    return definition


def names(items):
    return [item.name for item in items]


@pytest.fixture
def graph():
    graph = GraphBuilder()
    x, y = graph.input("x", np.int32), graph.input("y", np.int32)
    add = graph.op("AddV2", x, y, name="add")
    graph.op("Neg", add, name="Minus", device="/device:CPU:0")
    return graph


def test_the_default_body_is_every_other_node_unpruned(graph):
    definition = convert(graph, inputs=["x", "y"], outputs=["add"], description="Adds.")
    assert names(definition.node_def) == ["add_0", "Minus"]
    assert not definition.signature.is_stateful


def test_a_chosen_body_starts_at_any_tensor(graph):
    definition = convert(graph, inputs=["add"], outputs=["Minus"], body=["Minus"])
    assert [(node.name, node.input) for node in definition.node_def] == [("Minus", ["add"])]
    assert definition.ret == {"minus": "Minus:y:0"}


def test_outputs_are_named_first_then_inputs_then_nodes(graph):
    definition = convert(graph, inputs=["y", "x"], outputs=["x", "add", "add"])
    assert names(definition.signature.input_arg) == ["y", "x_0"]
    assert definition.ret == {"x": "x_0", "add": "add_1:z:0", "add_0": "add_1:z:0"}


def test_given_output_names_push_others_aside(graph):
    definition = convert(graph, inputs=["x", "y"], outputs=["add", "Minus"], output_names=["y", "Minus"])
    assert definition.ret == {"y": "add:z:0", "Minus": "Minus_0:y:0"}
    assert names(definition.signature.input_arg) == ["x", "y_0"]


def test_argument_names_are_normalized():
    graph = GraphBuilder()
    nodes = ["Layer/Bias-1.x", "9_Lives", "123", "4.5", "A", "a", "a_0"]
    for name in nodes:
        graph.input(name, np.float32)
    expected = ["layer_bias_1_x", "lives", "unknown", "unknown_0", "a", "a_0", "a_0_0"]
    assert names(convert(graph, inputs=nodes).signature.input_arg) == expected


def test_tensors_are_counted_within_each_output(graph):
    graph.op("Split", 0, [1, 2, 3], num_split=3, name="Parts")
    graph.op("Unique", [1], name="Seen")
    definition = convert(graph, inputs=["x", "y"], outputs=["Parts:2", "Seen:1"])
    assert definition.ret == {"parts": "Parts:output:2", "seen": "Seen:idx:0"}


def test_an_input_node_with_several_outputs_needs_a_chosen_body():
    graph = GraphBuilder()
    graph.op("AddN", graph.op("Split", 0, [1, 2], num_split=2, name="split"), name="Total")
    options = {"inputs": ["split:0", "split:1"], "outputs": ["Total"]}
    assert convert(graph, body=["Total"], **options).node_def[0].input == ["split", "split_0"]
    both_refuse(graph, "has 2 outputs, not one", **options)


def both_refuse(graph, message, code=StatusCode.INVALID_ARGUMENT, **options):
    with refused(message, code):
        graph_to_function(graph.graph_def(), "f", **options)
    with pytest.raises(tf.errors.OpError, check=lambda error: error.error_code == code.value[0]):
        in_tensorflow(graph.graph_def(), **options)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("input 'x:0' is repeated", {"inputs": ["x", "x:0"]}),
        ("output name 'a' is repeated", {"outputs": ["x", "y"], "output_names": ["a", "a"]}),
        ("give each a name", {"outputs": ["x", "y"], "output_names": ["a"]}),
        ("control output name 'add' is repeated", {"control_outputs": ["add", "add"]}),
        ("name 'a' is repeated", {"control_outputs": ["add", "Minus"], "control_output_names": ["a", "a"]}),
        ("give each a name", {"control_outputs": ["add"], "control_output_names": [""]}),
        ("input 'old:0' is a reference", {"inputs": ["old"]}),
        ("output 'old:0' is a reference", {"outputs": ["old"]}),
        ("output 'Minus:0' is outside", {"inputs": ["x", "y"], "body": ["add"], "outputs": ["Minus"]}),
        ("input 'y:0' is outside", {"inputs": ["x"], "body": ["add"]}),
        ("control input 'first' is outside", {"body": ["second"]}),
        ("control output 'second' is outside", {"body": ["first"], "control_outputs": ["second"]}),
    ],
)
def test_invalid_choices(graph, message, options):
    graph.op("VariableV2", shape=(), dtype=np.float32, name="old")
    graph.op("NoOp", name="second", after=[graph.op("NoOp", name="first")])
    both_refuse(graph, message, **options)


@pytest.mark.parametrize("role", ["inputs", "outputs"])
def test_an_index_past_the_end_is_out_of_range(graph, role):
    both_refuse(graph, "'add:1' is past the end", StatusCode.OUT_OF_RANGE, **{role: ["add:1"]})


@pytest.mark.parametrize(
    ("text", "message"), [("absent", "no node named"), ("add:z:0", "not the name of a tensor")]
)
def test_a_bad_tensor_name_is_invalid(graph, text, message):
    with refused(message):
        graph_to_function(graph.graph_def(), "f", outputs=[text])


def test_private_attributes_and_shapes_of_inputs_are_kept():
    graph = GraphBuilder()
    graph.input("handle", "resource", shape=(3,), _resource_arg_unique_id=4)
    graph.input("x", np.float32, shape=(None, 2), _user_specified_name="X")
    graph.constant([1, 2, 3], name="c")
    definition = convert(graph, inputs=["handle", "x", "c"])
    handle, x, c = (definition.arg_attr[position].attr for position in range(3))
    assert (set(handle), definition.resource_arg_unique_id) == ({"_resource_arg_unique_id"}, {0: 4})
    assert x["_user_specified_name"].s == b"X"
    assert [[dim.size for dim in a["_output_shapes"].list.shape[0].dim] for a in (x, c)] == [[-1, 2], [3]]


def test_each_placeholder_becomes_one_attribute():
    graph = GraphBuilder()
    x = graph.input("x", np.float32)
    graph.op("LeakyRelu", graph.op("LeakyRelu", x, alpha=Placeholder("a")), alpha=Placeholder("a"))
    graph.op("Pack", [x], axis=Placeholder("b"))
    # TensorFlow's importer refuses placeholders, so it is no oracle here.
    signature = graph.function("f").definition.signature
    assert [(attr.name, attr.type) for attr in signature.attr] == [("a", "float"), ("b", "int")]


def test_a_placeholder_needs_one_known_type():
    graph = GraphBuilder()
    undeclared = graph.op("NoOp", _private=Placeholder("p"))
    with refused("has no type", StatusCode.UNIMPLEMENTED):
        graph.function("f", body=[undeclared])
    graph = GraphBuilder()
    graph.op("Pack", [graph.input("x", Placeholder("p"))], axis=Placeholder("p"))
    with refused("used as type and as int"):
        graph.function("f")


def test_one_stateful_node_makes_the_function_stateful(graph):
    graph.op("RandomUniform", [2], dtype=np.float32)
    assert convert(graph, inputs=["x", "y"]).signature.is_stateful


def test_control_inputs_are_sorted_and_may_name_an_input():
    graph = GraphBuilder()
    sources = [graph.op("NoOp", name="z"), graph.input("M", np.int32), graph.op("NoOp", name="b")]
    graph.op("NoOp", name="last", after=sources)
    assert convert(graph, inputs=["M"]).node_def[-1].input == ["^m", "^b", "^z"]


def test_control_outputs_follow_renamed_nodes(graph):
    options = {"inputs": ["x", "y"], "outputs": ["add"], "control_outputs": ["add", "Minus"]}
    assert convert(graph, **options).control_ret == {"add": "add_0", "Minus": "Minus"}
    definition = convert(graph, control_output_names=["z", "a"], **options)
    assert (definition.control_ret, definition.signature.control_output) == (
        {"z": "add_0", "a": "Minus"},
        ["a", "z"],
    )


def test_the_hash_depends_on_neither_the_name_nor_the_control_outputs(graph):
    def suffix(name="f", outputs=("add",), **options):
        conversion = graph_to_function(graph.graph_def(), name, outputs=outputs, append_hash=True, **options)
        return conversion.definition.signature.name.removeprefix(name)

    theirs = in_tensorflow(graph.graph_def(), outputs=["add"], append_hash=True).signature.name[1:]
    assert all(re.fullmatch("_[A-Za-z0-9]{11}", text) for text in (suffix(), theirs))
    assert suffix() == suffix("other") == suffix(control_outputs=["Minus"]) != suffix(outputs=["Minus"])
    assert suffix() == suffix(body=["Minus", "add", "y", "x"])
