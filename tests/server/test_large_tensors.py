"""Tensors larger than any protobuf message. The test needs about 16 GiB of memory."""

import numpy as np
import pytest

import fnmesh
from tests.server.functions import register
from tests.server.support import FIRST, SECOND, Server, long_test

SIZE = (1 << 31) + (1 << 20)
# A prime, so that bytes in the wrong place show.
PERIOD = 251


@long_test
@pytest.mark.timeout(900)
def test_a_tensor_over_2_gib_travels_in_every_direction(tmp_path):
    def hand_over(source, target):
        with fnmesh.device(SECOND):
            fnmesh.op.AssignVariableOp(target, source.read())

    pattern = np.arange(PERIOD, dtype=np.uint8)
    rows = SIZE // PERIOD
    with Server("--state", tmp_path) as server, server.connect() as mesh:
        source = mesh.variable("source", np.tile(pattern, (rows, 1)), device=FIRST)
        target = mesh.variable("target", np.uint8(0), device=SECOND)
        register(mesh, hand_over, source, target)(source, target)
        source.delete()
        server.restart()
        value = target.read()
        target.delete()
    assert value.shape == (rows, PERIOD)
    np.testing.assert_array_equal(value.min(axis=0), pattern)
    np.testing.assert_array_equal(value.max(axis=0), pattern)
