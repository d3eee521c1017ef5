"""Packing, and running ops and functions on every component."""

import numpy as np
import pytest
from grpc import StatusCode

import fnmesh
from fnmesh import op
from tests.parallel.support import fails, values


def test_packed_tensors_live_on_their_devices(trio):
    packed = trio.pack([np.float64(1), 2, 3])
    assert (packed.dtype, packed.shape, values(packed)) == (np.float64, (), [1, 2, 3])
    assert tuple(part.device for part in trio.unpack(packed)) == trio.devices


def test_pack_moves_only_the_remote_tensors_that_are_elsewhere(pair):
    first, second = pair.unpack(pair.pack([b"a", b"b"]))
    assert pair.unpack(pair.pack([first, second])) == [first, second]
    swapped = pair.pack([second, first])
    assert values(swapped) == [b"b", b"a"]
    assert tuple(part.device for part in swapped.components) == pair.devices


def test_an_op_runs_on_each_component_with_constants_replicated(trio):
    x = trio.pack([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    (product,) = trio.run_op("Mul", x, 2)
    assert values(product) == [[2, 4], [6, 8], [10, 12]]
    (joined,) = trio.submit_op("ConcatV2", [x, product], 0).result()
    assert values(joined)[2] == [5, 6, 10, 12]
    assert tuple(part.device for part in joined.components) == trio.devices


def test_components_draw_their_own_random_numbers(trio):
    (drawn,) = trio.run_op("RandomUniform", [4], dtype=np.float64)
    assert len({tuple(row) for row in values(drawn)}) == 3


def test_a_traced_function_keeps_its_structure_and_registers_once(mesh, pair, trio):
    @fnmesh.trace
    def step(x, total):
        total.assign_add(x)
        return {"total": total.read(), "same": (x,), "constant": 7}

    for device in (pair, trio):
        count = len(device.devices)
        total = device.variable(f"total{count}", np.int32(10))
        device.call(step, device.pack(range(count)), total)
        result = device.submit(step, device.pack(range(count)), total).result()
        assert values(result["total"]) == values(total) == [10, 12, 14][:count]
        assert values(result["same"][0]) == [0, 1, 2][:count]
        assert tuple(part.device for part in result["constant"].components) == device.devices
    assert len(mesh.functions) == 1


def test_components_take_their_own_paths_and_send_nothing(mesh, pair):
    @fnmesh.trace
    def collatz_steps(start):
        def body(n, steps):
            return fnmesh.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return fnmesh.cond(
            start > 1, lambda: fnmesh.while_loop(lambda n, _: n != 1, body, (start, 0))[1], lambda: start
        )

    registered = mesh.register(collatz_steps.build(1).library)
    starts = pair.pack([-4, 27])
    assert values(pair.call(registered, starts)[0]) == [-4, 111]
    assert pair.explain(registered, starts).transfers == ()


def test_a_registered_function_can_be_called_in_a_trace(mesh, pair):
    scale = pair.variable("scale", pair.pack([2.0, 3.0]))
    scaled = mesh.register(fnmesh.trace(lambda x, by, v: x * by * v).build(1.0, 1.0, scale).library)
    result = fnmesh.trace(lambda x: scaled(x, 10, scale)[0] + 1).on(pair)(pair.pack([1.0, 2.0]))
    assert values(result) == [21, 61]


def test_components_share_a_plain_variable(mesh, trio):
    total = mesh.variable("total", np.int32(0))
    trio.call(fnmesh.trace(lambda x: total.assign_add(x)), trio.pack([1, 10, 100]))
    assert total.read() == 111


def test_shapes_may_differ(pair):
    assert pair.pack([np.ones((2, 3)), np.ones((4, 3))]).shape == (None, 3)
    ragged = pair.pack([np.ones(2), np.ones((1, 3))])
    assert values(pair.run_op("Size", ragged)[0]) == [2, 3]
    with fails("differ in rank", StatusCode.UNIMPLEMENTED):
        _ = ragged.shape


def test_devices_nest(mesh, pair):
    outer = mesh.parallel([pair, "/task:1"])
    (tripled,) = outer.run_op("Mul", outer.pack([pair.pack([1, 2]), 3]), 3)
    inner, last = outer.unpack(tripled)
    assert (values(pair.run_op("Neg", inner)[0]), last.read()) == ([-3, -6], 9)
    assert values(fnmesh.all_reduce(tripled)) == [18] * 3
    with fails("nested", StatusCode.UNIMPLEMENTED):
        outer.pack([1, 2])


def test_misuse_has_tensorflows_codes(mesh, pair, trio):
    packed = pair.pack([1.0, 2.0])
    with fails("list of 2"):
        pair.pack([1.0])
    with fails("unpack it first"):
        pair.pack([packed, packed])
    with fails("packed on this device"):
        pair.unpack(np.ones(2))
    with fails("pack or replicate"):
        pair.run_op("AddV2", packed, np.ones(2, np.float32))
    with fails("cannot be used on"):
        trio.run_op("Neg", packed)
    with fails("no device matches"):
        mesh.parallel(["/task:0", "/task:9"])
    with fails("one or more"):
        mesh.parallel([])
    with fails("takes 1 arguments"):
        pair.call(mesh.register(fnmesh.trace(lambda x: x).build(1.0).library), packed, packed)
    with fails("one dtype", StatusCode.INTERNAL):
        pair.pack([np.float32(1), np.int32(1)])
    with fails("not on its parallel device", StatusCode.INTERNAL):
        mesh.run_op("Neg", packed)
    with fails("copied off", StatusCode.UNIMPLEMENTED):
        np.asarray(packed)


def test_an_error_in_one_component_undoes_the_others_inside_a_collective(pair):
    @fnmesh.trace
    def step(divisor, total):
        total.assign_add(1)
        total.assign_add(fnmesh.all_reduce(12 // divisor))

    total = pair.variable("total", np.int32(0))
    with fails("division by zero") as raised:
        pair.call(step, pair.pack([3, 0]), total)
    assert raised.value.worker.endswith("task:1")
    pair.call(step, pair.pack([3, 4]), total)
    assert values(total) == [8, 8]


def test_a_cancel_stops_a_component_that_waits_in_a_collective(mesh, pair):
    @fnmesh.trace
    def step(spins, total):
        total.assign_add(1)
        count = fnmesh.while_loop(lambda n: op.LogicalAnd(spins, n >= 0), lambda n: n + 1, np.int64(0))
        return fnmesh.all_reduce(count)

    total = pair.variable("total", np.int32(0))
    spins = pair.pack([False, True])
    with fails(None, StatusCode.DEADLINE_EXCEEDED):
        pair.call(step, spins, total, timeout=0.5)
    running = pair.submit(step, spins, total)
    with pytest.raises(TimeoutError):
        running.result(0.2)
    assert running.cancel()
    pair.call(step, pair.replicate(False), total)
    assert values(total) == [1, 1]
