import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers, normal

ALIGNMENTS = ["LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"]

CASES = [
    case("Diag", normal(2, 3)),
    case("DiagPart", normal(2, 3, 2, 3)),
    case("DiagPart", normal(3, 3)),
    case("MatrixDiag", normal(2, 3)),
    case("MatrixDiagV2", normal(4, 3, 3), [-1, 1], -1, -1, 9.0),
    *[case("MatrixDiagV3", normal(2, 4, 3), [-1, 2], 3, 4, 9.0, align=align) for align in ALIGNMENTS],
    case("MatrixDiagV3", normal(2, 3), 0, -1, -1, 9.0),
    case("MatrixDiagV3", [1, 2], 1, -1, -1, 0),
    case("MatrixDiagV3", [1, 2], -1, -1, 4, 7),
    case("MatrixDiagV3", [1, 2], 0, 3, 4, 0),
    case("MatrixDiagV3", [True, True], 0, 2, 3, False),
    case("MatrixDiagPart", normal(2, 3, 4)),
    case("MatrixDiagPartV2", normal(3, 4), [-2, 1], 9.0),
    *[case("MatrixDiagPartV3", normal(3, 4, 3), [-3, 2], 9.0, align=align) for align in ALIGNMENTS],
    case("MatrixDiagPartV3", integers(9, 3, 4), [1, 3], 0),
    case("MatrixDiagPartV3", normal(3, 4), -2, 0.0),
    *[case("MatrixDiagPartV3", normal(*shape), 0, 9.0) for shape in ((2, 3, 4), (4, 2), (1, 1), (2, 0, 3))],
    *[case("MatrixSetDiagV3", normal(2, 3, size), normal(2, 3, seed=1), 0) for size in (3, 4, 2)],
    case("MatrixSetDiagV3", normal(2, 3, 3), normal(3), 0),
    case("MatrixDiagPartV3", normal(3, 4), 4, 0.0),
    case("MatrixSetDiag", normal(2, 3, 4), normal(2, 3)),
    case("MatrixSetDiagV2", normal(3, 4), normal(3, 3), [-1, 1]),
    *[
        case("MatrixSetDiagV3", normal(3, 4, 3), normal(3, 4, 3, seed=1), [-2, 1], align=a)
        for a in ALIGNMENTS
    ],
    case("MatrixSetDiagV3", normal(3, 4), normal(2), 2),
    case("MatrixBandPart", normal(2, 3, 4), 1, 0),
    case("MatrixBandPart", integers(2, 4, 3).astype(bool), np.int64(-1), np.int64(1)),
    case("MatrixBandPart", normal(3, 4), 4, -1),
]
test_matches_tensorflow = against_tensorflow(CASES)
