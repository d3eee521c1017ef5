import pytest


@pytest.fixture
def pair(mesh):
    return mesh.parallel(["/task:0", "/task:1"])


@pytest.fixture
def trio(mesh):
    """Three components on the two workers, so one device is listed twice."""
    return mesh.parallel(["/task:1", "/task:0", "/task:1"])
