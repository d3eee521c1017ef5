import uuid

import pytest

from tests.server.functions import Accounts
from tests.server.support import Gate, await_workers
from tests.standby.support import Cluster


@pytest.fixture(scope="package")
def cluster(postgres):
    """Tests may harm it, and then start again what they have killed."""
    with Cluster(postgres.new_database()) as cluster:
        yield cluster


@pytest.fixture
def mesh(cluster):
    cluster.settle()
    with cluster.connect(namespace=uuid.uuid4().hex) as mesh:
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


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Two SavedModels with one graph and other weights: `y = x / 2 + 1`, and `y = x / 2 + 2`."""
    from tests.serving import exports

    return [exports.half_plus(tmp_path_factory.mktemp("models") / "half", offset) for offset in (1, 2)]
