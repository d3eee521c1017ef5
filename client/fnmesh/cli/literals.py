"""Arguments as they are typed in a shell, and results as they are shown there."""

import ast
import json
from typing import Any

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor, describe_shape


def parse(text: str, *, is_string: bool = False) -> Any:
    """The array in a .npy file, or a literal in JSON's or Python's spelling. A string needs no quotes."""
    if text.lower().endswith(".npy"):
        try:
            return np.load(text, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise invalid(f"cannot read {text!r} as an array: {error}") from None
    if is_string and not text.startswith(("[", '"', "'")):
        return text
    for read in (json.loads, ast.literal_eval, float):
        try:
            return read(text)
        except (ValueError, SyntaxError, RecursionError, TypeError):
            continue
    raise invalid(
        f"{text!r} is not a literal; write one such as 1.5 or '[[1, 2], [3, 4]]', or name a .npy file"
    )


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
