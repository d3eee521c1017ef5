import numpy as np

from tests.kernels.linalg.test_factorizations import with_product, without_phases
from tests.kernels.oracle import against_tensorflow, case, integers, normal
from tests.kernels.xla.xla_inputs import CRASHES, long


def svd(x):
    options = {"max_iter": 100, "epsilon": 1e-7, "precision_config": ""}
    return case("XlaSvd", x, view=with_product, skip=CRASHES, tolerance=1e-4, compiled=True, **options)


def eigh(x, lower):
    options = {"lower": lower, "max_iter": 100, "epsilon": 1e-7}
    return case("XlaSelfAdjointEig", x, view=without_phases, tolerance=1e-4, compiled=True, **options)


CASES = [
    svd(normal(2, 3, 2)),
    eigh(normal(2, 3, 3), lower=False),
    *long(
        svd(normal(2, 4, dtype=np.float64)),
        svd(integers(9, 2, 2)),
        svd(normal(2, 2, dtype=np.complex64)),
        eigh(normal(4, 4, dtype=np.float64), lower=True),
        eigh(integers(9, 2, 2), lower=True),
    ),
]
test_matches_tensorflow = against_tensorflow(CASES)
