import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

CASES = [
    case("Pad", normal(3, 4), [[1, 2], [0, 3]]),
    case("Pad", normal(3), [[-1, 2]]),
    case("Pad", normal(), np.zeros((0, 2), np.int32)),
    case("Pad", ["a"], [[1, 1]]),
    case("Pad", [True], [[1, 1]]),
    case("PadV2", integers(9, 3, 4), [[1, 2], [0, 3]], 7),
    case("PadV2", ["a"], [[1, 1]], "pad"),
    case("MirrorPad", normal(3, 4), [[1, 2], [0, 3]], mode="REFLECT"),
    case("MirrorPad", normal(3, 4), [[3, 2], [0, 4]], mode="SYMMETRIC"),
    case("MirrorPad", normal(3), [[3, 0]], mode="REFLECT"),
    case("MirrorPad", ["a", "b"], [[1, 1]], mode="REFLECT"),
    case("MirrorPadGrad", normal(6, 7), [[1, 2], [0, 3]], mode="REFLECT"),
    case("MirrorPadGrad", normal(8, 8), [[3, 2], [0, 4]], mode="SYMMETRIC"),
    case("MirrorPadGrad", normal(6), [[3, 0]], mode="REFLECT"),
]
test_matches_tensorflow = against_tensorflow(CASES)
