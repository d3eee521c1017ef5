import shutil

import pytest

from tests.models import exports
from tests.storage.conftest import no_proxies, s3_endpoint, web  # noqa: F401


@pytest.fixture(scope="session")
def doubler(tmp_path_factory):
    return exports.affine(tmp_path_factory.mktemp("models") / "doubler", 2)


@pytest.fixture(scope="session")
def tripler(tmp_path_factory):
    return exports.affine(tmp_path_factory.mktemp("models") / "tripler", 3)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Three variables of 20 MiB, so each takes two blocks."""
    return exports.tables(tmp_path_factory.mktemp("models") / "large", count=3, rows=20 << 10)


@pytest.fixture
def copy(doubler, tmp_path):
    """A model to damage."""
    return shutil.copytree(doubler, tmp_path / "copy")
