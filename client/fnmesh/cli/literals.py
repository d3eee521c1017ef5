"""Arguments as they are typed in a shell, and results as they are shown there."""

import ast
import json
from typing import Any

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.literals import convert
from fnmesh_protos.tensors import Tensor, describe_shape


def parse(text: str, dtype: DType | None = None) -> Any:
    """Returns the array in a .npy file, or a literal in JSON's or Python's spelling.

    A string needs no quotes.
    """
    if text.lower().endswith(".npy"):
        return _read_array(text, dtype)
    if dtype == dtypes.STRING and not text.startswith(("[", '"', "'")):
        return text
    for read in (json.loads, ast.literal_eval, float):
        try:
            return read(text)
        except (ValueError, SyntaxError, RecursionError, TypeError):
            continue
    raise invalid(
        f"{text!r} is not a literal; write one such as 1.5 or '[[1, 2], [3, 4]]', or name a .npy file"
    )


def _read_array(path: str, dtype: DType | None) -> Any:
    """Numbers take the dtype if they fit, as literals do: NumPy saves 64 bits, and a shell cannot cast."""
    try:
        array = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise invalid(f"cannot read {path!r} as an array: {error}") from None
    if dtype is None or not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf":
        return array
    try:
        return convert(array, dtype)
    except Error as error:
        raise invalid(f"the array in {path!r} {error.message}") from None


def describe(array: Tensor) -> str:
    return dtypes.name(array.dtype) + describe_shape(array.shape)


def show(array: Tensor) -> str:
    return np.array2string(array, separator=", ", threshold=100)


def to_json(array: Tensor) -> dict[str, Any]:
    if array.dtype == dtypes.STRING:
        values = np.array([item.decode(errors="backslashreplace") for item in array.flat], object).reshape(
            array.shape
        )
    elif array.dtype.kind == "c":
        values = np.stack([array.real, array.imag], -1)
    else:
        values = array.astype(np.float64) if dtypes.is_float(array.dtype) else array
    return {"dtype": dtypes.name(array.dtype), "shape": list(array.shape), "value": values.tolist()}
