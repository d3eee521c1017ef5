"""Matrix, tensor and cross products."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import lax

from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_worker.devices import DEVICE
from fnmesh_worker.kernels.numerics import HALVES, conjugate, require_same_shape, widened
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import Dim, Value

# Below this many multiplications, looking for a route through BLAS takes NumPy longer than the sum itself.
_WORTH_PLANNING = 20_000
# With this many columns on the right, a copy of the left matrix costs little beside the product.
_WORTH_TRANSPOSING = 64
# XLA makes a call for each pair of matrices in a batch. Up to this size, that takes far longer than the work.
_LARGEST_TINY = 4


def _operand(xp: Xp, x: Array) -> Array:
    # BLAS has no 16-bit floats. XLA keeps them, and accumulates in float32 by itself.
    return widened(x) if xp is np else x


def _is_quantized(a: DType, b: DType, result: DType | None) -> bool:
    return a in (np.int8, np.uint8) and b in (np.int8, np.uint8) and result == np.int32


def _matmul(xp: Xp, a: Array, b: Array, a_is_transposed: bool) -> Array:
    if a.shape[-1] != b.shape[-2]:
        raise invalid(
            f"Matrix size-incompatible: after any transposes the shapes are {list(a.shape)} and "
            f"{list(b.shape)}, and the first must have as many columns as the second has rows"
        )
    is_compiled_for_cpu = xp is not np and not DEVICE.get().is_gpu
    is_tiny = all(0 < size <= _LARGEST_TINY for size in (*a.shape[-2:], b.shape[-1]))
    if is_compiled_for_cpu and is_tiny and min(a.ndim, b.ndim) > 2:
        a, b = widened(a), widened(b)
        return sum(a[..., i, None] * b[..., i, None, :] for i in range(a.shape[-1]))
    if is_compiled_for_cpu and a_is_transposed and b.shape[-1] >= _WORTH_TRANSPOSING:
        # XLA would fold the transposition into the product, which its fastest CPU kernels then refuse.
        a = lax.optimization_barrier(a)
    return _operand(xp, a) @ _operand(xp, b)


@kernel("MatMul", ignores=["grad_a", "grad_b"])
def matmul(xp: Xp, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise invalid(f"a and b must be matrices, but have shapes {list(a.shape)} and {list(b.shape)}")
    return _matmul(xp, a.mT if transpose_a else a, b.mT if transpose_b else b, transpose_a)


@kernel("SparseMatMul", ignores=["a_is_sparse", "b_is_sparse"])
def mixed_matmul(xp: Xp, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return matmul(xp, widened(a), widened(b), transpose_a=transpose_a, transpose_b=transpose_b)


@kernel("BatchMatMul", ignores=["grad_x", "grad_y"])
def equal_batch_matmul(xp: Xp, x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Array:
    if x.shape[:-2] != y.shape[:-2]:
        raise invalid(f"the batches of {list(x.shape)} and {list(y.shape)} differ; BatchMatMulV2 broadcasts")
    return batch_matmul(xp, x, y, adj_x=adj_x, adj_y=adj_y)


@kernel("BatchMatMulV2", "BatchMatMulV3", ignores=["grad_x", "grad_y"])
def batch_matmul(xp: Xp, x: Array, y: Array, *, adj_x: bool, adj_y: bool, Tout: DType | None = None) -> Array:
    if x.ndim < 2 or y.ndim < 2:
        raise invalid(f"x and y must have rank 2 or more, but have shapes {x.shape} and {y.shape}")
    if xp is np and _is_quantized(x.dtype, y.dtype, Tout):
        # BLAS has no integers, and float64 holds these sums exactly.
        exact = batch_matmul(xp, x.astype(np.float64), y.astype(np.float64), adj_x=adj_x, adj_y=adj_y)
        return exact.astype(np.int64).astype(Tout)
    if Tout is not None and not x.dtype == y.dtype == Tout:
        x, y = x.astype(Tout), y.astype(Tout)
    return _matmul(xp, conjugate(x.mT) if adj_x else x, conjugate(y.mT) if adj_y else y, adj_x)


@onnx_form("MatMul")
def matmul_form(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    values.require(a.ndim == b.ndim == 2)
    return ox.matmul(a, b, transpose_a, transpose_b)


@onnx_form("BatchMatMul")
def equal_batch_matmul_form(x: Value, y: Value, *, adj_x: bool, adj_y: bool) -> Value:
    values.require_equal(x.shape[:-2], y.shape[:-2])
    return batch_matmul_form(x, y, adj_x=adj_x, adj_y=adj_y)


def _unsigned(x: Value, is_transposed: bool) -> tuple[Value, Value]:
    """Returns bytes and their zero point. Without VNNI, ONNX Runtime's products of signed bytes saturate."""
    if is_transposed:
        x = ox.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
    zero = values.constant(np.uint8(128 if x.dtype == np.int8 else 0))
    if x.dtype == np.uint8:
        return x, zero
    if x.known is not None:
        return values.constant(x.known.view(np.uint8) ^ np.uint8(128)), zero
    return values.elementwise("BitwiseXor", ox.cast(x, zero.dtype), zero), zero


