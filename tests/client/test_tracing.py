"""The tracing decorator, with TensorFlow running what it makes."""

import operator
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

from fnmesh.tracing import VariableOps, cond, device, op, trace, while_loop
from fnmesh_graph import definitions
from fnmesh_graph.building import node_frames
from fnmesh_graph.library import Library
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from tests.graph.building_oracle import add_to_tensorflow, call_in_tensorflow, refused


class TensorFlowVariable(VariableOps):
    def __init__(self, mesh, value):
        self.mesh, self.held, self.dtype = mesh, tf.Variable(value), np.asarray(value).dtype


class TensorFlowMesh:
    """Checks a library as fnmesh does, and runs it on TensorFlow's one device."""

    def __init__(self):
        self.library = Library()
        self.registrations = 0

    def variable(self, name, value):
        return TensorFlowVariable(self, value)

    def register(self, library, debug_info):
        self.registrations += 1
        self.library.apply(self.library.adding(library, {}))
        unplaced = FunctionDefLibrary(function=library.function)
        for function in unplaced.function:
            for node in function.node_def:
                node.device = ""
        add_to_tensorflow(unplaced)

    def call(self, name, *args):
        return call_in_tensorflow(self.library.find(name), *(getattr(arg, "held", arg) for arg in args))


@pytest.fixture
def mesh():
    return TensorFlowMesh()


def value_of(variable):
    return trace(lambda v: v)(variable).tolist()


def main_nodes(traced):
    return {node.name: node for node in traced.library.function[-1].node_def}


def assert_like_tensorflow(mesh, function, *args):
    results = trace(function).on(mesh)(*args)
    for result, expected in zip(results, function(*map(tf.constant, args)), strict=True):
        np.testing.assert_array_equal(result, expected.numpy(), strict=True)


@trace
def step(x, total):
    with device("/task:1"):
        total.assign_add(x)
    return op.Tanh(total * 2.0)


def test_a_function_with_a_variable_finds_its_mesh(mesh):
    total = mesh.variable("total", np.float32(0.25))
    assert step(0.5, total) == pytest.approx(np.tanh(1.5))
    assert step(total=total, x=-0.25) == pytest.approx(np.tanh(1.0))
    assert mesh.registrations == 1


ARITHMETIC = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_arithmetic_and_comparisons(mesh, dtype):
    def everything(x, y):
        pairs = [(x, y), (x, 4), (3, y), (np.array([4, 5, 6], dtype), y)]
        return [-x, abs(x), *(apply(a, b) for apply in ARITHMETIC + COMPARISONS for a, b in pairs)]

    assert_like_tensorflow(mesh, everything, dtype([-7, 3, 5]), dtype([2, 3, 1]))


@pytest.mark.parametrize("dtype", [np.bool_, np.int32])
def test_logic_and_bits(mesh, dtype):
    assert_like_tensorflow(
        mesh, lambda x, y: (x & y, x | y, x ^ y, ~x), dtype([0, 0, 6, 5]), dtype([0, 3, 0, 1])
    )


def test_products_strings_and_complex_numbers(mesh):
    matrices = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    assert_like_tensorflow(
        mesh, lambda a, b, z: (a @ b, b @ b, abs(z)), matrices, matrices[1], np.complex128(3 + 4j)
    )
    assert trace(lambda text: "<" + text + ">").on(mesh)(["a"]).tolist() == [b"<a>"]
    assert trace(lambda x: (x << 2, 64 >> x)).on(mesh)(3) == (12, 8)


