import numpy as np
import pytest

from fnmesh_protos.dtypes import BFLOAT16
from fnmesh_protos.errors import Error
from fnmesh_worker.kernels.math.unary import check_numerics, check_numerics_with_signs
from tests.kernels.oracle import against_tensorflow, case, normal

EDGES = np.float32([-np.inf, -100, -2.5, -1, -0.5, 0, 1e-4, 0.5, 1, 1.5, 30, np.inf, np.nan])
ANALYTIC = ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"]
ANALYTIC += ["Exp", "Expm1", "Log", "Log1p", "Inv", "Reciprocal", "Neg", "Rsqrt", "Sqrt", "Square", "Sigmoid"]
REAL = ["Abs", "Ceil", "Floor", "Rint", "Round", "IsFinite", "IsInf", "IsNan"]
GRADIENTS = ["TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"]
z, w = normal(3, dtype=np.complex64), normal(3, dtype=np.complex64, seed=1)

CASES = [
    *(case(op, EDGES) for op in [*ANALYTIC, *REAL, "Sign"]),
    *(case(op, z) for op in [*ANALYTIC, "Sign"]),
    *(case(op, [-3, 0, 2**31 - 1]) for op in ["Abs", "Neg", "Round", "Sign", "Square"]),
    *(
        case(op, EDGES.astype(dtype))
        for op in ["Abs", "Exp", "Round", "Rsqrt", "Sigmoid", "Sign", "Tanh", "IsNan"]
        for dtype in [np.float16, BFLOAT16]
    ),
    *(case(op, normal(2, 3), normal(2, 3, seed=1)) for op in GRADIENTS),
    *(case(op, [0.0, 0.0, np.inf], [0.0, 1.0, 0.0]) for op in GRADIENTS),
    *(case(op, z, w) for op in GRADIENTS),
    *(case(op, x, message="loss") for op in ["CheckNumerics", "CheckNumericsV2"] for x in [normal(3), EDGES]),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize(
    ("check", "values", "found"),
    [
        (check_numerics, [np.nan], "NaN"),
        (check_numerics, EDGES, "Inf and NaN"),
        (check_numerics_with_signs, EDGES, r"-Inf, \+Inf, and NaN"),
    ],
)
def test_a_failed_numeric_check_says_what_it_found(check, values, found):
    with pytest.raises(Error, match=f"loss : Tensor had {found} values"):
        check(np, np.float32(values), message="loss")