def _quantized_product(x: Value, y: Value, adj_x: bool, adj_y: bool) -> Value:
    (a, a_zero), (b, b_zero) = _unsigned(x, adj_x), _unsigned(y, adj_y)
    values.require_equal([a.shape[-1]], [b.shape[-2]])
    values.require(a.shape[-1] >= 1)  # ONNX Runtime leaves a sum of no terms unwritten
    shape = [*(values.broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()), a.shape[-2], b.shape[-1]]
    return values.emit("MatMulInteger", [a, b, a_zero, b_zero], shape, values.INT32)


@onnx_form("BatchMatMulV2", "BatchMatMulV3")
def batch_matmul_form(x: Value, y: Value, *, adj_x: bool, adj_y: bool, Tout: DType | None = None) -> Value:
    values.require(x.ndim >= 2 and y.ndim >= 2)
    if _is_quantized(x.dtype, y.dtype, Tout):
        return _quantized_product(x, y, adj_x, adj_y)
    values.require(x.dtype == y.dtype)
    values.require(Tout is None or Tout == x.dtype or Tout in HALVES)
    return _batch_product(x, y, adj_x, adj_y)


def _batch_product(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Value:
    """ONNX Runtime spends over 100 ns on each matrix of a batch, so batches of vectors take other ways."""
    rows, inner = a.shape[-2:][:: -1 if transpose_a else 1]
    other_inner, columns = b.shape[-2:][:: -1 if transpose_b else 1]
    a_batch, b_batch = a.shape[:-2], b.shape[:-2]
    if not b_batch or a.dtype.kind != "f" or a.dtype.itemsize < 4:
        return ox.matmul(a, b, transpose_a, transpose_b)
    if inner == other_inner == 1:  # an outer product, or a scaling
        return ox.reshape(a, [*a_batch, rows, 1]) * ox.reshape(b, [*b_batch, 1, columns])
    if columns != 1:
        return ox.matmul(a, b, transpose_a, transpose_b)
    if not a_batch:  # as in `tf.linalg.matvec`
        vectors = ox.reshape(b, [math.prod(b_batch), other_inner])
        return ox.reshape(ox.matmul(vectors, a, transpose_b=not transpose_a), [*b_batch, rows, 1])
    # If either were broadcast, all the terms together could be far larger than both.
    if rows != 1 or [size == 1 for size in a_batch] != [size == 1 for size in b_batch]:
        return ox.matmul(a, b, transpose_a, transpose_b)
    values.require_equal([inner], [other_inner])
    terms = ox.reshape(a, [*a_batch, inner]) * ox.reshape(b, [*b_batch, inner])
    return ox.reshape(ox.total(terms, [len(a_batch)]), [*terms.shape[:-1], 1, 1])


@dataclass(frozen=True)
class _Contraction:
    equation: str  # with each output label once
    multiplications: int
    # For each axis of the result, the first axis with its label. Only diagonals, as in "i->ii", differ.
    first_axes: tuple[int, ...]


def _labels(term: str, rank: int) -> list[str]:
    """Returns a label for each axis, with "." for those that an ellipsis covers."""
    labels = list(term.replace("...", "." * (rank - len(term) + 3)))
    if len(labels) != rank:
        raise invalid(f"the subscripts {term!r} do not fit an operand of rank {rank}")
    return labels


@functools.lru_cache(maxsize=1024)
def _contraction(equation: str, shapes: tuple[tuple[int, ...], ...]) -> _Contraction:
    left, arrow, output = equation.partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != len(shapes) or len(terms) > 2:
        raise invalid(f"{equation!r} must have '->', after a term for each of one or two inputs")
    sizes: dict[str, int] = {}
    batches = []
    for term, shape in zip(terms, shapes):
        axes = list(zip(_labels(term, len(shape)), shape))
        batches.append([size for label, size in axes if label == "."])
        for label, size in axes:
            if label != "." and sizes.setdefault(label, size) != size:
                raise invalid(f"{label!r} in {equation!r} stands for both {sizes[label]} and {size} elements")
    batch = np.broadcast_shapes(*batches)
    if batch and "..." not in output:
        raise invalid(f"the ellipsis in {equation!r} covers {len(batch)} axes, so the output needs one too")
    labels = output.replace("...", "." * len(batch))
    return _Contraction(
        f"{left}->{''.join(c for i, c in enumerate(output) if c == '.' or output.index(c) == i)}",
        math.prod([*sizes.values(), *batch]),
        tuple(axis if label == "." else labels.index(label) for axis, label in enumerate(labels)),
    )


@kernel("Einsum")
def einsum(xp: Xp, inputs: list[Array], *, equation: str) -> Array:
    plan = _contraction(equation, tuple([x.shape for x in inputs]))
    optimize = xp is not np or plan.multiplications > _WORTH_PLANNING
    result = xp.einsum(plan.equation, *[_operand(xp, x) for x in inputs], optimize=optimize)
    for axis, first in enumerate(plan.first_axes):
        if first != axis:
            result = xp.expand_dims(result, axis)
            size = result.shape[first]
            shape = [size if other in (first, axis) else 1 for other in range(result.ndim)]
            result = xp.where(xp.eye(size, dtype=bool).reshape(shape), result, 0)
    return result


class _Operand(NamedTuple):
    """A tensor of an einsum, with a distinct label for each axis."""

    value: Value
    labels: list[str]

    def size(self, label: str) -> Dim:
        return self.value.shape[self.labels.index(label)]

    def arranged(self, order: Sequence[str]) -> Value:
        return ox.transpose(self.value, [self.labels.index(label) for label in order])

    def summed_except(self, needed: Sequence[str]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Operand(ox.total(self.value, axes), [label for label in self.labels if label in needed])

    def as_matrices(self, batch: list[str], rows: list[str], columns: list[str]) -> tuple[Value, bool]:
        """Returns a batch of matrices, and whether they are transposed, which saves a copy."""
        is_transposed = self.labels == batch + columns + rows != batch + rows + columns
        groups = (columns, rows) if is_transposed else (rows, columns)
        shape = [*map(self.size, batch), *(math.prod(map(self.size, group)) for group in groups)]
        return ox.reshape(self.arranged(batch + groups[0] + groups[1]), shape), is_transposed


def _distinct_labels(term: str, rank: int) -> list[str]:
    """Gives every axis a label.

    The axes under an ellipsis are numbered from the last, since they broadcast.
    """
    dots = itertools.count(len(term) - 3 - rank)
    labels = [str(next(dots)) if label == "." else label for label in _labels(term, rank)]
    values.require(len(set(labels)) == rank)
    return labels


@onnx_form("Einsum")
def einsum_form(inputs: list[Value], *, equation: str) -> Value:
    """Writes it as one product of matrices, which is several times as fast as ONNX Runtime's own Einsum."""
    terms, output = equation.split("->")
    operands = [
        _Operand(x, _distinct_labels(term, x.ndim)) for x, term in zip(inputs, terms.split(","), strict=True)
    ]
    dots = {label for x in operands for label in x.labels if label.startswith("-")}
    values.require(not dots or "..." in output)
    wanted = _distinct_labels(output, len(output.replace("...", "")) + len(dots))
    if len(operands) == 1:
        return operands[0].summed_except(wanted).arranged(wanted)
    a, b = operands
    a, b = a.summed_except(wanted + b.labels), b.summed_except(wanted + a.labels)
    shared = [label for label in a.labels if label in b.labels]
    named = [label for label in shared if label not in dots]
    values.require_equal([*map(a.size, named)], [*map(b.size, named)])
    if next((label in b.labels for label in wanted if label not in shared), False):
        a, b = b, a  # so that the product needs no transposing
    batch, inner = (
        [label for label in wanted if label in shared],
        [label for label in shared if label not in wanted],
    )
    left, right = ([label for label in x.labels if label not in shared] for x in (a, b))
    (x, transpose_a), (y, transpose_b) = a.as_matrices(batch, left, inner), b.as_matrices(batch, inner, right)
    product = _batch_product(x, y, transpose_a, transpose_b)
    shape = [*product.shape[:-2], *map(a.size, left), *map(b.size, right)]
    return _Operand(ox.reshape(product, shape), batch + left + right).arranged(wanted)


@kernel("Cross")
def cross(xp: Xp, a: Array, b: Array) -> Array:
    require_same_shape(a=a, b=b)
    if a.ndim == 0:
        raise invalid("a and b must hold vectors, but are scalars")
    if a.shape[-1] != 3:
        raise failed_precondition(f"the last dimension of {list(a.shape)} must be 3")
    return xp.cross(widened(a), widened(b))
