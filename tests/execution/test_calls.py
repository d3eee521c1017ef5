"""Calls that only hand-written definitions make: recursive, direct and polymorphic ones."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import fnmesh
from fnmesh_graph.limits import MAX_RECURSION
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary
from tests.traced import library_of

INT = "{ type: DT_INT64 }"


def node(name, op, *inputs, **attrs):
    fields = [f'input: "{text}"' for text in inputs]
    fields += [f'attr {{ key: "{key}" value {value} }}' for key, value in attrs.items()]
    return f'node_def {{ name: "{name}" op: "{op}" {" ".join(fields)} }}'


def constant(name, value):
    return node(name, "Const", dtype=INT, value=f"{{ tensor {{ dtype: DT_INT64 int64_val: {value} }} }}")


def function(name, args, result, *nodes, effect=None, type="type: DT_INT64"):
    """An argument named `v` is a variable. With `type_attr`, the function is polymorphic in T."""
    inputs = [f'input_arg {{ name: "{arg}" {"type: DT_RESOURCE" if arg == "v" else type} }}' for arg in args]
    attr = 'attr { name: "T" type: "type" }' if "type_attr" in type else ""
    control = f'control_ret {{ key: "{effect}" value: "{effect}" }}' if effect else ""
    return text_format.Parse(
        f'signature {{ name: "{name}" {" ".join(inputs)} output_arg {{ name: "y" {type} }} {attr} }}'
        f'{" ".join(nodes)} ret {{ key: "y" value: "{result}" }} {control}',
        FunctionDef(),
    )


def countdown(name, callee, base, args=("n",), effect=()):
    """`name(n)` is `base` at zero, and otherwise `n + callee(n - 1)`, after the effect."""
    types = ", ".join("DT_RESOURCE" if arg == "v" else "DT_INT64" for arg in args)
    choice = node(
        "if",
        "If",
        "n",
        *args,
        Tcond=INT,
        Tin=f"{{ list {{ type: [{types}] }} }}",
        Tout="{ list { type: DT_INT64 } }",
        then_branch=f'{{ func {{ name: "{name}_step" }} }}',
        else_branch=f'{{ func {{ name: "{name}_base" }} }}',
    )
    step = [
        *effect,
        constant("one", 1),
        node("less", "Sub", "n", "one:output:0", T=INT),
        node("call", callee, "less:z:0", *args[1:], *(["^effect"] if effect else [])),
        node("sum", "AddV2", "n", "call:y:0", T=INT),
    ]
    return [
        function(f"{name}_base", args, "base:output:0", constant("base", base)),
        function(f"{name}_step", args, "sum:z:0", *step),
        function(name, args, "if:output:0", choice),
    ]


def register(mesh, *functions):
    return mesh.register(FunctionDefLibrary(function=functions))


def test_recursion_works_to_the_depth_limit_and_fails_past_it(mesh):
    triangle = register(mesh, *countdown("triangle", "triangle", 0))
    with pytest.raises(fnmesh.Error, match="write it as a loop") as raised:
        triangle(MAX_RECURSION + 1)
    assert raised.value.code.name == "RESOURCE_EXHAUSTED"
    for n in (0, 4, MAX_RECURSION):
        assert triangle(n) == [n * (n + 1) // 2]


def test_mutual_recursion(mesh):
    even = register(mesh, *countdown("odd", "even", 1000), *countdown("even", "odd", 0))
    assert [even(n)[0] for n in range(5)] == [0, 1001, 3, 1006, 10]


@pytest.mark.parametrize("task", [0, 1])
def test_recursion_updates_a_variable_or_leaves_it_when_too_deep(mesh, task):
    add = node("effect", "AssignAddVariableOp", "v", "n", dtype=INT)
    total = mesh.variable("total", np.int64(100), device=f"/task:{task}")
    tally = register(mesh, *countdown("tally", "tally", 0, ("n", "v"), [add]))
    assert (tally(4, total), total.read()) == ([10], 110)
    with pytest.raises(fnmesh.Error, match="deep"):
        tally(-1, total)
    assert total.read() == 110


def test_a_direct_call_keeps_the_effects_of_its_callee(mesh):
    add = node("add", "AssignAddVariableOp", "v", "n", dtype=INT)
    callee = function("callee", ["n", "v"], "n", add, effect="add")
    read = node("read", "ReadVariableOp", "v", "^call", dtype=INT)
    caller = function("caller", ["n", "v"], "read:value:0", node("call", "callee", "n", "v"), read)
    assert register(mesh, callee, caller)(3, mesh.variable("v", np.int64(4))) == [7]


def test_placeholders_take_the_attributes_of_each_call(mesh):
    generic, passed = 'type_attr: "T"', '{ placeholder: "T" }'
    square = function("square", ["x"], "mul:z:0", node("mul", "Mul", "x", "x", T=passed), type=generic)
    twice = [node("a", "square", "x", T=passed), node("b", "square", "a:y:0", T=passed)]
    fourth = register(mesh, square, function("fourth", ["x"], "b:y:0", *twice, type=generic))
    for value in (np.float32(1.5), np.int64(3)):
        (y,) = fourth(value, attrs={"T": value.dtype})
        assert (y, y.dtype) == (value**4, value.dtype)
    with pytest.raises(fnmesh.Error, match="needs the attribute 'T'") as raised:
        register(mesh, function("unbound", ["x"], "a:y:0", node("a", "square", "x")))(2)
    assert raised.value.code.name == "NOT_FOUND"


def test_a_main_function_that_must_compile_runs_or_names_the_op_in_the_way(mesh):
    def compiled(function):
        traced = tf.function(function, jit_compile=True).get_concrete_function(tf.TensorSpec([], tf.int32))
        return mesh.register(library_of(traced))

    assert compiled(lambda x: x * 2)(21) == [42]
    with pytest.raises(fnmesh.Error, match="XLA cannot run AsString") as raised:
        compiled(lambda x: tf.strings.length(tf.as_string(x)))(21)
    assert (raised.value.code.name, raised.value.node) == ("INVALID_ARGUMENT", "AsString")
