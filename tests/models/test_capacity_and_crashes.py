import os
import signal

import numpy as np
import psutil
import pytest

import fnmesh
from fnmesh_server.planning.bin_packing import pack
from tests.models.support import memory_used, scale_of, wait_until
from tests.storage.support import fails

MIB = 1 << 20


def check_large(model):
    assert model.signatures["serving_default"](ids=[0, 20479])["sum"].tolist() == [3, 3 * 20479 + 3]


def kill(mesh, worker):
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: any(w.name == worker.name and w.alive and w.pid != worker.pid for w in mesh.workers()))


def test_packing_keeps_neighbours_together_and_says_what_is_lacking():
    def homes(sizes, *room):
        return "".join(pack("it", [(f"v{i}", size) for i, size in enumerate(sizes)], dict(zip("abc", room))))

    assert homes([3, 3, 3], 9, 10) == "bbb"
    assert homes([4, 4, 4], 10, 9) == "aab"
    assert homes([2, 2, 8, 8], 10, 10) == "baab"
    for sizes, message in (
        ([8, 8, 8], "4 too few"),
        ([11], "'v0' needs 11.* 1 too few"),
        ([6, 6, 6], "2 bytes"),
    ):
        with fails("RESOURCE_EXHAUSTED", message):
            homes(sizes, 10, 10)


def test_a_model_spreads_over_workers_and_losses_are_reported_and_mended(large, tmp_path):
    with fnmesh.local(workers=2, memory=45 * MIB) as mesh:
        reports = []
        model = mesh.load(large, progress=lambda *report: reports.append(report))
        assert (
            reports == sorted(reports) and reports[0][0] == 0 and reports[-1][0] == reports[-1][1] > 60 * MIB
        )
        emptier, fuller = sorted(mesh.workers(), key=lambda worker: worker.memory_used)
        assert (emptier.memory_used, fuller.memory_used) == (20 * MIB, 40 * MIB)
        check_large(model)
        with fails("RESOURCE_EXHAUSTED", f"{30 * MIB:,} too few"):
            mesh.load(large, name="second")
        assert (memory_used(mesh), list(mesh.models)) == (60 * MIB, ["large"])

        variable = mesh.variable("v", np.arange(2 * MIB), emptier.name)
        mesh.save(tmp_path / "saved")
        with fails("RESOURCE_EXHAUSTED", f"do not fit beside those that they replace, by {7 * MIB:,}"):
            mesh.restore(tmp_path / "saved")

        kill(mesh, emptier)
        with fails("DATA_LOSS", "load it again"):
            check_large(model)
        with fails("DATA_LOSS", "'v' was lost"):
            mesh.save(tmp_path / "saved")
        mesh.restore(tmp_path / "saved")
        assert variable.read()[-1] == 2 * MIB - 1
        model.unload()
        check_large(mesh.load(large))


def test_models_and_restores_are_durable_and_a_cut_short_load_leaves_nothing(
    doubler, tripler, large, tmp_path
):
    with fnmesh.local(workers=1, state=tmp_path / "state") as mesh:
        mesh.load(doubler, name="gone").unload()
        mesh.load(doubler, name="m")
        mesh.load(tripler, name="m", replace=True).signatures["count"]()
        mesh.load(large)
        variable = mesh.variable("v", 1)
        mesh.save(tmp_path / "saved")
        variable.assign(2)
        mesh.restore(tmp_path / "saved")
        used, coordinator = memory_used(mesh), psutil.Process(mesh.workers()[0].pid).parent()

        def crash(done, total):
            if done:
                coordinator.kill()

        with pytest.raises(fnmesh.Error, match="has died"):
            mesh.load(large, name="cut short", progress=crash)

    with fnmesh.local(workers=1, state=tmp_path / "state") as mesh:
        assert (list(mesh.models), memory_used(mesh)) == (["large", "m"], used)
        model = mesh.models["m"]
        assert (model.version, scale_of(model), model.signatures["count"]()["count"]) == (2, 3, 2)
        assert (mesh.variables["v"], mesh.variables["v"].read()) == (variable, 1)
        check_large(mesh.models["large"])
