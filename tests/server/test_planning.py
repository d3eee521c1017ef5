"""What a call does must not depend on what the coordinator has planned before."""

import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_server import limits
from tests.functions import caller, library, unary
from tests.server.functions import register
from tests.server.support import FIRST, SECOND, refused


def test_a_plan_follows_the_sizes_of_the_variables(mesh):
    def dot(a, b):
        return op.Sum(op.MatMul(a.read(), b.read()), [0, 1])

    def moved(rows, columns):
        a = mesh.variable(f"a{rows}", np.ones((rows, 100), np.float32), FIRST)
        b = mesh.variable(f"b{rows}", np.ones((100, columns), np.float32), SECOND)
        function = register(mesh, dot, a, b)
        assert function(a, b) == [rows * columns * 100]
        return sum(transfer.bytes for transfer in function.explain(a, b).transfers)

    assert (moved(1000, 2), moved(2, 1000)) == (800, 800)


def evict_every_plan(mesh):
    """Both with single ops, and with as many variants of a registered function."""
    negate = mesh.register(unary("evicting"))
    for serial in range(limits.MAX_GRAPHS + 10):
        mesh.run_op("LeakyRelu", 1.0, alpha=float(serial))
        negate(1, attrs={"unused": serial})


@pytest.mark.long
def test_a_caller_uses_the_newest_callee_whatever_was_planned_or_evicted(mesh):
    outer = mesh.register(library(unary("inner"), caller("middle", "inner"), caller("outer", "middle")))
    assert outer(3) == [-3]
    mesh.functions["inner"].remove()
    assert outer(3) == [-3]
    inner = mesh.register(unary("inner", "Square"))
    assert outer(3) == [9]
    inner.remove()
    evict_every_plan(mesh)
    assert outer(3) == [9]


def named(name, **options):
    return op.VarHandleOp(dtype=np.dtype(np.int64), shape=(), shared_name=name, **options)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_first_call_keeps_its_turn_for_the_variables_that_it_names(mesh, depth):
    def assign(value):
        op.AssignVariableOp(named("v", container="box"), value)

    def calling(inner):
        return lambda value: fnmesh.trace(inner)(value)

    for _ in range(depth):
        assign = calling(assign)
    variable = mesh.variable("box/v", np.int64(0))
    function = register(mesh, assign, np.int64(0))
    function.submit(5)
    assert variable.read() == 5


@pytest.mark.parametrize("name", ["a\2b", "v\x021", "\0result/0", "\0tensor/1", "a\nb", "x" * 2000])
@pytest.mark.parametrize("is_table", [False, True])
def test_a_function_cannot_name_a_resource_as_no_client_could(mesh, name, is_table):
    def write():
        if is_table:
            dtype = np.dtype(np.int64)
            table = op.MutableHashTableV2(shared_name=name, key_dtype=dtype, value_dtype=dtype)
            op.LookupTableInsertV2(table, np.int64([1]), np.int64([1]))
        else:
            op.AssignVariableOp(named(name), np.zeros((7, 2), np.int64))

    sharded = mesh.variable("v", np.ones((4, 2), np.int64), shards=2)
    with refused("INVALID_ARGUMENT", "name"):
        register(mesh, write)()
    assert list(mesh.variables) == ["v"]
    assert sharded.read().tolist() == [[1, 1]] * 4
