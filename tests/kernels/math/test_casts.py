import numpy as np

from fnmesh_protos.dtypes import BFLOAT16
from tests.kernels.oracle import against_tensorflow, case, integers, normal

z = normal(2, 3, dtype=np.complex64)
FLOATS = np.float32([-1.7, 0, 0.9, 300])
INTEGERS = [np.int32, np.int64, np.uint8, np.int16, np.uint32, np.uint64]

CASES = [
    *(case("Cast", FLOATS, DstT=dtype) for dtype in [*INTEGERS, bool, BFLOAT16, np.complex128]),
    *(case("Cast", [np.nan, np.inf, -np.inf, 3e9], DstT=dtype) for dtype in [np.int32, np.int64, bool]),
    case("Cast", [1e19], DstT=np.uint64),
    case("Cast", FLOATS.astype(BFLOAT16), DstT=np.int32),
    case("Cast", FLOATS.astype(np.float16), DstT=BFLOAT16),
    case("Cast", np.int64([2**40 + 1, -1]), DstT=np.uint16),
    case("Cast", [True, False], DstT=BFLOAT16),
    *(case("Cast", np.complex64([1j, 2.5, 0]), DstT=dtype) for dtype in [bool, np.int32, np.float64]),
    *(case("Cast", normal(9), DstT=dtype, Truncate=True, tolerance=0) for dtype in [BFLOAT16, np.float16]),
    case("Cast", normal(9, dtype=np.float64), DstT=np.float32, Truncate=True, tolerance=0),
    case("Cast", normal(9, dtype=np.complex128), DstT=np.complex64, Truncate=True, tolerance=0),
    case("Cast", ["1"], DstT=np.float32),
    *(case("Bitcast", normal(3, 2), type=dtype) for dtype in [np.int32, np.uint8, np.int64, np.complex64]),
    case("Bitcast", z, type=np.float32),
    case("Bitcast", [[1.0, np.inf], [np.nan, 2.0]], type=np.complex64, view=lambda z: [z[0].real, z[0].imag]),
    case("Bitcast", integers(9, 3), type=np.int64),
    case("Complex", normal(2, 3), normal(3)),
    case("Complex", np.float64(1), np.float64([np.inf, 2]), Tout=np.complex128),
    *(case(op, z) for op in ["Real", "Imag", "Angle", "ComplexAbs", "Conj"]),
]
test_matches_tensorflow = against_tensorflow(CASES)
