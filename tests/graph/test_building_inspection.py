"""Function attributes, debug strings and stack traces."""

import inspect
import linecache

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.eager import context
from tensorflow.python.framework import error_interpolation

from fnmesh_graph.attrs import Callee
from fnmesh_graph.building import (
    Frame,
    GraphBuilder,
    Placeholder,
    function_debug_info,
    function_debug_string,
    get_attr,
    graph_debug_string,
    node_frames,
    set_attr,
    split_debug_info,
)
from fnmesh_protos.tf.graph_pb2 import FunctionDef, GraphDebugInfo, GraphDef
from tests.graph.building_oracle import refused

VALUES = [True, 0, -5, 0.5, "é", np.dtype(np.int8), [], [1, 2], ["a"], [False], Callee("g"), Placeholder("T")]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_an_attribute_comes_back_as_it_was_set(value):
    definition = FunctionDef()
    set_attr(definition, "a", "to be replaced")
    set_attr(definition, "a", value)
    assert (get_attr(definition, "a"), type(get_attr(definition, "a"))) == (value, type(value))


def test_shapes_and_tensors_as_attributes():
    definition = FunctionDef()
    set_attr(definition, "shapes", [(None, 2), None], "list(shape)")
    set_attr(definition, "tensor", np.int64([[1, 2]]))
    assert get_attr(definition, "shapes") == [(-1, 2), None]
    np.testing.assert_array_equal(get_attr(definition, "tensor"), np.int64([[1, 2]]), strict=True)


def test_attributes_of_tensorflows_own_message():
    definition = tf.function(lambda: 1).get_concrete_function().function_def
    set_attr(definition, "_noinline", True)
    assert definition.attr["_noinline"].b
    assert get_attr(definition, "_noinline") is True


def test_an_unset_attribute_is_invalid_and_stays_unset():
    definition = FunctionDef()
    with refused("no attribute 'absent'"):
        get_attr(definition, "absent")
    for value in (None, [1, "a"], [[1]], 2**63):
        with refused("attribute 'bad'"):
            set_attr(definition, "bad", value)
    assert not definition.attr


def test_a_function_prints_one_line_a_node():
    graph = GraphBuilder()
    x = graph.input("x", Placeholder("T"), shape=(None, 2))
    first = graph.op("NoOp", name="first")
    y = graph.op("Squeeze", x, squeeze_dims=[0], name="Y", device="/task:1", after=[first])
    definition = graph.function("f", [y], control_outputs=[first]).definition
    set_attr(definition, "_noinline", True)
    assert function_debug_string(definition).splitlines() == [
        "@_noinline=True",
        "f[T: type](x: T[?, 2]) -> (y: T) {",
        "  first = NoOp()",
        "  Y = Squeeze[T=$T, squeeze_dims=[0]](x) on /task:1 after first",
        "  run first",
        "  return y = Y:output:0",
        "}",
    ]


def test_a_graph_prints_its_library_and_abbreviates_constants():
    inner = GraphBuilder()
    graph = GraphBuilder()
    graph.op(inner.function("g", [inner.input("x", np.int64)]), np.arange(1000))
    graph.constant("x" * 100, name="text")
    assert graph_debug_string(graph.graph_def()).splitlines() == [
        "g(x_0: int64) -> (x: int64) {",
        "  return x = x_0",
        "}",
        "",
        "Const = Const[dtype=int64, value=int64[1000] [0, 1, 2, 3, 4, 5, 6, 7, ... 992 more]]()",
        "g = g(Const)",
        f"text = Const[dtype=string, value=string[] '{'x' * 60}'... 40 more bytes]()",
    ]


def test_a_malformed_graph_prints_with_control_characters_escaped():
    graph = text_format.Parse(
        r"""node { name: "a\nb\033[2J" op: "\u202eOp"
            attr { key: "s" value { s: "\377\n" } }
            attr { key: "t" value { list { type: [DT_QINT8, DT_FLOAT_REF, 999] } } }
            attr { key: "u" value { tensor { dtype: DT_FLOAT tensor_content: "x" } } }
            attr { key: "v" value { tensor {
                dtype: DT_INT8 int_val: [1, 2] tensor_shape { dim { size: 1000000000 } } } } } }""",
        GraphDef(),
    )
    assert graph_debug_string(graph) == (
        r"a\nb\x1b[2J = \u202eOp[s='\xff\n', t=[qint8, float32_ref, dtype 999], u=float32[] (unreadable), "
        "v=int8[1000000000] [1, 2, 2, 2, 2, 2, 2, 2, ... 999999992 more]]()\n"
    )


def build_negation(name):
    graph = GraphBuilder(linecache.getline)
    return graph.function(name, [graph.op("Neg", 1, name="neg")])


def test_stacks_follow_renamed_nodes_and_leave_out_fnmesh():
    info = build_negation("f").debug_info
    assert set(info.name_to_trace_id) == {"Const@f", "neg_0@f"}
    *_, caller, maker = node_frames(info, "f", "neg_0")
    lines, first = inspect.getsourcelines(build_negation)
    assert maker == Frame(__file__, first + 2, "build_negation", lines[2].strip())
    assert caller.function == "test_stacks_follow_renamed_nodes_and_leave_out_fnmesh"
    assert node_frames(info, "g", "neg_0") == node_frames(info, "f", "absent") == []


def test_the_part_of_one_function_is_kept_alone():
    graph = GraphBuilder()
    info = graph.function("outer", [graph.op(build_negation("a@b"), name="Call")]).debug_info
    part = function_debug_info(info, "outer")
    assert set(part.name_to_trace_id) == {"Call@outer"}
    assert "build_negation" not in {frame.func for frame in part.frames_by_id.values()}
    assert split_debug_info(info) == {"outer": part, "a@b": function_debug_info(info, "a@b")}
    assert (
        node_frames(split_debug_info(info)["a@b"], "a@b", "neg_0") == node_frames(info, "a@b", "neg_0") != []
    )


@pytest.mark.parametrize("qualified", [True, False])
def test_tensorflows_stacks_are_read(qualified):
    def squash(x):
        return tf.tanh(x)

    concrete = tf.function(squash, autograph=False).get_concrete_function(tf.TensorSpec([]))
    name = concrete.name.decode()
    if qualified:
        theirs = error_interpolation.create_graph_debug_info_def(
            [(name, op) for op in concrete.graph.get_operations()]
        )
    else:
        theirs = context.context().get_graph_debug_info(name)
    info = GraphDebugInfo.FromString(theirs.SerializeToString())
    frames = node_frames(info, name, "Tanh")
    assert (__file__, squash.__code__.co_firstlineno + 1, "squash") in [frame[:3] for frame in frames]
    assert node_frames(function_debug_info(info, name), name, "Tanh") == frames


def test_the_old_layout_is_read_and_dangling_parts_are_skipped():
    info = text_format.Parse(
        """files: "model.py"
        traces { key: "n@f" value {
            file_line_cols { file_index: 0 line: 7 func: "step" code: "x + 1" }
            file_line_cols { file_index: 1 } file_line_cols { file_index: -1 } } }
        traces { key: "top" value { file_line_cols { line: 1 } } }
        name_to_trace_id { key: "lost@f" value: 1 }
        name_to_trace_id { key: "hollow@f" value: 2 }
        traces_by_id { key: 2 value { frame_id: 9 } }""",
        GraphDebugInfo(),
    )
    for source in (info, function_debug_info(info, "f")):
        assert node_frames(source, "f", "n") == [Frame("model.py", 7, "step", "x + 1")]
        assert [node_frames(source, "f", node) for node in ("lost", "hollow", "top")] == [[], [], []]
