import contextlib
import uuid

import pytest

from tests.roles.support import Guarded
from tests.server.conftest import gate  # noqa: F401


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with Guarded(tmp_path_factory.mktemp("guarded")) as server:
        yield server


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture
def connect(server, namespace):
    """Connects with a new token of a role. The mesh has the token and its name as attributes."""
    with contextlib.ExitStack() as stack:

        def connect(role, namespace=namespace):
            name = f"{role}-{uuid.uuid4().hex}"
            token = server.new_token(name, role, namespace)
            mesh = stack.enter_context(server.connect(token=token, namespace=namespace))
            mesh.token, mesh.name = token, name
            return mesh

        yield connect


@pytest.fixture(scope="session")
def counting_model(tmp_path_factory):
    """Its default signature reads, and `count` writes."""
    from tests.models import exports

    return exports.affine(tmp_path_factory.mktemp("models") / "model")
