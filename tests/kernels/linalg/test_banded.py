import numpy as np

from tests.kernels.oracle import against_tensorflow, case, normal, uniform

COMPLEX = {"dtype": np.complex128}

CASES = [
    case("TridiagonalMatMul", *(normal(2, 1, 5, seed=seed) for seed in range(3)), normal(2, 5, 3)),
    case("TridiagonalSolve", normal(2, 3, 6, dtype=np.float64), normal(2, 6, 2, dtype=np.float64)),
    case("TridiagonalSolve", normal(3, 5, **COMPLEX), normal(5, 2, **COMPLEX), partial_pivoting=False),
    case("TridiagonalSolve", normal(3, 1), normal(1, 2)),
    *(
        case("TridiagonalSolve", diagonals, [[1.0], [2.0]], partial_pivoting=pivot, perturb_singular=perturb)
        for diagonals in (np.ones((3, 2), np.float32), [[1.0, np.nan], [0, 1], [np.nan, 1]])
        for pivot, perturb in [(True, False), (False, False), (True, True), (False, True)]
    ),
    case("BandedTriangularSolve", uniform(2, 3, 5, low=1, high=2), normal(5, 2)),
    *(
        case("BandedTriangularSolve", normal(3, 5, **COMPLEX), normal(2, 5, 2, **COMPLEX), **attrs)
        for attrs in ({"lower": False}, {"adjoint": True}, {"lower": False, "adjoint": True})
    ),
    case("BandedTriangularSolve", normal(1, 3), normal(3, 1)),
    case("BandedTriangularSolve", [[1.0, 0], [1, 1]], normal(2, 1)),
]
test_matches_tensorflow = against_tensorflow(CASES)
