import numpy as np
import tensorflow as tf

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels.oracle import against_tensorflow, assert_same, case, integers, normal

EDGES = np.float32([-np.inf, -7, -0.5, 0, 0.1, 1, 2, np.inf, np.nan])
DIVISIONS = ["Div", "TruncateDiv", "FloorDiv", "Mod", "TruncateMod", "FloorMod"]
MASKED = ["MulNoNan", "DivNoNan", "Xdivy", "Xlogy", "Xlog1py"]
COMPLEX = ["Add", "AddV2", "Sub", "Mul", "RealDiv", "Pow", "SquaredDifference", *MASKED]
BINARY = [*COMPLEX, *DIVISIONS, "Atan2", "Maximum", "Minimum"]
z, w = normal(3, dtype=np.complex64), normal(3, dtype=np.complex64, seed=1)

CASES = [
    *(case(op, np.tile(EDGES[:, None], len(EDGES)), EDGES) for op in BINARY),
    *(case(op, z, w) for op in COMPLEX),
    *(case(op, [[-7], [7], [0]], [2, -2, 7]) for op in [*DIVISIONS, "Maximum", "Minimum"]),
    *(case(op, [1, 2], [1, 0]) for op in ["Div", "FloorDiv", "Mod", "FloorMod"]),
    *(
        case(op, normal(4, dtype=dtype), normal(4, dtype=dtype, seed=1))
        for op in ["AddV2", "RealDiv", "FloorMod", "Pow", "Maximum", "DivNoNan"]
        for dtype in [np.float16, BFLOAT16]
    ),
    case("Add", [["a\0"], [""]], ["b", "c"]),
    case("Add", "a", "b\0"),
    case("AddV2", np.uint8([200]), np.uint8(100)),
    case("Div", np.uint64([2**64 - 1]), np.uint64(2)),
    case("FloorDiv", np.zeros(0, np.int32), 0),
    case("FloorDiv", np.arange(0, 4100, 41, np.float32), 41.0, tolerance=0),
    case("RealDiv", np.arange(0, 700, 7, np.float32), 7.0, tolerance=0),
    case("NextAfter", [1.0, 1.0], [2.0, 0.0], tolerance=0),
    case("Pow", [[-3], [0], [2]], [0, 1, 5, 31]),
    case("Pow", [2], [-1]),
    case("ClipByValue", normal(2, 3), -0.5, 0.5),
    case("ClipByValue", z, np.complex64(-0.5 - 1j), np.complex64(0.2 + 0.1j)),
    case("ClipByValue", EDGES, -1.0, 1.0),
    case("ClipByValue", integers(9, 4), integers(5, 4, seed=1), 3),
    case("ClipByValue", normal(2, 3), normal(3), 1.0),
    case("AddN", [normal(2, 3, seed=seed) for seed in range(3)]),
    case("AddN", [normal(2, dtype=BFLOAT16)]),
    case("AddN", [normal(2, 3), normal(3)]),
]
ALSO_TESTED = {"AccumulateNV2"}
test_matches_tensorflow = against_tensorflow(CASES)


def test_accumulate_n_matches_tensorflow_in_a_graph():
    terms = [normal(2, 3, seed=seed) for seed in range(3)]
    want = tf.function(lambda terms: tf.raw_ops.AccumulateNV2(inputs=terms, shape=[2, 3]))(terms)
    assert_same(KERNELS["AccumulateNV2"].function(np, terms), want)
