"""What a worker claims, reports and keeps, seen from the coordinator's end of the link."""

import asyncio

import numpy as np

import fnmesh
from fnmesh_protos.transport import link_versions
from fnmesh_worker.profile import MAX_SPANS, Profile
from tests.devices.lone import DEVICE, NAME, lone_worker
from tests.devices.support import probe, probed_mesh

MATRIX = np.eye(256, dtype=np.float32) * 2  # large enough to be compiled
PEER = "/job:worker/replica:0/task:1"


def test_a_cpu_worker_takes_no_gpu_whatever_its_environment_says():
    environment = {"CUDA_VISIBLE_DEVICES": "0", "JAX_PLATFORMS": "cuda", "JAX_NUM_CPU_DEVICES": "3"}
    with probed_mesh(environment, workers=1) as mesh:
        assert mesh.workers()[0].devices == (DEVICE,)
        assert probe(mesh)["visible"] == ""


VIRTUAL_GPU = {"CUDA_VISIBLE_DEVICES": "0", "FNMESH_VIRTUAL_GPUS": "1"}


def precisions(mesh, device, function):
    @fnmesh.trace
    def placed(x):
        with fnmesh.device(device):
            return function(x)

    placed.on(mesh)(MATRIX)
    return probe(mesh)["precisions"]


def test_by_default_a_gpu_autotunes_and_uses_tf32_where_tensorflow_does():
    with probed_mesh(VIRTUAL_GPU, workers=1, gpus=1) as mesh:
        assert "deterministic" not in probe(mesh)["flags"]
        assert precisions(mesh, "/device:GPU:0", lambda x: x @ x) == ["HIGH"]
        assert precisions(
            mesh, "/device:GPU:0", lambda x: fnmesh.op.XlaEinsum(x, x, equation="ab,bc->ac")
        ) == ["HIGHEST"]
        assert "HIGH" not in precisions(mesh, "/device:CPU:0", lambda x: x @ x)


def test_determinism_is_asked_for():
    with probed_mesh(VIRTUAL_GPU, workers=1, gpus=1, deterministic=True) as mesh:
        assert "--xla_gpu_exclude_nondeterministic_ops=true" in probe(mesh)["flags"]


def test_a_worker_that_cannot_get_its_gpus_says_what_to_install():
    async def scenario():
        async with lone_worker({"FNMESH_VIRTUAL_GPUS": ""}, gpus=("GPU-absent",)) as worker:
            return await worker.ended()

    status, logged = asyncio.run(scenario())
    assert status == 1
    assert "GPU-absent" in logged
    assert "fnmesh[cuda]" in logged


async def welcome(worker):
    await worker.hear("join")
    worker.send(welcome={"name": NAME, "link": link_versions.OWN})
    worker.install(1)


def profiled(worker, attempt, plan=1, x=MATRIX):
    worker.send(x, run={"attempt": attempt, "plan": plan, "profile": True})


async def spans_of(worker, attempt):
    spans, _ = await worker.hear("spans")
    assert spans.attempt == attempt
    return [(span.category, span.name, span.device, span.bytes) for span in spans.spans]


def test_spans_come_once_at_the_end_of_each_profiled_attempt_and_counters_add_up():
    async def scenario():
        async with lone_worker(compile_cache="") as worker:
            await welcome(worker)
            profiled(worker, 1)
            assert await spans_of(worker, 1) == [
                ("compile", "compile 1 node: MatMul", DEVICE, 0),
                ("run", "1 node: MatMul", DEVICE, 0),
            ]
            await worker.hear("done")

            worker.send(peers={"addresses": {PEER: worker.address}})
            worker.install(2, send_to=f"{PEER}/device:CPU:0")
            profiled(worker, 2, plan=2)
            assert (await worker.hear("done"))[0].awaits_commit
            await worker.hear("transfer")
            counters = await worker.counters()
            assert (counters.compiles, counters.compiles_from_disk) == (2, 0)
            assert (counters.sent_bytes, counters.gpu_bytes) == (MATRIX.nbytes, 0)
            assert counters.compile_seconds > 0
            assert counters.resident_bytes > 1 << 20
            assert not any(message.HasField("spans") for message, _ in worker.heard)
            worker.send(commit=2)
            sent = ("transfer", f"send to {PEER}/device:CPU:0", DEVICE, MATRIX.nbytes)
            assert (await spans_of(worker, 2))[-1] == sent

            profiled(worker, 3, x=np.ones((2, 3), np.float32))
            await worker.hear("failed")
            for _ in range(2):
                worker.send(abort=3)
            await spans_of(worker, 3)

            worker.send(MATRIX, run={"attempt": 4, "plan": 1})
            await worker.hear("done")
            worker.send(retire=True)
            assert await worker.ended() == (0, "")
            assert not any(message.HasField("spans") for message, _ in worker.heard)

    asyncio.run(scenario())


def test_spans_past_the_limit_are_added_up():
    profile = Profile(7)
    for _ in range(MAX_SPANS + 1500):
        profile.add("transfer", "send", 0, DEVICE, 10)
    profile.add("commit", "commit the writes", 0)
    spans = profile.spans().spans
    assert [span.name for span in spans[MAX_SPANS:]] == ["commit the writes", "1,500 more, added up"]
    assert sum(span.bytes for span in spans) == 10 * (MAX_SPANS + 1500)


def test_compiled_code_outlives_a_worker_and_damage_is_mended(tmp_path):
    async def first_calls():
        names = []
        async with lone_worker({"XDG_CACHE_HOME": str(tmp_path)}) as worker:
            await welcome(worker)
            for attempt, x in enumerate([MATRIX, MATRIX[1:, 1:]]):
                profiled(worker, attempt, x=x)
                np.testing.assert_array_equal((await worker.hear("done"))[1][0], 2 * x)
                names.append((await spans_of(worker, attempt))[0][1].removesuffix(" 1 node: MatMul"))
            from_disk = (await worker.counters()).compiles_from_disk
            worker.send(retire=True)
            assert await worker.ended() == (0, "")
        return sorted(names), from_disk

    assert asyncio.run(first_calls()) == (["compile", "compile"], 0)
    entry, _ = (tmp_path / "fnmesh" / "compiled").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert asyncio.run(first_calls()) == (["compile", "load the code for"], 1)
    assert entry.stat().st_size > 100
