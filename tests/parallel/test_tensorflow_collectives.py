"""TensorFlow's collective ops, as TensorFlow traces them."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import collective_ops

from tests.parallel.support import fails, values
from tests.traced import on, register

VECTOR, SCALAR = tf.TensorSpec([3], tf.float32), tf.TensorSpec([], tf.int32)
A, B = np.float32([1, 5, -3]), np.float32([4, 2, -6])


def reduce(x, instance=1, size=2, **options):
    return collective_ops.all_reduce_v2(x, size, 7, instance, **options)


def on_both(mesh, member):
    """One function that holds both members, the one of higher rank first."""

    def both(a, b):
        with on(1):
            second = member(b, 1)
        with on(0):
            return member(a, 0), second

    function, captured, _ = register(mesh, both, VECTOR, VECTOR)
    return [result.tolist() for result in function(A, B, *captured)]


def on_device(pair, member):
    function, _, _ = register(pair.mesh, lambda x: member(x, None), VECTOR)
    return values(pair.call(function, pair.pack([A, B]))[0])


@pytest.fixture(params=["one function", "parallel device"])
def run(request, mesh, pair):
    return lambda member: (
        on_both(mesh, member) if request.param == "one function" else on_device(pair, member)
    )


@pytest.mark.parametrize("reducer", [collective_ops.all_reduce, collective_ops.all_reduce_v2])
@pytest.mark.parametrize(
    ("merge_op", "final_op", "want"),
    [
        ("Add", "Id", A + B),
        ("Add", "Div", (A + B) / 2),
        ("Mul", "Id", A * B),
        ("Min", "Id", np.minimum(A, B)),
        ("Max", "Div", np.maximum(A, B) / 2),
    ],
)
def test_reduce(run, reducer, merge_op, final_op, want):
    assert run(lambda x, _: reducer(x, 2, 7, 1, merge_op, final_op)) == [want.tolist()] * 2


@pytest.mark.parametrize("gather", [collective_ops.all_gather, collective_ops.all_gather_v2])
def test_gather_ranks_members_by_device(run, gather):
    assert run(lambda x, _: gather(x, 2, 7, 1)) == [[*A, *B]] * 2


@pytest.mark.parametrize("version", [1, 2])
def test_broadcast(mesh, version):
    def member(x, task, shape):
        if version == 1:
            return (
                collective_ops.broadcast_send(x, [3], tf.float32, 2, 7, 1)
                if task
                else collective_ops.broadcast_recv(shape, tf.float32, 2, 7, 1)
            )
        return (
            collective_ops.broadcast_send_v2(x, 2, 7, 1)
            if task
            else collective_ops.broadcast_recv_v2(shape, tf.float32, 2, 7, 1)
        )

    assert on_both(mesh, lambda x, task: member(x, task, [3])) == [B.tolist()] * 2
    with fails("shape"):
        on_both(mesh, lambda x, task: member(x, task, [4]))


def test_members_match_by_key_before_order(mesh):
    def member(x, task):
        results = {key: reduce(x * key, key) for key in ([1, 10] if task else [10, 1])}
        return results[10] - results[1]

    assert on_both(mesh, member) == [(9 * (A + B)).tolist()] * 2


def test_a_key_that_is_used_twice_matches_by_order(run):
    assert run(lambda x, _: reduce(x * reduce(x))) == [((A + B) ** 2).tolist()] * 2


def test_a_member_whose_result_is_unused_still_takes_part(mesh):
    def member(x, task):
        total = reduce(x)
        return x if task else total

    assert on_both(mesh, member) == [(A + B).tolist(), B.tolist()]


def test_an_ordering_token_is_accepted(mesh):
    token = tf.Variable(0.0)
    assert (
        on_both(mesh, lambda x, _: reduce(x + token, ordering_token=token.handle)) == [(A + B).tolist()] * 2
    )


def test_the_members_loops_become_one(run):
    def member(x, _):
        key = tf.constant(3)

        def body(i, x):
            return i + 1, tf.cond(i > 0, lambda: x + reduce(x, key), lambda: 2 * x)

        return tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]

    assert run(member) == [(2 * x + 8 * (A + B)).tolist() for x in (A, B)]


def test_computed_keys_are_compared_when_they_run(mesh, pair):
    function, _, _ = register(mesh, lambda x, key, size: reduce(x, key, size), VECTOR, SCALAR, SCALAR)
    x = pair.pack([A, B])
    assert values(pair.call(function, x, 5, 2)[0]) == [(A + B).tolist()] * 2
    with fails("disagree on the instance_key"):
        pair.call(function, x, pair.pack([5, 6]), 2)
    with fails("disagree on the group_size"):
        pair.call(function, x, 5, 3)


def test_a_missing_member_fails(run):
    with fails("group_size 3, but this call has 2") as raised:
        run(lambda x, _: reduce(x, size=3))
    assert raised.value.node.startswith("CollectiveReduceV2")


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (lambda x, task: reduce(x, task), "this call has 1"),
        (lambda x, task: reduce(x, merge_op="Max" if task else "Add"), "differ"),
        (lambda x, task: reduce(reduce(x, task), 1 - task), "in a circle"),
        (lambda x, task: collective_ops.broadcast_send_v2(x, 2, 7, 1), "2 senders"),
        (lambda x, task: tf.cond(x[0] > 0, lambda: reduce(x), lambda: x) if task else reduce(x), "nest them"),
        (
            lambda x, task: tf.cond(x[0] > 0, *[lambda: reduce(x), lambda: x][:: 1 if task else -1]),
            "different branches",
        ),
    ],
)
def test_a_collective_that_could_not_finish_fails(mesh, member, message):
    with fails(message):
        on_both(mesh, member)
