import contextlib

import pytest
from grpc import StatusCode

import fnmesh


@contextlib.contextmanager
def fails(match, code=StatusCode.INVALID_ARGUMENT):
    with pytest.raises(fnmesh.Error, match=match) as raised:
        yield raised
    assert raised.value.code is code


def values(packed):
    return [component.tolist() for component in packed.read()]
