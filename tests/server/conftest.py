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
def server(volatile_server):
    return volatile_server


@pytest.fixture
def mesh(server):
    with server.connect(namespace=uuid.uuid4().hex) as mesh:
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
