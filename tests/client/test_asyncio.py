"""The asyncio client does all that the blocking one does, on its own event loop."""

import asyncio
import json
import threading

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.functions import fails, unary
from tests.models import exports


def use(mesh, scenario):
    async def run():
        async with fnmesh.aio.connect(mesh.address, namespace=mesh.namespace) as client:
            await scenario(client)

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["Mesh", "Function", "Model", "Signature", "ParallelDevice"])
def test_it_has_every_method_of_the_blocking_client(kind):
    wanted = {name for name in dir(getattr(fnmesh, kind)) if not name.startswith("_")}
    assert wanted - set(dir(getattr(fnmesh.aio, kind))) <= {"blocking", "scope"}  # which its objects have


def test_calls_need_no_thread_of_the_client(mesh):
    async def scenario(client):
        before = {thread for thread in threading.enumerate() if thread.name.startswith("fnmesh-stream")}
        large = np.arange(1 << 20)
        variable = await client.variable("v", large, shards=2)
        np.testing.assert_array_equal(await variable.read(), large)
        await variable.assign_rows([1], -1)
        assert (await variable.read_rows([0, 1])).tolist() == [0, -1]
        assert {
            thread for thread in threading.enumerate() if thread.name.startswith("fnmesh-stream")
        } <= before

    use(mesh, scenario)


def test_snapshots_profiles_and_watches(mesh, tmp_path):
    async def scenario(client):
        variable, negate = await client.variable("v", [1, 2]), await client.register(unary("negate"))
        assert [(name, rows.tolist()) async for name, _, rows in client.snapshot([variable])] == [
            ("v", [1, 2])
        ]
        await variable.delete()
        with fails("NOT_FOUND"):
            await anext(client.snapshot([variable]))
        async with client.profile(tmp_path / "trace.json"):
            assert await negate.submit(1) == [-1]
        assert "negate" in {
            event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        }
        assert "Neg" in await negate.debug_string()
        assert await (await negate.value_and_grad())(2) == ([-2], [-1])
        removed = asyncio.Queue()
        await negate.on_removed(removed.put)
        await negate.remove()
        assert await asyncio.wait_for(removed.get(), 60) is negate

    use(mesh, scenario)


def test_parallel_devices_traced_functions_and_remote_tensors(mesh):
    @fnmesh.trace
    def total(x):
        return {"sum": fnmesh.all_reduce(x)}

    async def scenario(client):
        device = await client.parallel(["/task:0", "/task:1"])
        packed = await device.pack([np.float32(1), np.float32(2)])
        assert await (await device.call(total, packed))["sum"].read() == [3, 3]
        assert await (await device.submit(total, packed))["sum"].read() == [3, 3]
        variable = await device.variable("v", packed)
        await variable.assign(await fnmesh.broadcast(variable, root=1))
        assert await variable.read() == [2, 2]
        await variable.delete()
        assert await fnmesh.trace(lambda x: x * 2.0).on(client)(np.float32(4)) == 8
        (kept,) = await client.run_op("Neg", 5, keep=True)
        assert (await client.read(kept), kept.read(), "v/0" in client.variables) == (-5, -5, False)
        target = await client.variable("target", 0)
        await target.assign(kept)
        assert await target.read() == -5

    use(mesh, scenario)


def test_models_checkpoints_and_tensorflow_functions(mesh, tmp_path):
    folder, count = exports.affine(tmp_path / "doubler", 2), tf.Variable(0)

    async def scenario(client):
        model = await client.load(folder)
        with fails("ALREADY_EXISTS"):
            await client.load(folder)
        assert (await model.signatures["serving_default"](x=np.float32([[1, 2, 3]])))["y"][0, 0] == 3
        await model.unload()
        step = client.function(lambda: count.assign_add(1))
        assert await step() == 1
        await client.save(tmp_path / "saved")
        assert await step() == 2
        await client.restore(tmp_path / "saved")
        await step.pull()
        assert (count.numpy(), await client.models) == (1, {})

    use(mesh, scenario)


def test_a_mesh_outlives_an_event_loop_and_closing_it_fails_its_calls(mesh):
    client = fnmesh.aio.connect(mesh.address, namespace=mesh.namespace)

    @fnmesh.trace
    def spin(x):
        return fnmesh.while_loop(lambda x: x > -2.0, lambda x: (fnmesh.op.Sin(x),), (x,))

    async def negate():
        return await (await client).run_op("Neg", 1)

    async def close_during_a_call():
        call = asyncio.create_task(spin.on(client)(np.float32(1)))
        await asyncio.sleep(1)
        await client.close()
        with fails("CANCELLED", "closed"):
            await call
        with fails("FAILED_PRECONDITION", "closed"):
            await client.workers()

    assert asyncio.run(negate()) == asyncio.run(negate()) == [-1]
    asyncio.run(close_during_a_call())
