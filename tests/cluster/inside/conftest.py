import os

import pytest

from tests.cluster import isolation
from tests.cluster.inside.hosts import Network


@pytest.fixture(scope="session", autouse=True)
def network():
    if isolation.MARK not in os.environ:
        pytest.skip("run these with `python -m tests.cluster.isolation pytest FILE`")
    return Network()
