"""Python numbers, strings and lists as tensors. They take the dtype that is wanted, where they fit it."""

import reprlib
from typing import Any

import numpy as np

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor

_DEFAULTS = {"i": np.int32, "f": np.float32, "c": np.complex64}


def to_array(value: Any) -> Tensor:
    """Returns an array, or anything that NumPy makes one of, as a tensor. Text becomes UTF-8 bytes."""
    try:
        array: Tensor = np.asarray(value)
        if array.dtype.kind in "OSUT":
            # From the original again, because NumPy's string dtypes drop trailing NULs.
            items = np.asarray(value, object).ravel().tolist()
            return tensors.strings([x if type(x) is bytes else _as_bytes(x) for x in items], array.shape)
    except (ValueError, TypeError) as error:
        raise invalid(f"{reprlib.repr(value)} is not a tensor: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not isinstance(item, bytes | bytearray):
        raise TypeError("give numbers of at most 64 bits, bools or strings, all of one kind")
    return bytes(item)


def convert(array: Tensor, dtype: DType) -> Tensor:
    """Floats may round, but nothing may overflow or lose its fraction. Errors read on from a name."""
    if array.dtype == dtype or (
        not array.size and dtypes.is_numeric(dtype) == dtypes.is_numeric(array.dtype)
    ):
        return array.astype(dtype, copy=False)
    if not array.size:
        return np.empty(array.shape, dtype)
    kinds = {"b": "", "i": "iu", "u": "iu", "c": "iufc"}.get(
        dtype.kind, "iuf" if dtypes.is_float(dtype) else ""
    )
    if array.dtype.kind not in kinds:
        found = (
            "strings"
            if array.dtype == STRING
            else {"b": "bools", "f": "floats", "c": "complex numbers"}.get(array.dtype.kind, "integers")
        )
        raise invalid(f"must be {dtypes.name(dtype)}, but holds {found}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        fits = converted == array if dtype.kind in "iu" else np.isfinite(converted) == np.isfinite(array)
    if not fits.all():
        raise invalid(f"must be {dtypes.name(dtype)}, which cannot hold {array[~fits].ravel()[0]}")
    return converted


def with_default_dtype(array: Tensor) -> Tensor:
    """Gives numbers the dtype that TensorFlow would: float32, and int32 unless that is too narrow."""
    narrow = array.astype(_DEFAULTS.get(array.dtype.kind, array.dtype))
    return array if array.dtype.kind == "i" and (narrow != array).any() else narrow
