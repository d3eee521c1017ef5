"""Switch, Merge and frames, with TensorArrays and gradients, against a Session."""

import random

import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode

from fnmesh_graph.graph_defs import to_library
from fnmesh_protos.errors import Error
from tests.graph.graph_defs_oracle import Twins, building, lowered, ops_in, ours, ref_variable, v1


def nested_conds(x, n):
    def inner():
        return tf.cond(n > 2, lambda: (x * 2, n), lambda: (x, 7))

    return tf.cond(tf.reduce_sum(x) > 0, inner, lambda: (-x, n + 1))


def one_predicate_twice(x, n):
    big = n > 1
    first = tf.cond(big, lambda: tf.cond(big, lambda: x + 1, lambda: x + 2), lambda: x * 3)
    return [tf.cond(big, lambda: first * first, lambda: first - x)]


def cases(x, n):
    chosen = tf.switch_case(n, [lambda: x, lambda: x * 2, lambda: x - 1])
    return [chosen, tf.case([(n < 1, lambda: x), (n > 2, lambda: -x)], lambda: x * x, exclusive=True)]


def nested_loops(x, n):
    def outer(i, y):
        def inner(j, z):
            return j + 1, tf.cond(j > 0, lambda: z + x, lambda: z * 0.5)

        return i + 1, tf.while_loop(lambda j, z: j < i, inner, [0, y])[1]

    return tf.while_loop(lambda i, y: i < n, outer, (0, x), maximum_iterations=3)


def loop_in_a_branch(x, n):
    def loop():
        return tf.while_loop(
            lambda i, y: tf.cond(i > 1, lambda: i < n, lambda: i < 2), lambda i, y: (i + 1, x), [0, -x]
        )[1]

    return [tf.cond(n > 0, loop, lambda: x + 1)]


def growing(x, n):
    shapes = [tf.TensorShape([]), tf.TensorShape([None])]
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.concat([y, x], 0)), [0, x], shapes)


def scans(x, n):
    table = tf.map_fn(lambda a: tf.map_fn(lambda b: a * b, x), x)
    return [tf.scan(lambda total, row: total + row, table), tf.foldl(lambda a, b: a - b, x)]


def arrays(x, n):
    def step(i, array):
        return i + 1, tf.cond(i > 0, lambda: array.write(i, x[:i]), lambda: array.write(i, x))

    empty = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False, element_shape=[None])
    _, ragged = tf.while_loop(lambda i, _: i <= n, step, [0, empty])
    pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 2])
    sparse = tf.TensorArray(tf.float32, 5, element_shape=[], clear_after_read=False).scatter([4, 0, 2], x)
    return [ragged.concat(), ragged.size(), pieces.read(1), sparse.gather([2, 4]), sparse.stack()]


def cond_gradient(x, n):
    def inner():
        h = tf.tanh(x)
        return tf.cond(h[0] > 0, lambda: tf.exp(h) * h, lambda: h * 3)

    y = tf.cond(n > 1, inner, lambda: tf.sin(x * x))
    return [y, *tf.gradients(tf.reduce_sum(y * y), x)]


def loop_gradient(x, n):
    def step(i, y):
        y = tf.while_loop(lambda j, z: j < 2, lambda j, z: (j + 1, tf.tanh(z * x)), [0, y])[1]
        return i + 1, tf.cond(i > 0, lambda: y * y + x, lambda: tf.sin(y))

    y = tf.while_loop(lambda i, y: i < n, step, [0, x])[1]
    return [y, *tf.gradients(tf.reduce_sum(y * y), x)]


def gradient_of_a_loop_in_a_branch(x, n):
    big = n > 1

    def step(i, y):
        return i + 1, tf.cond(big, lambda: tf.sin(y * x), lambda: y * y)

    y = tf.cond(big, lambda: tf.while_loop(lambda i, y: i < n, step, [0, x])[1], lambda: x * 2)
    return [y, *tf.gradients(y, x)]


def compare(mesh, program, form):
    with building(modern=form != "v1") as graph:
        x, n = v1.placeholder(tf.float32, [3]), v1.placeholder(tf.int32, [])
        outputs = [tf.identity(output) for output in program(x, n)]
    graph_def = lowered(graph, outputs) if form == "lowered" else graph.as_graph_def()
    twins = Twins(mesh, graph, graph_def)
    for count, sign in [(0, 1), (1, -1), (2, -1), (4, 1)]:
        twins.check(outputs, {x: np.array([0.5, -0.25, 1.5]) * sign, n: count})
    return {node.op for node in graph_def.node}


@pytest.mark.parametrize("form", ["v1", "v2", "lowered"])
@pytest.mark.parametrize(
    "program",
    [
        nested_conds,
        one_predicate_twice,
        cases,
        nested_loops,
        loop_in_a_branch,
        growing,
        scans,
        arrays,
        cond_gradient,
        loop_gradient,
        gradient_of_a_loop_in_a_branch,
    ],
)
def test_matches_a_session(mesh, program, form):
    assert ("Merge" in compare(mesh, program, form)) == (form != "v2")


