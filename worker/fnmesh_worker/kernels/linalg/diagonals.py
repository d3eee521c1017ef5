"""Ops on the diagonals and bands of matrices."""

from dataclasses import dataclass

import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.layout import as_int, blank, expect_min_rank, expect_rank, expect_shape
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Value

# What the versions of these ops without the corresponding input or attribute do.
_MAIN = np.array(0)
_INFERRED = np.array(-1)
_UNALIGNED = "LEFT_LEFT"


@kernel("Diag")
def diag(xp: Xp, diagonal: Array) -> Array:
    expect_min_rank(diagonal, 1, "diagonal")
    return xp.diag(diagonal.ravel()).reshape(diagonal.shape * 2)


@kernel("DiagPart")
def diag_part(xp: Xp, x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    if x.shape != half * 2:
        raise invalid(f"the shape of the input must be some sizes given twice, but is {list(x.shape)}")
    size = int(np.prod(half))
    return x.reshape(size, size).diagonal().reshape(half)


@dataclass(frozen=True)
class _Band:
    """Diagonals `low` to `high` of a matrix, and how they pack into rows of one length, highest first."""

    rows: int
    columns: int
    low: int
    high: int
    align: str

    @property
    def length(self) -> int:
        return min(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (self.length,) if self.low == self.high else (self.high - self.low + 1, self.length)

    def indent(self, xp: Xp, diagonal: Array) -> Array:
        """Returns how much padding comes before each of some diagonals when they are packed."""
        above, below = (side == "RIGHT" for side in self.align.split("_"))
        length = xp.minimum(self.rows + xp.minimum(diagonal, 0), self.columns - xp.maximum(diagonal, 0))
        return xp.where(diagonal > 0, above, below) * (self.length - length)

    def written(self, xp: Xp, packed: Array, elsewhere: Array) -> Array:
        """Matrices with the packed diagonals in the band."""
        row, column = xp.arange(self.rows)[:, None], xp.arange(self.columns)
        diagonal = column - row
        sources = (self.high - diagonal) * self.length + xp.minimum(row, column) + self.indent(xp, diagonal)
        flat = packed.reshape(*packed.shape[: -len(self.packed_shape)], -1)
        inside = (self.low <= diagonal) & (diagonal <= self.high)
        return xp.where(inside, flat.take(sources, flat.ndim - 1, mode="clip"), elsewhere)


def _limits(k: Tensor) -> tuple[int, int]:
    if k.shape not in ((), (1,), (2,)) or k.flat[0] > k.flat[-1]:
        raise invalid(f"k must be one diagonal, or the lowest and the highest, but is {k.tolist()}")
    return int(k.flat[0]), int(k.flat[-1])


def _band_of(matrices: Array, k: Tensor, align: str) -> _Band:
    expect_min_rank(matrices, 2, "input")
    rows, columns = matrices.shape[-2:]
    low, high = _limits(k)
    if any(limit and not -rows < limit < columns for limit in (low, high)):
        raise invalid(f"k must be between {-rows} and {columns}, both excluded, but is {k.tolist()}")
    return _Band(rows, columns, low, high, align)


def _padding(xp: Xp, value: Array, like: Array) -> Array:
    if value is None:
        return blank(xp, (), like.dtype)
    expect_rank(value, 0, "padding_value")
    return value


@kernel("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(
    xp: Xp,
    packed: Array,
    k: Static = _MAIN,
    num_rows: Static = _INFERRED,
    num_cols: Static = _INFERRED,
    padding: Array = None,
    *,
    align: str = _UNALIGNED,
) -> Array:
    low, high = _limits(k)
    packed_rank = 1 if low == high else 2
    expect_min_rank(packed, packed_rank, "diagonal")
    least = packed.shape[-1] - min(high, 0), packed.shape[-1] + max(low, 0)
    rows, columns = as_int(num_rows, "num_rows"), as_int(num_cols, "num_cols")
    if rows == columns == -1:
        rows = columns = max(least)
    rows, columns = least[0] if rows == -1 else rows, least[1] if columns == -1 else columns
    band = _Band(rows, columns, low, high, align)
    batch = packed.shape[:-packed_rank]
    expect_shape(packed, (*batch, *band.packed_shape), f"for a {rows} by {columns} matrix, diagonal")
    padding = _padding(xp, padding, packed)
    return band.written(xp, packed, padding) if packed.size else xp.full((*batch, rows, columns), padding)


@onnx_form("MatrixDiagV3")
def matrix_diag_form(packed: Value, k: Value, num_rows: Value, num_cols: Value, padding: Value) -> Value:
    """Covers square matrices with only their main diagonal, as `tf.eye` makes them."""
    values.require(
        [ox.known(x).tolist() for x in (k, num_rows, num_cols)] == [0, -1, -1] and not padding.ndim
    )
    return _with_main_diagonal(packed, padding)


def _with_main_diagonal(packed: Value, elsewhere: Value) -> Value:
    places = ox.arange(packed.shape[-1])
    is_diagonal = ox.equal(ox.with_new_axes(places, [1]), places)
    return ox.where(is_diagonal, ox.with_new_axes(packed, [packed.ndim]), elsewhere)


@kernel("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(xp: Xp, x: Array, packed: Array, k: Static = _MAIN, *, align: str = _UNALIGNED) -> Array:
    band = _band_of(x, k, align)
    expect_shape(packed, (*x.shape[:-2], *band.packed_shape), "diagonal")
    return band.written(xp, packed, x) if x.size else x


@onnx_form("MatrixSetDiagV3")
def matrix_set_diag_form(x: Value, packed: Value, k: Value) -> Value:
    """Covers the main diagonal of square matrices."""
    values.require(ox.known(k).tolist() == 0 and x.ndim >= 2)
    values.require_equal(packed.shape, x.shape[:-1])
    values.require_equal(x.shape[-1:], x.shape[-2:-1])
    return _with_main_diagonal(packed, x)


@kernel("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(
    xp: Xp, x: Array, k: Static = _MAIN, padding: Array = None, *, align: str = _UNALIGNED
) -> Array:
    band = _band_of(x, k, align)
    padding = _padding(xp, padding, x)
    if band.low == band.high:
        return x.diagonal(band.low, -2, -1)
    diagonal = np.arange(band.high, band.low - 1, -1)[:, None]
    step = np.arange(band.length) - band.indent(np, diagonal)
    row, column = step - np.minimum(diagonal, 0), step + np.maximum(diagonal, 0)
    inside = (step >= 0) & (row < band.rows) & (column < band.columns)
    return xp.where(inside, x[..., row * inside, column * inside], padding)


@onnx_form("MatrixDiagPartV3")
def matrix_diag_part_form(x: Value, k: Value, padding: Value) -> Value:
    """Covers the main diagonal."""
    values.require(ox.known(k).tolist() == 0 and x.ndim >= 2 and not padding.ndim)
    *batch, rows, columns = x.shape
    places = ox.arange(ox.minimum(rows, columns)) * ox.from_elements(columns + 1)
    return ox.take(ox.reshape(x, [*batch, rows * columns]), places, len(batch))


@kernel("MatrixBandPart")
def matrix_band_part(xp: Xp, x: Array, lower: Array, upper: Array) -> Array:
    expect_min_rank(x, 2, "input")
    expect_rank(lower, 0, "num_lower")
    expect_rank(upper, 0, "num_upper")
    rows, columns = x.shape[-2:]
    require(
        (lower <= rows) & (upper <= columns),
        lambda: f"num_lower={lower} and num_upper={upper} must be at most {rows} and {columns}, or negative",
    )
    diagonal = xp.arange(columns, dtype=np.int32) - xp.arange(rows, dtype=np.int32)[:, None]
    inside = ((lower < 0) | (-diagonal <= lower)) & ((upper < 0) | (diagonal <= upper))
    return xp.where(inside, x, blank(xp, (), x.dtype))


@onnx_form("MatrixBandPart")
def matrix_band_part_form(x: Value, lower: Value, upper: Value) -> Value:
    values.require(x.ndim >= 2 and lower.ndim == upper.ndim == 0)
    rows, columns = x.shape[-2:]
    lower, upper = ox.cast(lower, INT64), ox.cast(upper, INT64)
    values.require((lower <= values.as_vector(rows)) & (upper <= values.as_vector(columns)))
    diagonal = ox.arange(columns) - ox.with_new_axes(ox.arange(rows), [1])
    return ox.where(((lower < 0) | (-diagonal <= lower)) & ((upper < 0) | (diagonal <= upper)), x, 0)
