import numpy as np

from tests.kernels.oracle import against_tensorflow, case, integers
from tests.kernels.xla.xla_inputs import CRASHES, long


def dequantize(*shape, low=-1.3, high=2.9, mode="MIN_COMBINED", transposed=False):
    packed = integers(1 << 32, *shape, dtype=np.uint32)
    options = {"min_range": low, "max_range": high, "mode": mode, "transpose_output": transposed}
    return case("XlaDequantize", packed, tolerance=0, skip=CRASHES, compiled=True, **options)


CASES = [
    dequantize(2, 3, 40, transposed=True),
    *long(dequantize(2, 3, 4), dequantize(300, low=0.017, high=731.0), dequantize(2, mode="SCALED")),
]
test_matches_tensorflow = against_tensorflow(CASES)
