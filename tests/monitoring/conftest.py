import uuid

import pytest

from tests.monitoring.support import TOKEN, Watched


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with Watched(
        folder, "--state", folder / "state", "--memory=64MiB", "--compile-cache=", token=TOKEN
    ) as server:
        yield server


@pytest.fixture
def mesh(server):
    with server.connect(namespace=uuid.uuid4().hex) as mesh:
        yield mesh
