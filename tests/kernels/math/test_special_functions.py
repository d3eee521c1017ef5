import numpy as np

from fnmesh_protos.dtypes import BFLOAT16
from tests.kernels.oracle import against_tensorflow, case, uniform

POINTS = np.float32([-2.5, -1, -0.3, 0, 0.2, 0.9, 1, 2, 7.5, np.nan])
BESSEL = [f"Bessel{kind}" for kind in ["I0", "I0e", "I1", "I1e", "J0", "J1", "K0", "K0e", "K1", "K1e", "Y0"]]
UNARY = ["Erf", "Erfc", "Erfinv", "Ndtri", "Lgamma", "Digamma", "Dawsn", "Expint", "FresnelSin", "FresnelCos"]

CASES = [
    *(case(op, POINTS) for op in [*UNARY, *BESSEL, "Spence"]),
    *(case(op, [-np.inf, np.inf]) for op in ["Erf", "Erfc", "Lgamma", "Digamma"]),
    case("BesselY1", POINTS[POINTS != 0]),
    case("Erf", POINTS.astype(BFLOAT16)),
    case("Lgamma", POINTS.astype(np.float16)),
    case("BesselJ0", POINTS.astype(np.float16)),
    *(
        case(op, [[-1], [0], [0.5], [1], [2], [3]], POINTS, tolerance=2e-4)
        for op in ["Zeta", "Polygamma", "Igamma", "Igammac", "IgammaGradA"]
    ),
    case("Betainc", uniform(4, high=5), 2.0, uniform(4)),
    case("Betainc", [0.0, 1, 1, 1, 1], [1.0, 0, 2, 2, 2], [0.5, 0.5, 0, 1, 1.5]),
    case("Betainc", [0.0, 0, 2, 2, 0], [2.0, 2, 0, 0, 0], [0.0, 1, 0, 1, 0]),
]
test_matches_tensorflow = against_tensorflow(CASES)
