import time

import numpy as np

import fnmesh
from tests.functions import fails, function, node, unary

SIZE = 1 << 18


def held(mesh):
    return sum(worker.memory_used for worker in mesh.workers())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_results_stay_where_they_were_made_and_feed_later_calls(mesh):
    negate, double = (
        mesh.register(unary("negate", device="/task:1")),
        mesh.register(function("double", node("n", "AddV2", "x", "y"), args="xy", result="n:z:0")),
    )
    (kept,) = negate(np.float32([1, 2]), keep=True)
    assert (kept.dtype, kept.shape, kept.device) == (
        np.float32,
        (2,),
        "/job:worker/replica:0/task:1/device:CPU:0",
    )
    assert double.explain(kept, kept).transfers == ()
    (twice,) = double(kept, kept, keep=True)
    assert (np.asarray(twice).tolist(), double(twice, 1)[0].tolist()) == ([-2, -4], [-1, -3])
    assert len(mesh.variables) == 0


def test_a_variable_is_no_value_to_assign(mesh):
    variable = mesh.variable("v", np.ones(4, np.float32))
    with fails("INVALID_ARGUMENT", "not a variable; read it first"):
        variable.assign(variable)


def test_a_remote_argument_is_checked_like_any_other(mesh):
    (integer,) = mesh.run_op("Neg", 1, keep=True)
    with fails("INVALID_ARGUMENT", "must be float32, but is int32"):
        mesh.register(unary("negate"))(integer)
    integer.free()
    with fails("NOT_FOUND", "remote tensor"):
        integer.read()


def test_a_tensor_that_is_freed_lasts_for_the_calls_that_were_submitted(mesh):
    negate, before = mesh.register(unary("negate")), held(mesh)
    for _ in range(20):
        (kept,) = mesh.run_op("Fill", [1024], np.float32(1), keep=True)
        future = negate.submit(kept)
        kept.free()
        assert (future.result()[0] == -1).all()
    wait_until(lambda: held(mesh) <= before)


def test_a_tensor_is_freed_when_it_is_dropped_or_its_client_goes_away(mesh):
    before = held(mesh)
    dropped = mesh.run_op("Fill", [SIZE], np.int8(1), keep=True)
    other = fnmesh.connect(mesh.address, namespace=mesh.namespace)
    orphan = other.run_op("Fill", [2 * SIZE], np.int8(1), keep=True)
    assert held(mesh) > before + 2 * SIZE
    del dropped
    wait_until(lambda: held(mesh) <= before + 2 * SIZE)
    assert orphan[0].read().all()
    other.close()
    wait_until(lambda: held(mesh) <= before)
