"""XLA's own format of quantized numbers, which packs four bytes into each uint32."""

import ml_dtypes
import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.layout import expect_min_rank
from fnmesh_worker.kernels.registry import Array, Xp, kernel


@kernel("XlaDequantize")
def dequantize(
    xp: Xp, packed: Array, *, min_range: float, max_range: float, mode: str, transpose_output: bool
) -> Array:
    if mode != "MIN_COMBINED":
        raise invalid(f"XlaDequantize has no mode {mode!r}; use MIN_COMBINED")
    expect_min_rank(packed, 1, "input")
    # XLA rounds each step to bfloat16. A table of the 256 results keeps a compiler from merging the steps.
    low, high, top = np.array([min_range, max_range, 255], ml_dtypes.bfloat16)
    table = np.arange(256).astype(ml_dtypes.bfloat16) * ((high - low) / top) + low
    levels = (packed[..., None] >> np.array([24, 16, 8, 0], np.uint32)) & 255
    found = xp.asarray(table)[levels.reshape(*packed.shape[:-1], 4 * packed.shape[-1])]
    return found.T if transpose_output else found
