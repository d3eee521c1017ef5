import uuid

import pytest

import fnmesh

MIB = 1 << 20


@pytest.fixture(scope="package")
def three_workers():
    """Each has room for 48 MiB."""
    with fnmesh.local(workers=3, memory=48 * MIB) as mesh:
        yield mesh


@pytest.fixture
def mesh(three_workers):
    with fnmesh.connect(three_workers.address, namespace=uuid.uuid4().hex) as mesh:
        yield mesh
        for model in mesh.models.values():
            model.unload()
        for variable in mesh.variables.values():
            variable.delete()
        assert [worker.memory_used for worker in mesh.workers()] == [0, 0, 0]
