"""Works out sizes from the shapes of a session's inputs. Python does so sooner than a session starts."""

import operator
from collections.abc import Callable, Mapping

import numpy as np

from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import model
from fnmesh_worker.onnx.values import INT64, Value

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda x, y: x // y if x >= 0 else -(-x // y),
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
}


class SizeArithmetic:
    def __init__(self) -> None:
        self._constants: dict[Value, int] = {}
        self._axes: dict[Value, tuple[str, int]] = {}
        self._steps: dict[Value, tuple[Callable[[int, int], int], Value, Value]] = {}
        self._wanted: list[Value] = []

    @property
    def inputs(self) -> set[str]:
        """The names of the inputs whose shapes it reads."""
        return {name for name, _ in self._axes.values()}

    def add(self, wanted: Value) -> bool:
        """Takes on a value if it is a size that follows from shapes alone, and returns whether it is."""
        values = [x for x in model.needed_for([wanted]) if x.node is not None or x.known is not None]
        if wanted.node is None or not all(map(_is_size_arithmetic, values)):
            return False
        for value in sorted(values, key=lambda value: value.node.serial if value.node else 0):
            if (node := value.node) is None:
                self._constants[value] = np.asarray(value.known).item()
            elif node.op == "Shape":
                self._axes[value] = node.inputs[0].name, node.attrs["start"]
            else:
                self._steps[value] = _OPERATORS[node.op], node.inputs[0], node.inputs[1]
        self._wanted.append(wanted)
        return True

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes = self._constants | {
            size: tensors[name].shape[axis] for size, (name, axis) in self._axes.items()
        }
        for size, (function, left, right) in self._steps.items():
            sizes[size] = _as_int64(function(sizes[left], sizes[right]))
        return {size.name: np.array([sizes[size]], INT64) for size in self._wanted}


def _as_int64(number: int) -> int:
    """Wraps a number around, as ONNX Runtime does."""
    return (number + 2**63) % 2**64 - 2**63


def _is_size_arithmetic(value: Value) -> bool:
    if value.dtype != INT64 or value.dims != (1,):
        return False
    if (node := value.node) is None:
        return True
    if node.op == "Shape":
        return bool(node.attrs) and node.inputs[0].node is None
    if (
        node.op not in _OPERATORS
        or node.attrs
        or any(x.node is None and x.known is None for x in node.inputs)
    ):
        return False
    divisor = node.inputs[-1].known
    return len(node.inputs) == 2 and (
        node.op not in ("Div", "Mod") or (divisor is not None and divisor.min() > 0)
    )
