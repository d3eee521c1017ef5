import uuid

import pytest

import fnmesh
from tests.devices.support import probed_mesh, real_gpus


@pytest.fixture(scope="module", params=["virtual", "cuda"])
def gpu_mesh(request, tmp_path_factory):
    """Workers with up to two GPUs and two CPU devices each, whose own limit on memory is never met."""
    if request.param == "virtual":
        environment, workers, gpus = {"FNMESH_VIRTUAL_GPUS": "1", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 2, 2
    elif real_gpus():
        environment, workers, gpus = {"FNMESH_VIRTUAL_GPUS": ""}, 1, min(real_gpus(), 2)
    else:
        pytest.skip("needs a GPU")
    state = tmp_path_factory.mktemp("state")
    with probed_mesh(
        environment, workers=workers, gpus=gpus, cpu_devices=2, state=state, memory=1 << 60
    ) as mesh:
        yield mesh


@pytest.fixture
def mesh(gpu_mesh):
    with fnmesh.connect(gpu_mesh.address, namespace=uuid.uuid4().hex) as mesh:
        yield mesh
        for variable in list(mesh.variables.values()):
            variable.delete()
