"""TensorFlow's dtypes as NumPy dtypes. Strings are object arrays of bytes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tf import tensor_pb2 as pb

DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(object)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
# These two only label edges of a graph: no array has them.
RESOURCE: DType = np.dtype([("resource", "u1")])
VARIANT: DType = np.dtype([("variant", "u1")])

_REF_OFFSET = 100
_DTYPES: dict[int, DType] = {
    pb.DT_BOOL: np.dtype(np.bool_),
    pb.DT_INT8: np.dtype(np.int8),
    pb.DT_INT16: np.dtype(np.int16),
    pb.DT_INT32: np.dtype(np.int32),
    pb.DT_INT64: np.dtype(np.int64),
    pb.DT_UINT8: np.dtype(np.uint8),
    pb.DT_UINT16: np.dtype(np.uint16),
    pb.DT_UINT32: np.dtype(np.uint32),
    pb.DT_UINT64: np.dtype(np.uint64),
    pb.DT_BFLOAT16: BFLOAT16,
    pb.DT_HALF: np.dtype(np.float16),
    pb.DT_FLOAT: np.dtype(np.float32),
    pb.DT_DOUBLE: np.dtype(np.float64),
    pb.DT_COMPLEX64: np.dtype(np.complex64),
    pb.DT_COMPLEX128: np.dtype(np.complex128),
    pb.DT_STRING: STRING,
    pb.DT_RESOURCE: RESOURCE,
    pb.DT_VARIANT: VARIANT,
}
_NUMBERS: dict[DType, Any] = {dtype: number for number, dtype in _DTYPES.items()}
# A quantized tensor is held as plain integers. Its range travels beside it, in other tensors.
QUANTIZED: dict[int, int] = {
    pb.DT_QINT8: pb.DT_INT8,
    pb.DT_QINT16: pb.DT_INT16,
    pb.DT_QINT32: pb.DT_INT32,
    pb.DT_QUINT8: pb.DT_UINT8,
    pb.DT_QUINT16: pb.DT_UINT16,
}
_DTYPES |= {quantized: _DTYPES[plain] for quantized, plain in QUANTIZED.items()}
_NAMES = {STRING: "string", RESOURCE: "resource", VARIANT: "variant"}


def from_enum(number: int) -> DType:
    """Returns the dtype for a DataType. A TensorFlow 1 reference type stands for the type of its value."""
    dtype = _DTYPES.get(number - _REF_OFFSET if number > _REF_OFFSET else number)
    if dtype is not None:
        return dtype
    if number == pb.DT_INVALID or number not in pb.DataType.values():
        raise invalid(f"{number} is not a dtype; set one such as DT_FLOAT")
    raise unimplemented(
        f"dtype {pb.DataType.Name(number)} is not supported; use a float or integer of 8 to 64 bits"
    )


def to_enum(dtype: DType) -> "pb.DataType":
    number: pb.DataType | None = _NUMBERS.get(dtype)
    if number is None:
        raise invalid(f"{dtype} is not a tensor dtype; convert the array to numbers, bools or bytes")
    return number


def name(dtype: DType) -> str:
    return _NAMES.get(dtype) or dtype.name


def is_numeric(dtype: DType) -> bool:
    """Returns whether XLA can hold the dtype: numbers and bools."""
    return dtype not in _NAMES


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16
