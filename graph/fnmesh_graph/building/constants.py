"""Python values as tensors. Numbers and lists take any dtype that they fit; NumPy values keep their own."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor

# A Python value with no other hint takes the first of these that it fits.
PREFERRED: tuple[DType, ...] = tuple(
    map(np.dtype, ("int32", "int64", "uint64", "float32", "float64", "complex64", "complex128", "bool", "O"))
)
_NAMED = {dtypes.name(dtype): dtype for dtype in (STRING, dtypes.RESOURCE, dtypes.VARIANT, dtypes.BFLOAT16)}


def as_dtype(value: Any) -> DType:
    """Returns the dtype for anything that NumPy takes as one, or for "string", "resource" or "variant"."""
    if isinstance(value, str) and value in _NAMED:
        return _NAMED[value]
    try:
        dtype: DType | None = None if value is None else np.dtype(value)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise invalid(f"{reprlib.repr(value)} is not a dtype; give one such as np.float32")
    dtype = STRING if dtype.kind in "SUT" else dtype
    dtypes.to_enum(dtype)
    return dtype


def own_dtype(value: Any) -> DType | None:
    """Returns the dtype of a NumPy value. Python values have none."""
    return as_dtype(value.dtype) if isinstance(value, np.ndarray | np.generic) else None


def fitting_dtype(values: list[Any], candidates: Iterable[DType] = PREFERRED) -> DType | None:
    """Returns the first of the candidates that holds all the values."""
    elements = [_elements(value) for value in values]
    return next((dtype for dtype in candidates if all(_fit(e, dtype) is not None for e in elements)), None)


def as_array(value: Any, dtype: DType | None = None) -> Tensor:
    if (own := own_dtype(value)) is not None:
        if dtype is not None and own != dtype:
            raise invalid(f"an array is {dtypes.name(own)}, not {dtypes.name(dtype)}; convert it with astype")
        if own != STRING:
            return np.asarray(value)
        dtype = STRING
    elements = _elements(value)
    for candidate in _candidates(value, elements) if dtype is None else [dtype]:
        if (array := _fit(elements, candidate)) is not None:
            return array
    if dtype is None:
        raise _not_a_tensor(value)
    raise invalid(f"{reprlib.repr(value)} does not fit {dtypes.name(dtype)}; change it, or add a Cast")


def _candidates(value: Any, elements: Tensor) -> Sequence[DType]:
    """Returns the dtypes that a value may take.

    As in TensorFlow, NumPy's floats keep their precision in a list, and its integers count as Python's.
    """
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if (own := own_dtype(value)) is not None and own.kind not in "iu":
        return (own, *PREFERRED)
    return PREFERRED if elements.size else [np.dtype(np.float32)]


def _not_a_tensor(value: Any) -> Error:
    return invalid(
        f"{reprlib.repr(value)} is not a tensor; give numbers, bools or strings, in lists of equal lengths"
    )


def _elements(value: Any) -> Tensor:
    try:
        return np.array(value, dtype=object)
    except ValueError:
        raise _not_a_tensor(value) from None


def _kind(cls: type) -> str:
    if issubclass(cls, str | bytes):
        return "S"
    if cls is dtypes.BFLOAT16.type:
        return "f"
    return np.dtype(cls).kind if issubclass(cls, np.generic | int | float | complex) else "O"


def _fit(elements: Tensor, dtype: DType) -> Tensor | None:
    """Returns the elements in a dtype, or None if that would change their kind or overflow."""
    kinds = {_kind(cls) for cls in set(map(type, elements.flat))}
    if dtype == STRING and kinds <= {"S"}:
        texts = [text.encode() if isinstance(text, str) else bytes(text) for text in elements.flat]
        return tensors.strings(texts, elements.shape)
    kind = "f" if dtypes.is_float(dtype) else dtype.kind
    held = {"b": "b", "i": "iu", "u": "iu", "f": "iuf", "c": "iufc"}.get(kind)
    if held is None or not kinds <= set(held):
        return None
    try:
        if kind in "iu":
            return np.array([int(number) for number in elements.flat], dtype).reshape(elements.shape)
        wide = elements.astype(complex if kind == "c" else float)
    except OverflowError:
        return None
    with np.errstate(over="ignore"):
        array = wide.astype(dtype)
    return array if np.array_equal(np.isfinite(array), np.isfinite(wide)) else None
