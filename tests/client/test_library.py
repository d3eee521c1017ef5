"""The function library's rules, through the public client."""

import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import fnmesh
from fnmesh_graph.building import GraphBuilder, Placeholder, get_attr, set_attr
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, GradientDef, GraphDef
from tests.functions import FLOAT, caller, fails, function, library, node, unary
from tests.traced import library_of, on, trace


def test_an_equal_definition_is_counted(mesh):
    a, b = node("a", "Neg", "x"), node("b", "Abs", "a:y:0")
    first = mesh.register(function("f", a, b, result="b:y:0"))
    hinted = node("a", "Neg", "x", attrs=FLOAT + ' attr { key: "_hint" value { i: 1 } }')
    mesh.register(function("f", b, hinted, result="b:y:0", extra="arg_attr { key: 0 value { } }"))
    first.remove()
    assert (len(mesh.functions), first(-2)) == (1, [2])
    first.remove()
    assert "f" not in mesh.functions
    with fails("NOT_FOUND"):
        first(1)
    with fails("INVALID_ARGUMENT"):
        first.remove()


@pytest.mark.parametrize(
    "other",
    [
        unary("f", "Abs"),
        unary("f", device="/task:1"),
        function(
            "f", node("n", "Neg", "x"), result="n:y:0", extra='attr { key: "_noinline" value { b: true } }'
        ),
    ],
)
def test_a_conflict_refuses_the_whole_library(mesh, other):
    kept = mesh.register(unary("f"))
    with fails("INVALID_ARGUMENT", "already named 'f'"):
        mesh.register(library(unary("new"), other))
    assert (list(mesh.functions), kept(1)) == (["f"], [-1])


@pytest.mark.parametrize("name", ["<lambda>", "a/b:c", "naïve 名前", "__inference_f_15"])
def test_real_names_pass(mesh, name):
    assert mesh.register(unary(name)).name == name
    assert mesh.functions[name](1) == [-1]


@pytest.mark.parametrize(
    "name", ["AddV2", "a\0b", "line\nbreak", "\x7f", "\x85", "\ufdd0", "\uffff", "\U0001fffe", "x" * 2000]
)
def test_other_names_do_not(mesh, name):
    for source in (unary(name), library(unary(name))):
        with fails("INVALID_ARGUMENT", "name"):
            mesh.register(source)


def test_a_callee_may_come_late_and_leave_early(mesh):
    outer = mesh.register(caller("outer", "inner"))
    with fails("NOT_FOUND", "'inner'"):
        outer(1)
    inner = mesh.register(unary("inner"))
    assert outer(1) == [-1]
    inner.remove()
    assert outer(2) == [-2]
    with fails("NOT_FOUND", "'inner'"):
        mesh.register(caller("another", "inner"))(1)


def test_a_name_can_be_used_again_for_another_body(mesh):
    for op, wanted in (("Neg", -4), ("Sqrt", 2)):
        registered = mesh.register(unary("f", op))
        assert registered(4) == [wanted]
        registered.remove()


def test_a_function_that_is_removed_while_it_runs_finishes(mesh):
    count = fnmesh.trace(lambda n: fnmesh.while_loop(lambda i: i < n, lambda i: (i + 1,), (0,))[0]).build(0)
    running = mesh.register(count.library).submit(20_000_000)
    mesh.run_op("Neg", 1)  # on the same stream, so the call has arrived
    for function_ in mesh.functions.values():
        function_.remove()
    assert (running.result(), len(mesh.functions)) == ([20_000_000], 0)


def test_a_client_is_told_of_the_last_removal(mesh):
    watched, told = mesh.register(unary("f")), threading.Event()
    mesh.register(unary("f"))
    watched.on_removed(lambda function_: told.set() if function_ is watched else None)
    with fnmesh.connect(mesh.address, namespace=mesh.namespace) as other:
        other.functions["f"].remove()
        assert not told.wait(0.2)
        other.functions["f"].remove()
    assert told.wait(30)
    with fails("NOT_FOUND"):
        watched.on_removed(print)


def test_gradient_links(mesh):
    f, g = mesh.register(unary("f")), mesh.register(unary("g"))
    f.set_gradient("shared")
    f.set_gradient("shared")
    g.set_gradient("shared")
    with fails("INVALID_ARGUMENT", "already has the gradient 'shared'"):
        mesh.register(
            FunctionDefLibrary(
                function=[unary("new")], gradient=[GradientDef(function_name="f", gradient_func="other")]
            )
        )
    assert "new" not in mesh.functions


def test_a_definition_comes_back_as_it_was(mesh):
    concrete = trace(lambda x: tf.cond(x[0] > 0, lambda: x + 1, lambda: -x), tf.TensorSpec([None]))
    fetched = mesh.register(library_of(concrete)).definition()
    assert type(concrete.function_def).FromString(fetched.SerializeToString()) == concrete.function_def
    assert "StatelessIf" in mesh.functions[concrete.name.decode()].debug_string()


def test_attributes_are_kept_and_noinline_keeps_a_call_whole(mesh):
    inner = unary("inner", device="/task:1")
    set_attr(inner, "_noinline", True)
    outer = mesh.register(library(inner, caller("outer", "inner")))
    assert get_attr(mesh.functions["inner"].definition(), "_noinline") is True
    assert ([each.op for each in outer.explain().nodes], outer(1)) == (["_Call", "Neg"], [-1])


