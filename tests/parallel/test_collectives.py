"""fnmesh's own collectives, on packed tensors and inside traces."""

import numpy as np
import pytest

import fnmesh
from fnmesh_graph.building import set_attr
from tests.parallel.support import fails, values


@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "min", "max"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2,), (5, 2)])
def test_all_reduce(trio, reduction, shape):
    parts = np.random.default_rng(0).normal(size=(3, *shape))
    first, *others = fnmesh.all_reduce(trio.pack(parts), reduction).read()
    np.testing.assert_allclose(first, getattr(np, reduction)(parts, axis=0), strict=True)
    assert all(other.tobytes() == first.tobytes() for other in others)


def test_a_mean_of_integers_truncates(pair):
    assert values(fnmesh.all_reduce(pair.pack([[1, -1], [2, -2]]), "mean")) == [[1, -1]] * 2


def test_all_reduce_between_compiled_stages(pair):
    @fnmesh.trace
    def step(x):
        return fnmesh.op.Tanh(fnmesh.all_reduce(fnmesh.op.Tanh(x @ x), "mean")) @ x

    parts = np.random.default_rng(0).normal(size=(2, 301, 301))
    mean = np.tanh(np.tanh(parts @ parts).mean(axis=0))
    np.testing.assert_allclose(pair.call(step, pair.pack(parts)).read(), mean @ parts, atol=1e-9)
    with fails("disagree on the shape"):
        pair.call(step, pair.pack([parts[0], parts[1, :300, :300]]))


def test_all_gather_keeps_the_order_of_the_components(trio):
    assert (
        values(fnmesh.all_gather(trio.pack([[b"a"], [b"b", b"c"], [b"d"]]))) == [[b"a", b"b", b"c", b"d"]] * 3
    )


@pytest.mark.parametrize("root", range(3))
def test_broadcast(trio, root):
    parts = [[1], [2, 3], [4]]
    assert values(fnmesh.broadcast(trio.pack(parts), root)) == [parts[root]] * 3


def test_outside_a_parallel_device_a_collective_has_one_member(mesh):
    @fnmesh.trace
    def step(x):
        return fnmesh.broadcast(fnmesh.all_gather(fnmesh.all_reduce(fnmesh.all_reduce(x), "mean")))

    assert step.on(mesh)([1.0, 2.0]).tolist() == [1, 2]


def test_collectives_in_nested_loops_and_branches(trio):
    @fnmesh.trace
    def mix(x):
        return x + fnmesh.all_reduce(x, "mean")

    @fnmesh.trace
    def run(x, steps, calls):
        def body(i, x):
            calls.assign_add(1)
            x = fnmesh.cond(i % 2 == 0, lambda: mix(mix(x)), lambda: x - fnmesh.broadcast(x, 2))
            return i + 1, fnmesh.while_loop(lambda x: fnmesh.all_reduce(x, "max") > 4, lambda x: x / 2, x)

        return fnmesh.while_loop(lambda i, _: i < steps, body, (0, x))[1]

    want = np.array([7.0, 2.0, 1.0])
    start = trio.pack(want)
    for i in range(41):
        want = want - want[2] if i % 2 else want + 3 * want.mean()
        while want.max() > 4:
            want = want / 2
    calls = trio.variable("calls", np.int32(0))
    np.testing.assert_allclose(trio.call(run, start, 41, calls).read(), want)
    assert values(calls) == [41] * 3


def test_a_collective_in_a_call_that_is_not_inlined(mesh, pair):
    inner = fnmesh.trace(lambda x: fnmesh.all_reduce(x + 1))
    library = fnmesh.trace(lambda x: inner(x) * x).build(1).library
    set_attr(library.function[0], "_noinline", True)
    assert values(pair.call(mesh.register(library), pair.pack([1, 2]))[0]) == [5, 10]


def test_a_loop_with_a_collective_can_read_a_shared_variable_but_not_write_it(mesh, pair):
    shared = mesh.variable("shared", np.int32(3))

    def run(body):
        return values(pair.call(fnmesh.trace(lambda x: fnmesh.while_loop(lambda x: x < 50, body, x)), 1))

    assert run(lambda x: fnmesh.all_reduce(x * shared)) == [216, 216]
    with fails("write no shared variable"):
        run(lambda x: shared.assign_add(x) or fnmesh.all_reduce(x))


@pytest.mark.parametrize("steps", [[0, 1], [3, 2]])
def test_components_that_disagree_on_a_loop_fail(pair, steps):
    @fnmesh.trace
    def run(steps):
        return fnmesh.while_loop(lambda i, _: i < steps, lambda i, x: (i + 1, fnmesh.all_reduce(x)), (0, 1))[
            1
        ]

    with fails("disagree on the condition of a loop"):
        pair.call(run, pair.pack(steps))
    assert values(pair.call(run, pair.pack([3, 3]))) == [8, 8]


def test_components_that_disagree_on_a_branch_fail(pair):
    @fnmesh.trace
    def run(x):
        return fnmesh.cond(x > 0, lambda: fnmesh.all_reduce(x), lambda: x)

    with fails("disagree on the choice of a branch"):
        pair.call(run, pair.pack([1, -1]))
    assert values(pair.call(run, pair.pack([1, 2]))) == [3, 3]
    assert values(pair.call(run, pair.pack([-1, -2]))) == [-1, -2]


@pytest.mark.parametrize("shapes", [[(2,), (4,)], [(2, 3), (3, 2)], [(1,), ()]])
def test_all_reduce_needs_one_shape(pair, shapes):
    with fails("disagree on the shape"):
        fnmesh.all_reduce(pair.pack([np.ones(shape) for shape in shapes]))


def test_misuse(pair):
    with fails("needs a packed tensor"):
        fnmesh.all_reduce(np.ones(2))
    with fails("not a reduction"):
        fnmesh.all_reduce(pair.replicate(1), "median")
    with fails("needs numbers"):
        fnmesh.all_reduce(pair.replicate(b"a"))
    with fails("must be below 2"):
        fnmesh.broadcast(pair.replicate(1), 2)
