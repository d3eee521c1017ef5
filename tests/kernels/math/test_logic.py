import numpy as np

from fnmesh_protos.dtypes import BFLOAT16
from tests.kernels.oracle import against_tensorflow, case, integers, normal

EDGES = np.float32([-np.inf, 0, 1, np.nan])
EQUALITIES = ["Equal", "NotEqual"]
COMPARISONS = [*EQUALITIES, "Less", "LessEqual", "Greater", "GreaterEqual"]
SHIFTS = ["LeftShift", "RightShift"]
x, y = normal(3, 3), normal(3, 3, seed=1)

CASES = [
    *(case(op, EDGES[:, None], EDGES) for op in COMPARISONS),
    case("Less", EDGES.astype(BFLOAT16), np.ones((), BFLOAT16)),
    *(case(op, [["a"], ["a\0"]], ["a", "b"]) for op in EQUALITIES),
    *(case(op, "a", "a") for op in EQUALITIES),
    *(case(op, [1, 2], [1, 2, 3]) for op in EQUALITIES),
    *(case(op, [1, 2], b, incompatible_shape_error=False) for op in EQUALITIES for b in [[1, 2, 3], [[1]]]),
    case("ApproximateEqual", [1.0, 1.0, 1.0], [1.0, 1.000001, 1.1]),
    *(case(op, [[True], [False]], [True, False]) for op in ["LogicalAnd", "LogicalOr"]),
    case("LogicalNot", [True, False]),
    *(case(op, integers(99, 2, 3, low=-99), [5, -6, 7]) for op in ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]),
    *(case(op, [[-77], [77]], [-1, 0, 3, 31, 33]) for op in SHIFTS),
    *(case(op, np.uint8([[200], [3]]), np.uint8([1, 7, 9])) for op in SHIFTS),
    *(case(op, a) for op in ["Invert", "PopulationCount"] for a in [np.int8([-128, -1, 5]), np.uint64([9])]),
    *(
        case(op, condition, x, y)
        for op in ["Select", "SelectV2"]
        for condition in [x > 0, True, [True, False, True], [True], [True, False]]
    ),
    *(case(op, [True, False], ["a", "b"], ["c", "d"]) for op in ["Select", "SelectV2"]),
    case("SelectV2", [[True], [False]], 1, [2, 3, 4]),
]
test_matches_tensorflow = against_tensorflow(CASES)