def random_program(seed):
    """Nested conds and loops whose parts use any value in scope."""
    rng = random.Random(seed)

    def value(pool, depth):
        a, b = rng.choice(pool), rng.choice(pool)
        kind = rng.choice(
            ["cond", "loop"]
            if depth == 3
            else ["cond", "loop", "math", "math"]
            if depth
            else ["math", "same", "constant"]
        )
        if kind == "cond":
            branch = lambda: [value(pool, depth - 1) for _ in range(2)]  # noqa: E731
            return tf.subtract(*tf.cond(a[0] > b[1], branch, branch))
        if kind == "loop":
            limit = rng.randrange(3)

            def body(i, y, z):
                return i + 1, value([*pool, y, z], depth - 1), rng.choice([*pool, y, z])

            return tf.add(*tf.while_loop(lambda i, y, z: i < limit, body, [0, a, b])[1:])
        if kind == "math":
            return tf.sin(a) + (value(pool, depth - 1) if depth else b) * 0.5
        return a if kind == "same" else tf.constant([rng.random() for _ in range(3)])

    def program(x, n):
        first = value([x, x * tf.cast(n, tf.float32) - 0.3], 3)
        return [first, value([x, first], 2)]

    return program


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(mesh, seed):
    assert "Merge" in compare(mesh, random_program(seed), "v1" if seed % 4 else "lowered")


def test_effects_happen_only_in_the_branch_and_iterations_that_run(mesh):
    with building() as graph:
        n = v1.placeholder(tf.int32, [])
        total, tests = ref_variable(0), ref_variable(0)

        def test(i):
            with tf.control_dependencies([v1.assign_add(tests, 1)]):
                return i < n

        def step(i):
            with tf.control_dependencies([tf.cond(i % 2 > 0, lambda: v1.assign_add(total, i).op, tf.no_op)]):
                return i + 1

        loop = tf.while_loop(test, step, [0])
        initialize = v1.global_variables_initializer()
    twins = Twins(mesh, graph)
    twins.check(targets=[initialize])
    twins.check([], {n: 6}, [tf.nest.flatten(loop)[0].op])
    assert twins.check([total, tests]) == [9, 7]


def test_a_guarded_assertion_fails_before_what_it_guards(mesh):
    with building() as graph:
        i = v1.placeholder(tf.int32, [])
        with tf.control_dependencies([tf.Assert(i < 2, ["too large:", tf.cast(i, tf.float32)])]):
            y = tf.gather([1.0, 2.0], i)
    twins = Twins(mesh, graph)
    twins.check([y], {i: 1})
    assert "If" in ops_in(twins.library)
    with pytest.raises(Error, match="too large"):
        twins.function([i], [y])(np.int32(5))


def test_a_body_may_use_what_the_condition_computed(mesh):
    with building() as graph:
        x, seen = v1.placeholder(tf.float32, []), []

        def test(y):
            seen.append(y * y + 1)
            return seen[0] < 1000

        y = v1.while_loop(test, lambda y: seen[0] - y, [x])
    Twins(mesh, graph).check([y], {x: 2})


def test_a_merge_of_several_levels_tells_which_input_it_took(mesh):
    with building() as graph:
        p, q = v1.placeholder(tf.bool, []), v1.placeholder(tf.bool, [])
        no, yes = tf.raw_ops.Switch(data=1.0, pred=p)
        low, high = tf.raw_ops.Switch(data=yes + 1, pred=q)
        outputs = list(tf.raw_ops.Merge(inputs=[high * 5, no, low]))
    twins = Twins(mesh, graph)
    for first, second in np.ndindex(2, 2):
        twins.check(outputs, {p: first, q: second})


def test_stacking_an_array_needs_no_gather():
    with building() as graph:
        x = v1.placeholder(tf.float32, [None], name="x")
        outputs = [tf.map_fn(tf.sin, x).name, tf.map_fn(tf.sin, tf.constant([1.0, 2.0])).name]
    assert ops_in(to_library(ours(graph), "f", ["x"], outputs)).count("TensorListStack") == 2


def fetch_from_a_branch(x):
    return tf.raw_ops.Switch(data=x, pred=x[0] > 0)[1] + 1


def fetch_from_a_loop(x):
    seen = []
    tf.while_loop(lambda y: y[0] < 9, lambda y: seen.append(y * 2) or seen, [x])
    return seen[0]


def racing_merge(x):
    return tf.raw_ops.Merge(inputs=[fetch_from_a_branch(x), x])[0]


def array_gradient(x):
    return tf.gradients(tf.map_fn(tf.sin, x), x)[0]


def dropped_write(x):
    array = tf.TensorArray(tf.float32, 1)
    with tf.control_dependencies([array.write(0, x).flow]):
        return array.read(0)


@pytest.mark.parametrize(
    ("program", "code", "message"),
    [
        (fetch_from_a_branch, StatusCode.INVALID_ARGUMENT, "inside a branch"),
        (fetch_from_a_loop, StatusCode.INVALID_ARGUMENT, "inside a loop"),
        (racing_merge, StatusCode.UNIMPLEMENTED, "more than one input"),
        (array_gradient, StatusCode.UNIMPLEMENTED, "gradients through"),
        (dropped_write, StatusCode.UNIMPLEMENTED, "never used"),
    ],
)
def test_refusals(program, code, message):
    with building() as graph:
        y = program(v1.placeholder(tf.float32, [3], name="x"))
    with pytest.raises(Error, match=message) as caught:
        to_library(ours(graph), "f", ["x"], [y.name])
    assert caught.value.code == code
