"""Conversions between dtypes, and between complex numbers and their parts."""

from collections.abc import Callable

import numpy as np
from jax import lax

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.numerics import limits, widened
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import FLOAT32, Value


@kernel("Cast")
def cast(xp: Xp, x: Array, *, SrcT: DType, DstT: DType, Truncate: bool) -> Array:
    if SrcT == DstT:
        return x
    if SrcT.kind == "c" and DstT.kind != "c":
        x = x.real
    if Truncate and SrcT.kind not in "biu" and DstT.kind not in "biu":
        x = _truncated(xp, x, limits(DstT).nmant)
    if DstT.kind in "iu" and dtypes.is_float(x.dtype):
        x = _wrapping_integer(xp, widened(x), DstT)
    return x.astype(DstT)


@onnx_form("Cast")
def cast_form(x: Value, *, DstT: DType, Truncate: bool) -> Value:
    values.require(not Truncate)
    if dtypes.is_float(x.dtype) and DstT.kind in "iu":
        values.require(DstT != np.uint64)
        x = x if x.dtype.itemsize > 2 else ox.cast(x, FLOAT32)
        if _register_type(DstT) != DstT:
            values.require(abs(x) < 2.0**31)  # beyond that, it shows that ONNX Runtime merges two casts
        x = ox.cast(x, _register_type(DstT))
    return ox.cast(x, DstT)


def _truncated(xp: Xp, x: Array, mantissa_bits: int) -> Array:
    if x.dtype.kind == "c":
        return make_complex(xp, _truncated(xp, x.real, mantissa_bits), _truncated(xp, x.imag, mantissa_bits))
    dropped = max(limits(x.dtype).nmant - mantissa_bits, 0)
    bits = x.view(f"u{x.dtype.itemsize}")
    return xp.where(xp.isnan(x), x, (bits >> dropped << dropped).view(x.dtype))


def _register_type(dtype: DType) -> DType:
    return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)


def _wrapping_integer(xp: Xp, x: Array, dtype: DType) -> Array:
    """Floats as x86 converts them: to 32 or 64 bits, where what does not fit becomes the lowest value."""
    register = _register_type(dtype)
    lowest = np.iinfo(register).min
    signed = x.astype(register) if xp is np else xp.where(x < -float(lowest), x.astype(register), lowest)
    if dtype != np.uint64:
        return signed
    return xp.where((x > 0) & (x < 2.0**64), x.astype(dtype), signed.astype(dtype))


@kernel("Bitcast")
def bitcast(xp: Xp, x: Array, *, type: DType) -> Array:
    shape = x.shape
    if x.dtype.itemsize > type.itemsize:
        shape += (x.dtype.itemsize // type.itemsize,)
    elif x.dtype.itemsize < type.itemsize:
        pieces = type.itemsize // x.dtype.itemsize
        if shape[-1:] != (pieces,):
            raise invalid(
                f"to bitcast {x.dtype} to {type}, the last dimension of {list(shape)} must be {pieces}"
            )
        shape = shape[:-1]
    if type.kind == "c" and xp is not np:  # JAX's view has the fault that `make_complex` avoids
        parts = x.ravel().view(np.finfo(type).dtype)
        return make_complex(xp, parts[::2], parts[1::2]).reshape(shape)
    return x.ravel().view(type).reshape(shape)


@kernel("Complex")
def make_complex(xp: Xp, real: Array, imag: Array) -> Array:
    # Not `real + 1j * imag`, which turns an infinite imaginary part into a NaN real one.
    real, imag = xp.broadcast_arrays(real, imag)
    if xp is not np:
        return lax.complex(real, imag)
    result = real.astype(np.result_type(real, np.complex64))
    result.imag = imag
    return result


_COMPLEX_PARTS: dict[str, Callable[[Xp, Array], Array]] = {
    "Real": lambda xp, z: z.real,
    "Imag": lambda xp, z: z.imag,
    "Angle": lambda xp, z: xp.angle(z),
    "ComplexAbs": lambda xp, z: xp.abs(z),
    "Conj": lambda xp, z: z.conj(),
}
for _op, _function in _COMPLEX_PARTS.items():
    kernel(_op)(_function)
