import numpy as np
import pytest

from fnmesh_worker.kernels.arrays.blocks import depth_to_space, space_to_depth
from tests.kernels.oracle import against_tensorflow, assert_same, case, normal

CASES = [
    case("SpaceToBatchND", normal(3, 4, 5, 2), [2, 3], [[1, 1], [0, 1]]),
    case("SpaceToBatchND", normal(2, 6), [3], [[0, 0]]),
    case("SpaceToBatchND", normal(2, 6), [4], [[0, 0]]),
    case("BatchToSpaceND", normal(12, 3, 2, 2), [2, 3], [[1, 1], [0, 1]]),
    case("BatchToSpaceND", normal(4, 1), [2], [[2, 1]]),
    case("BatchToSpaceND", normal(4, 1), [3], [[0, 0]]),
    case("SpaceToBatch", normal(3, 2, 3, 1), [[0, 0], [1, 0]], block_size=2),
    case("BatchToSpace", normal(8, 2, 3, 1), [[0, 0], [1, 0]], block_size=2),
    case("SpaceToDepth", normal(2, 4, 6, 3), block_size=2),
    case("SpaceToDepth", normal(2, 4, 6, 3), block_size=3),
    case("DepthToSpace", normal(2, 2, 3, 8), block_size=2),
    case("DepthToSpace", normal(2, 2, 3, 8), block_size=3),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("rearrange", [space_to_depth, depth_to_space])
def test_channels_first_agrees_with_channels_last(rearrange):
    x = normal(2, 4, 6, 8)
    first = rearrange(np, x.transpose(0, 3, 1, 2), block_size=2, data_format="NCHW")
    assert_same(first.transpose(0, 2, 3, 1), rearrange(np, x, block_size=2, data_format="NHWC"))