def test_subscripts_match_numpy(mesh):
    def subscripts(x, i):
        fixed = x[1], x[-1], x[::-1, 1:], x[..., -2], x[None, :, 0], x[:1, ::2, None], x[()], x[[1, 1, 0]]
        return (*fixed, x[i], x[:, i], x[:, i:], x[0, -i, : i + 1])

    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for result, expected in zip(trace(subscripts).on(mesh)(x, 1), subscripts(x, 1), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_any_op_by_name(mesh):
    @trace
    def several(a):
        top, bottom = op.Split(0, op.MatMul(a, a, transpose_a=True), num_split=2)
        values, _ = op.TopKV2(op.ConcatV2([top, bottom], 1), 2)
        return {"top": values, "flat": op.Reshape(a, [op.Size(a)]).astype(np.int8), "rest": (None, 7)}

    results = several.on(mesh)([[1.0, 2.0], [3.0, 4.0]])
    assert (results["top"].tolist(), results["flat"].tolist()) == ([[20, 14]], [1, 2, 3, 4])
    assert (results["flat"].dtype, results["rest"]) == (np.int8, (None, 7))


def test_effects_keep_program_order_even_when_arguments_alias(mesh):
    @trace
    def shuffle(a, b):
        before = a.read()
        b.assign(10)
        between = a + 0
        a.assign_sub(3)
        b.assign(b * 2)
        return before, between, a

    same = mesh.variable("same", np.int64(1))
    assert shuffle(same, same) == (1, 10, 14)
    traced = shuffle.build(same, same)
    nodes = main_nodes(traced)
    assert "^ReadVariableOp" in nodes["AssignVariableOp"].input
    assert "^AssignVariableOp" in nodes["ReadVariableOp_0"].input
    assert set(traced.library.function[-1].control_ret) == {
        name for name in nodes if name.startswith("Assign")
    }


def test_captured_variables_gather_and_scatter(mesh):
    table = mesh.variable("table", np.zeros((3, 2), np.float32))
    calls = mesh.variable("calls", np.int32(0))

    @trace
    def edit(ids):
        calls.assign_add(1)
        table.scatter_add(ids, [[1, 2], [3, 4]])
        table.scatter_update([0], [[9, 9]])
        table.scatter_sub([0], 1)
        op.ResourceApplyGradientDescent(table, 0.5, op.OnesLike(table))
        return table[ids], table.gather(0), table[1, 1], calls == 1

    assert edit.build([0]).captured == (calls, table)
    assert [r.tolist() for r in edit.on(mesh)([2, 2])] == [[[3.5, 5.5]] * 2, [7.5, 7.5], -0.5, True]


def test_a_function_with_no_results_returns_none(mesh):
    total = mesh.variable("total", np.float32(1))
    assert trace(lambda v: v.assign_add(2))(total) is None
    assert value_of(total) == 3


def test_device_scopes_nest_and_reach_into_branches():
    @trace
    def placed(x):
        with device("/job:worker/task:1/device:CPU:0"):
            with device("/task:0"):
                y = -x
            z = cond(x > 0, lambda: abs(y), lambda: y)
        return op.Tanh(z)

    found = {node.op: node.device for f in placed.build(1.0).library.function for node in f.node_def}
    assert found["Neg"] == "/job:worker/task:0/device:CPU:0"
    assert found["Abs"] == found["StatelessIf"] == "/job:worker/task:1/device:CPU:0"
    assert found["Tanh"] == ""


def test_cond_runs_one_branch_with_its_effects(mesh):
    hits = mesh.variable("hits", np.int32(0))

    @trace
    def choose(x, y):
        cond(x > 0, lambda: hits.assign_add(1))
        return *cond(x > 0, lambda: (x * 2, 0), lambda: (1, y)), hits

    call = choose.on(mesh)
    assert [call(np.float64(x), np.int64(5)) for x in (3, -3, 4)] == [(6, 0, 1), (1, 5, 1), (8, 0, 2)]


def test_while_loop_with_captures_branches_and_updates(mesh):
    odd = mesh.variable("odd", np.int32(0))

    @trace
    def collatz(start, factor, total):
        def on_odd(n):
            odd.assign_add(1)
            return n * factor + 1

        def body(n, path):
            total.assign_add(n)
            return cond(n % 2 == 0, lambda: n // 2, lambda: on_odd(n)), op.ConcatV2([path, [n]], 0)

        _, path = while_loop(lambda n, _: n != 1, body, (start, np.zeros(0, np.int32)))
        return path, total, odd

    path, total, odd_count = collatz(6, 3, mesh.variable("total", np.int32(0)))
    assert (path.tolist(), total, odd_count) == ([6, 3, 10, 5, 16, 8, 4, 2], 54, 2)


def test_while_loop_with_one_state_or_none(mesh):
    @trace
    def loops(limit, count):
        while_loop(lambda: count < limit, lambda: count.assign_add(2))
        return while_loop(lambda n: n < limit, lambda n: n * 2, 1), count

    assert loops(5, mesh.variable("count", np.int32(0))) == (8, 6)


def test_a_nested_function_is_one_callee(mesh):
    total = mesh.variable("total", np.float32(0))

    @trace
    def outer(x):
        step(x, total)
        return step(x * 2, total), total

    library = outer.build(1.0).library
    assert [f.signature.name.split("_")[0] for f in library.function] == ["step", "outer"]
    assert list(definitions.callees(main_nodes(outer.build(1.0))["StatefulPartitionedCall_0"])) == [
        library.function[0].signature.name
    ]
    assert outer.on(mesh)(0.25) == (pytest.approx(np.tanh(1.5)), 0.75)


def test_one_trace_for_each_combination_of_dtypes(mesh):
    seen = []

    @trace
    def add(x, *more, bias=None):
        seen.append(x.dtype)
        return sum(more, x) if bias is None else x + bias

    results = [add.on(mesh)(*args) for args in [(1.0, 2.0), ([1.0], [[2.0]]), (1, 2), (3, 4), (1, 2, 3)]]
    assert [np.sum(result) for result in results] == [3, 3, 3, 7, 6]
    assert add.on(mesh)(1, bias=4) == 5
    assert (seen, mesh.registrations) == ([np.float32, np.int32, np.int32, np.int32], 4)


def test_equal_traces_get_equal_names():
    def scaled(factor, example=1.0):
        return trace(lambda x: cond(x > 0, lambda: x * factor, lambda: x)).build(example).name

    assert scaled(2) == scaled(2, [5.0, 6.0])
    assert len({scaled(2), scaled(3), scaled(2, 1)}) == 3


def test_stacks_point_at_the_users_line(mesh):
    total = mesh.variable("total", np.float32(0))
    traced = trace(lambda x: step(x, total)).build(1.0)
    *_, caller, frame = node_frames(traced.debug_info, traced.library.function[0].signature.name, "Tanh")
    assert (frame.file, frame.function, frame.code) == (__file__, "step", "return op.Tanh(total * 2.0)")
    assert caller.function == "<lambda>"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, v: 1 if x > 0 else 2, "cannot be a Python bool; use fnmesh.cond"),
        (lambda x, v: v and x, "cannot be a Python bool"),
        (lambda x, v: list(x), "no known length"),
        (lambda x, v: np.asarray(x), "NumPy cannot use it"),
        (lambda x, v: operator.iadd(v, x), "use assign_add"),
    ],
)
def test_python_cannot_use_a_symbols_value(mesh, function, message):
    with pytest.raises(TypeError, match=message):
        trace(function).build(1.0, mesh.variable("v", np.float32(0)))


