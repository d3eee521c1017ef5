"""The public contract of calls and variables."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.functions import fails, function, node, unary
from tests.traced import assert_matches_tensorflow, on, register

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/variable_add.pbtxt"
TASK = [f"/job:worker/replica:0/task:{task}" for task in range(2)]


def registered(mesh, body, *examples):
    return mesh.register(fnmesh.trace(body).build(*examples).library)


def test_a_function_spans_two_workers_and_its_variable_keeps_its_value(mesh):
    total = mesh.variable("total", np.float32(2), device="/job:worker/task:1")
    add = mesh.register(EXAMPLE)
    assert add(np.float32(1), total) == [9]
    assert mesh.call("variable_add", 1, mesh.variables["total"]) == [12]
    assert mesh.submit("variable_add", 1, total).result() == [15]
    assert (total.read(), total.device) == (5, f"{TASK[1]}/device:CPU:0")
    assert [(worker.name, worker.alive, worker.devices) for worker in mesh.workers()] == [
        (name, True, (f"{name}/device:CPU:0",)) for name in TASK
    ]


def test_a_plan_prints_and_draws_itself(mesh):
    plan = mesh.register(EXAMPLE).explain(1, mesh.variable("total", 2.0, "/task:1"))
    assert {each.op: each.device for each in plan.nodes}["Mul"].startswith(TASK[0])
    assert [(each.source[-14], each.destination[-14]) for each in plan.transfers] == [("1", "0")]
    assert "its resource lives here" in str(plan)
    assert "1 tensor" in ElementTree.fromstring(plan.draw()).itertext()


def test_names_stay_text_in_a_plan(mesh):
    name = "[bold]<script>&"
    plan = mesh.register(function("f", node(name, "Neg", "x"), result=f"{name}:y:0")).explain()
    assert name in str(plan)
    assert f"Neg {name}" in ElementTree.fromstring(plan.draw()).itertext()


def test_the_life_of_a_variable(mesh):
    old = mesh.variable("v", [1, 2])
    assert (old.dtype, old.shape, list(mesh.variables)) == (np.int32, (2,), ["v"])
    with fails("ALREADY_EXISTS"):
        mesh.variable("v", 1.0)
    old.assign([3, 4])
    for wrong in ([1, 2, 3], np.float32([1, 2]), [0.5, 1]):
        with fails("INVALID_ARGUMENT"):
            old.assign(wrong)
    assert old.read().tolist() == [3, 4]
    old.delete()
    new = mesh.variable("v", np.array([b"a\0", b""], object))
    for use in (old.read, old.delete, lambda: old.assign([1, 2])):
        with fails("NOT_FOUND", "was deleted"):
            use()
    assert new.read().tolist() == [b"a\0", b""]


def test_a_new_variable_goes_to_the_worker_with_the_most_room(mesh):
    before = mesh.workers()[0].memory_used
    large = mesh.variable("large", np.zeros(64 << 20, np.uint8), "/task:0")
    assert mesh.workers()[0].memory_used == before + (64 << 20)
    assert mesh.variable("small", 1).device.startswith(TASK[1])
    large.delete()
    assert mesh.workers()[0].memory_used == before


def test_one_variable_passed_twice_is_one_variable(mesh):
    a, b = mesh.variable("a", 1.0, "/task:0"), mesh.variable("b", 1.0, "/task:1")
    bump = registered(mesh, lambda first, second: (first.assign_add(1.0), second.read())[1], a, b)
    assert [bump(a, b), bump(b, b)] == [[1], [2]]


def test_large_tensors_go_up_across_and_down(mesh):
    def relay(x):
        with fnmesh.device("/task:1"):
            x = x + 1
        with fnmesh.device("/task:0"):
            return x * 2

    x = np.arange(3_000_000, dtype=np.int64).reshape(1000, -1).T
    future = registered(mesh, relay, x).submit(sent := x.copy(order="C"))
    sent[...] = 0
    np.testing.assert_array_equal(future.result()[0], (x + 1) * 2)


def test_a_variable_keeps_its_value_when_the_shared_memory_that_brought_it_is_used_again(shared_mesh):
    variables = [shared_mesh.variable(f"large{i}", np.full(1 << 20, i), "/task:0") for i in range(20)]
    for i, variable in enumerate(variables):
        assert (variable.read() == i).all()
        variable.delete()


def test_loops_and_branches_across_workers_match_tensorflow(mesh):
    a, b = tf.Variable(np.eye(3, dtype=np.float32) * 0.5), tf.Variable(np.ones((3, 3), np.float32))

    def f(x, n):
        for i in tf.range(n):
            with on(0):
                x = tf.tanh(x @ a)
            if i % 2 == 0:
                with on(1):
                    b.assign_add(0.1 * tf.transpose(x) @ x)
            x = tf.switch_case(i, [lambda x=x: x @ b, lambda x=x: x - 1])
        return x, tf.cast(n, tf.int64) * 2**40

    assert_matches_tensorflow(
        mesh, f, *((np.ones((rows, 3), np.float32), n) for rows, n in ((2, 5), (1, 0), (0, 3)))
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "takes 3 arguments"),
        ([np.zeros(2), 0], r"argument 0 \(x\) must be float32, but is float64"),
        ([[1, 2, 3], 0], r"must have shape \[2\], but has \[3\]"),
        ([[1, 2], 0.5], "must be int32, but holds floats"),
        ([[1, 2], 2], r"indices = 2 is not in \[0, 2\)"),
        ([[1, 2], -1], r"indices = -1 is not in \[0, 2\)"),
    ],
)
def test_bad_input_changes_nothing(mesh, args, message):
    variable = tf.Variable([0.0, 0.0])

    def f(x, index):
        variable.assign_add(x)
        with on(1):
            return tf.gather(variable * 2, index)

    ours, (remote,), _ = register(mesh, f, tf.TensorSpec([2]), tf.TensorSpec([], tf.int32))
    with fails("INVALID_ARGUMENT", message) as raised:
        ours(*args, remote)
    assert raised.value.function == ours.name
    if "indices" in message:
        assert (raised.value.node, raised.value.worker) == ("GatherV2", TASK[1])
    assert ours([1, 2], 1, remote) == [4]


def test_an_assertion_on_one_worker_comes_before_its_consequence_on_another(mesh):
    def f(x):
        with on(1):
            tf.debugging.assert_positive(x, message="x must be positive")
        with on(0):
            return tf.debugging.check_numerics(tf.math.log(x), "log")

    ours, _, _ = register(mesh, f, tf.TensorSpec([]))
    for _ in range(10):
        with fails("INVALID_ARGUMENT", "x must be positive"):
            ours(-1)


def test_unknown_devices_and_names(mesh):
    with fails("INVALID_ARGUMENT", "no device matches '/task:5'"):
        mesh.variable("v", 1, "/task:5")
    with fails("INVALID_ARGUMENT", "no device matches"):
        mesh.register(unary("f", device="/job:chief"))(1)
    with fails("NOT_FOUND", "no function is named 'g'"):
        mesh.call("g")
    assert dict(mesh.variables) == {}


def test_concurrent_transfers_keep_the_sum_and_lose_no_update(mesh):
    a, b = mesh.variable("a", np.int64(10_000), "/task:0"), mesh.variable("b", np.int64(0), "/task:1")

    def transfer(source, target, is_allowed):
        source.assign(source - 1)
        target.assign(target + 1)
        with fnmesh.device("/task:0"):
            fnmesh.op.Assert(is_allowed, [target.read()])

    move, total = registered(mesh, transfer, a, b, True), registered(mesh, lambda x, y: x + y, a, b)

    def work(_):
        sums = set()
        for step in range(250):
            move(a, b, True)
            sums.add(total(a, b)[0].item())
            if step % 25 == 0:
                with fails("INVALID_ARGUMENT"):
                    move(a, b, False)
        return sums

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{10_000}] * 4
    assert (a.read(), b.read()) == (9000, 1000)


def test_calls_take_effect_in_the_order_of_their_submission(mesh):
    digits = mesh.variable("digits", np.int64(0))
    append = registered(mesh, lambda v, digit: v.assign(v * 10 + digit), digits, np.int64(0))
    for digit in range(1, 10):
        append.submit(digits, digit)
    assert digits.read() == 123456789


def test_the_asyncio_client(mesh):
    async def use():
        async with fnmesh.aio.connect(mesh.address, namespace=mesh.namespace) as client:
            total = await client.variable("total", np.float32(0), "/task:1")
            add = await client.register(EXAMPLE)
            results = await asyncio.gather(*(add(1, total) for _ in range(20)))
            assert [result[0] for result in results] == list(range(3, 61, 3))
            with fails("INVALID_ARGUMENT"):
                await client.call("variable_add", "text", total)
            await total.assign(5)
            assert await (await client.variables)["total"].read() == 5
            assert len((await add.explain(1, total)).transfers) == 1
            assert await client.run_op("Neg", 2) == [-2]
            await total.delete()
        other = await fnmesh.aio.connect(mesh.address)
        assert len(await other.workers()) == 2
        await other.close()

    asyncio.run(use())


def test_single_ops_run_by_name(mesh):
    matrix = np.float64([[1, 2], [3, 4]])
    np.testing.assert_array_equal(mesh.run_op("MatMul", matrix, [[1], [1]], transpose_a=True)[0], [[4], [6]])
    assert mesh.run_op("ConcatV2", [[1], [2, 3]], 0)[0].tolist() == [1, 2, 3]
    variable = mesh.variable("v", matrix, "/task:0")
    mesh.run_op("AssignAddVariableOp", variable, [[1, 1], [1, 1]])
    assert mesh.run_op("ResourceGather", variable, 1)[0].tolist() == [4, 5]
    assert mesh.run_op("Neg", 1, device="/task:1", keep=True)[0].device.startswith(TASK[1])
    with fails("NOT_FOUND"):
        mesh.run_op("Frobnicate", 1)
    with fails("UNIMPLEMENTED", "ReadFile"):
        mesh.run_op("ReadFile", "a file")
    assert len(mesh.functions) == 0


def test_dlpack_goes_both_ways(mesh):
    class OnlyDLPack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    negate = mesh.register(unary("negate"))
    for size in (3, 1 << 20):
        for given in (OnlyDLPack(jnp.ones(size, np.float32)), OnlyDLPack(tf.ones(size)), tf.ones(size)):
            (result,) = negate(given)
            assert (result == -1).all()
        in_jax, in_tensorflow = (
            jnp.from_dlpack(result),
            tf.experimental.dlpack.from_dlpack(result.__dlpack__()),
        )
        result[0] = 5
        assert (in_jax[0], tf.reduce_max(in_tensorflow)) == (5, 5)


def test_the_client_imports_no_framework():
    code = "import sys, fnmesh; print([name for name in ('jax', 'ray', 'tensorflow') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
