import uuid

import pytest

import fnmesh
from tests.devices.support import probed_mesh, real_gpus


@pytest.fixture(scope="module", params=["virtual", "cuda"])
def hardware(request):
    """The environment for a mesh, its number of workers, and the number of GPUs for each."""
    if request.param == "virtual":
        return {"FNMESH_VIRTUAL_GPUS": "1", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 2, 2
    if not real_gpus():
        pytest.skip("needs a GPU")
    return {"FNMESH_VIRTUAL_GPUS": ""}, 1, min(real_gpus(), 2)


@pytest.fixture(scope="module")
def gpu_mesh(hardware, tmp_path_factory):
    """Workers with up to two GPUs and two CPU devices each, whose own limit on memory is never met."""
    environment, workers, gpus = hardware
    state = tmp_path_factory.mktemp("state")
    with probed_mesh(
        environment, workers=workers, gpus=gpus, cpu_devices=2, state=state, memory=1 << 60, allow_tf32=False
    ) as mesh:
        yield mesh


@pytest.fixture
def mesh(gpu_mesh):
    with fnmesh.connect(gpu_mesh.address, namespace=uuid.uuid4().hex) as mesh:
        yield mesh
        for variable in list(mesh.variables.values()):
            variable.delete()