def leak(x):
    leaked = []
    cond(x > 0, lambda: leaked.append(-x))
    return leaked[0]


@trace
def endless(x):
    return endless(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + np.float64(1), "must be float32, but is float64"),
        (lambda x: x[0.5], "cannot be part of a subscript"),
        (lambda x: x[..., ...], "two ellipses"),
        (lambda x: cond(True, x, x), "must be a callable"),
        (lambda x: cond(True, lambda: x, lambda: (x, x)), r"returns \(tensor, tensor\), but the true"),
        (lambda x: cond(True, lambda: x, lambda: x > 0), "is bool, but float32 in the true branch"),
        (lambda x: while_loop(lambda n: n < 3, lambda n: x, 0), "is float32, but int32 in the initial"),
        (lambda x: while_loop(lambda n: n < 3, lambda n: None, 0), "returns None, but the initial state"),
        (lambda x: while_loop(lambda n: None, lambda n: n, 0), "return one scalar"),
        (lambda x: object(), "is not a tensor"),
        (leak, "used outside the function, branch or loop that made it"),
        (endless, "replace recursion"),
    ],
)
def test_a_mistake_is_refused_while_tracing(function, message):
    with refused(message):
        trace(function).build(1.0)


def test_outside_a_trace():
    with refused("works only inside a function", StatusCode.FAILED_PRECONDITION):
        op.Tanh(1.0)
    with refused(r"call `\.on\(mesh\)"):
        trace(lambda x: x)(1.0)


def test_tracing_imports_neither_jax_nor_tensorflow():
    script = (
        "import sys, fnmesh.tracing as t; t.trace(lambda x: x + 1).build(1);"
        "print({'jax', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "value", [[np.float64(0.1)], [np.array([0.1]), np.array([0.2])], [[np.int64(1)]], []]
)
def test_a_list_of_numpy_values_gets_tensorflows_dtype(mesh, value):
    np.testing.assert_array_equal(trace(lambda x: x).on(mesh)(value), tf.constant(value).numpy(), strict=True)
