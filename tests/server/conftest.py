import uuid

import pytest

from tests.server.functions import Accounts
from tests.server.support import Gate, Server, await_workers


@pytest.fixture(scope="package")
def volatile_server():
    """It has no state folder, and 256 MiB for each of two workers. Tests may kill its workers."""
    with Server("--memory", 256 << 20) as server:
        yield server


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture
def server(volatile_server, namespace):
    """The test's variables are deleted at its end, since later tests need the workers' memory."""
    yield volatile_server
    with volatile_server.connect(namespace=namespace) as mesh:
        for variable in mesh.variables.values():
            variable.delete()


@pytest.fixture
def mesh(server, namespace):
    with server.connect(namespace=namespace) as mesh:
        await_workers(mesh, 2)
        yield mesh


@pytest.fixture
def accounts(mesh):
    return Accounts(mesh)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
