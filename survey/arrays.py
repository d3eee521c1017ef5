"""Passes requests and answers between environments, as files that hold no pickles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]


def write(path: Path, calls: Sequence[Mapping[str, Any]]) -> None:
    flat: dict[str, Any] = {}
    for number, call in enumerate(calls):
        for name, value in call.items():
            array = np.asarray(value)
            flat[f"{number}/{name}"] = array.astype("S") if array.dtype == object else array
    np.savez(path, **flat)


def read(path: Path) -> list[Tensors]:
    calls: dict[str, Tensors] = {}
    with np.load(path) as stored:
        for key, array in stored.items():
            number, name = key.split("/", 1)
            calls.setdefault(number, {})[name] = array.astype(object) if array.dtype.kind == "S" else array
    return list(calls.values())
