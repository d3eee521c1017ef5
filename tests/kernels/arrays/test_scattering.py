import numpy as np

from tests.kernels.oracle import Var, against_tensorflow, case, normal

REPEATED = [[3, 0], [1, 2], [3, 0]]
OUTSIDE = [[4], [1], [-1]]
KINDS = ["Update", "Add", "Sub", "Min", "Max"]

CASES = [
    case("ScatterNd", REPEATED, normal(3, 2), [4, 3, 2]),
    case("ScatterNd", [[[0]], [[2]]], [[1], [2]], [3]),
    case("ScatterNd", OUTSIDE, normal(3), [4]),
    case("ScatterNd", OUTSIDE, normal(3), [4], bad_indices_policy="IGNORE"),
    case("ScatterNd", [[0], [0], [1]], [True, True, False], [3]),
    case("ScatterNd", [[2]], ["word"], [3]),
    case("ScatterNd", [0, 1], normal(2), [3]),
    *[case(f"TensorScatter{kind}", normal(4, 3), REPEATED, normal(3)) for kind in KINDS],
    case("TensorScatterUpdate", normal(4, 2), OUTSIDE, normal(3, 2), bad_indices_policy="IGNORE"),
    case("TensorScatterUpdate", ["a", "b"], [[1]], ["c"]),
    case("TensorScatterUpdate", normal(4), np.zeros((0, 1), np.int32), normal(0)),
    case("ScatterNdNonAliasingAdd", normal(4, 3), REPEATED, normal(3)),
    *[case(f"ResourceScatterNd{kind}", Var(normal(4, 3)), REPEATED, normal(3)) for kind in KINDS],
    case("ResourceScatterNdAdd", Var(normal(4, 3, 5000)), REPEATED, normal(3, 5000)),
    case("ResourceScatterNdAdd", Var(normal(4)), [3], normal(1)),
    case("ResourceScatterNdUpdate", Var(normal(4)), OUTSIDE, normal(3)),
    case("ResourceScatterNdUpdate", Var(normal(4)), OUTSIDE, normal(3), bad_indices_policy="IGNORE"),
    *[case(f"Inplace{kind}", normal(4, 2), [1, -1, 5], normal(3, 2)) for kind in KINDS[:3]],
]
test_matches_tensorflow = against_tensorflow(CASES)
