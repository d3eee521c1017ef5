"""XLA ends its process on some inputs that it should refuse, so no kernel may pass them on."""

import pytest

from fnmesh_protos.errors import Error
from tests.kernels import oracle
from tests.kernels.xla import test_products, test_reductions

FIRST = {case.op: case for case in reversed([*test_products.CASES, *test_reductions.CASES])}


@pytest.mark.parametrize("op", FIRST)
def test_a_scalar_in_place_of_an_input_with_axes_is_refused(op):
    scalar = oracle._changed(FIRST[op], "scalar", lambda i, x: x if i else x.ravel()[:1].reshape(()))
    for run in oracle._backends(scalar):
        error = oracle._run_kernel(scalar, run)
        assert isinstance(error, Error)
        assert error.code.name == "INVALID_ARGUMENT"
