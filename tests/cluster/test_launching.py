"""How workers are started, as far as one machine without Ray can show it."""

import asyncio
import sys

import pytest

import fnmesh
from fnmesh_protos import machine
from fnmesh_protos.settings import ServerSettings
from fnmesh_server.cluster import supervisor
from tests.server.support import refused, run_to_end


def gpus_of_workers(**options):
    async def ask():
        async with supervisor.launchers(ServerSettings(**options), "127.0.0.1:1", b"") as launchers:
            return [launch.args[0].gpus for launch in launchers.values()]

    return asyncio.run(ask())


def test_each_worker_gets_its_own_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,GPU-8932f937,0,7")
    assert gpus_of_workers(workers=2, gpus=2) == [("5", "2"), ("GPU-8932f937", "0")]
    assert gpus_of_workers(workers=2) == [(), ()]


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("0,1,2", 3), ("0,-1,1,2,3", 1)])
def test_too_few_gpus_fail_with_the_shortfall(monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with refused("FAILED_PRECONDITION", rf"need 4 GPUs \(2 x 2\), and {count} are visible"):
        gpus_of_workers(workers=2, gpus=2)


@pytest.mark.parametrize(
    ("visible", "wanted", "chosen"),
    [
        (None, "3,1", "3,1"),
        ("6,GPU-8932f937,1", "1,0", "GPU-8932f937,6"),
        ("6,GPU-8932f937,1", "GPU-8932f937,2", "GPU-8932f937,1"),
        ("6,7", "7,6", "7,6"),
        ("", "", ""),
    ],
)
def test_a_joining_worker_counts_among_the_visible_gpus(monkeypatch, visible, wanted, chosen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ",".join(machine.choose_gpus(tuple(filter(None, wanted.split(","))))) == chosen


@pytest.mark.parametrize(
    ("visible", "wanted"), [("6,7", "2"), ("6", "GPU-1"), ("-1", "0"), ("GPU-1", "0,GPU-1")]
)
def test_a_joining_worker_never_takes_another_jobs_gpu(monkeypatch, visible, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    done = run_to_end("worker", "--join", "127.0.0.1:1", "--gpus", wanted)
    assert done.returncode and "CUDA_VISIBLE_DEVICES" in done.stderr


@pytest.mark.parametrize("options", [{"gpus": -1}, {"cpu_devices": 0}])
def test_a_private_mesh_refuses_counts_that_make_no_sense(options):
    with refused("INVALID_ARGUMENT"):
        fnmesh.local(**options)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (("serve", "--cpus", 2), "add --ray"),
        (("serve", "--ray", "ray://head:10001"), "HOST:PORT or 'auto'"),
        (("serve", "--ray", "local"), "HOST:PORT or 'auto'"),
        (("serve", "--ray", "auto", "--workers", 0), "no workers to start"),
        (("worker", "--join", "127.0.0.1:1", "--gpus", "0,0"), "name each once"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_starts(args, said):
    done = run_to_end(*args)
    assert done.returncode and said in done.stderr


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with refused("FAILED_PRECONDITION", r"install fnmesh\[ray\]"):
        gpus_of_workers(ray="auto")