def test_a_polymorphic_function_takes_attributes_at_the_call(mesh):
    graph = GraphBuilder()
    square = mesh.register(
        graph.function("square", [graph.op("Square", graph.input("x", Placeholder("T")))]).library
    )
    for dtype in (np.int64, np.float16):
        (result,) = square(3, attrs={"T": np.dtype(dtype)})
        assert (result, result.dtype) == (9, dtype)
    with fails("INVALID_ARGUMENT", "'T'"):
        square(3)


def test_strict_placement_is_part_of_the_plans_key(mesh):
    on_gpu = mesh.register(unary("f", device="/device:GPU:7"))
    for _ in range(2):
        assert on_gpu(1) == [-1]
        with fails("INVALID_ARGUMENT", "GPU:7"):
            on_gpu(1, strict_placement=True)


@pytest.mark.parametrize(
    ("nodes", "result", "code", "message"),
    [
        (
            [node("a", "Neg", "b:y:0"), node("b", "Neg", "a:y:0")],
            "a:y:0",
            "INVALID_ARGUMENT",
            "cycle, a <- b <- a",
        ),
        ([node("a", "Neg", "ghost:y:0")], "a:y:0", "INVALID_ARGUMENT", "'ghost:y:0' names no node"),
        ([node("a", "Neg", "x"), node("a", "Neg", "x")], "a:y:0", "INVALID_ARGUMENT", "used twice"),
        ([node("a", "Neg", "x")], "a:0", "INVALID_ARGUMENT", "write 'a:y:0'"),
        ([node("a", "Neg", "x")], "a:y:1", "INVALID_ARGUMENT", "below 1"),
        ([node("a", "Neg", "x", "x")], "a:y:0", "INVALID_ARGUMENT", "1 inputs, but 2"),
        ([node("a", "Neg", "^x", "x")], "a:y:0", "INVALID_ARGUMENT", "must follow"),
        ([node("a", "Neg", "x", attrs="")], "a:y:0", "NOT_FOUND", "attribute 'T'"),
        (
            [node("a", "Neg", "x", attrs=FLOAT.replace("FLOAT", "INT32"))],
            "a:y:0",
            "INVALID_ARGUMENT",
            "must be int32",
        ),
        ([node("a", "Neg", "x", device="CPU:0")], "a:y:0", "INVALID_ARGUMENT", "not a device name"),
        (
            [node("a", "Frobnicate", "x"), node("b", "ReadFile", "a:y:0")],
            "b:contents:0",
            "UNIMPLEMENTED",
            "Frobnicate .*, ReadFile ",
        ),
    ],
)
def test_a_malformed_function_is_refused_at_registration(mesh, nodes, result, code, message):
    with fails(code, message):
        mesh.register(function("f", *nodes, result=result))
    assert len(mesh.functions) == 0


@pytest.mark.parametrize("wrap", [lambda definition: definition, library])
def test_definitions_as_people_save_them(mesh, tmp_path, wrap):
    message = wrap(unary("f"))
    text = "# négation\n\n" + text_format.MessageToString(message)
    for number, content in enumerate(
        [
            message.SerializeToString(),
            text.encode(),
            text.replace("\n", "\r\n").encode("utf-8-sig"),
            text.replace("\n", "\r").encode(),
            text.encode("latin-1"),
        ]
    ):
        path = tmp_path / f"my file [{number}].def"
        path.write_bytes(content)
        for source in (content, path, str(path)):
            assert mesh.register(source).definition() == unary("f")


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        (b"\xff\x00junk", "INVALID_ARGUMENT", "is not a FunctionDef"),
        (b"", "INVALID_ARGUMENT", "is not a FunctionDef"),
        (unary("f").SerializeToString()[:-3], "INVALID_ARGUMENT", "cut short"),
        (b'signature {\r\n  name: "f"\r\n  nmae: 3\r\n}', "INVALID_ARGUMENT", "line 3.*nmae"),
        (b'signature { name: "' + b"f" * 400 + b'" is_stateful: 7 }', "INVALID_ARGUMENT", "line 1: Expected"),
        (b'signature { name: "n\xe9gation" }', "INVALID_ARGUMENT", "line 1: 'utf-8'"),
        (b"attr { value {" + b"func { attr { value {" * 40 + b"}" * 122, "INVALID_ARGUMENT", "too deep"),
        (GraphDef(node=[{"name": "x", "op": "Placeholder"}]), "INVALID_ARGUMENT", "register_graph"),
        (Path("absent.pbtxt"), "NOT_FOUND", "absent.pbtxt"),
        (3, "INVALID_ARGUMENT", "not a int"),
    ],
)
def test_a_source_that_is_no_definition(mesh, source, code, message):
    with fails(code, message):
        mesh.register(source)


def test_an_error_shows_the_users_line_through_inlining_and_partitioning(mesh):
    @fnmesh.trace
    def inner(x):
        with fnmesh.device("/task:1"):
            return fnmesh.op.CheckNumerics(x, message="not finite")

    outer = fnmesh.trace(lambda x: inner(x / 0.0) + 1).on(mesh)
    with fails(
        "INVALID_ARGUMENT", r'test_library.py", line \d+, in inner\n +return fnmesh.op.CheckNumerics'
    ) as raised:
        outer(1.0)
    assert mesh.functions[raised.value.function].stack(raised.value.node)[-1].function == "inner"


def test_tensorflows_stack_traces_are_shown_too(mesh):
    def pick(x):
        with on(1):
            return tf.gather(x, 5)

    concrete = trace(pick, tf.TensorSpec([None]))
    registered = mesh.register(library_of(concrete), debug_info=concrete.inference_fn.graph_debug_info)
    with fails("INVALID_ARGUMENT", r'test_library.py", line \d+'):
        registered([1.0])
