import os
import uuid

import pytest

import fnmesh

pytest_plugins = ["tests.skips"]

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# oneDNN's kernels differ from TensorFlow's own in edge cases, and TensorFlow's own are the oracle.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def own_compile_cache(tmp_path_factory):
    """Tests neither use nor fill their user's."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def postgres():
    """A server that all tests share. A test that stops it starts it again."""
    from tests.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(params=["folder", "database"])
def state_place(request, tmp_path):
    """Each kind of place for a mesh's state."""
    is_folder = request.param == "folder"
    return str(tmp_path / "state") if is_folder else request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="session")
def shared_mesh():
    with fnmesh.local(workers=2) as mesh:
        yield mesh


@pytest.fixture
def mesh(shared_mesh):
    """A namespace of its own on two workers that all tests share. A test that harms them starts its own."""
    with fnmesh.connect(shared_mesh.address, namespace=uuid.uuid4().hex) as mesh:
        yield mesh
