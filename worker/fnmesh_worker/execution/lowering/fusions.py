"""Recognises the layers that TensorFlow writes as many small ops, and that ONNX Runtime computes in one pass.

A pattern is an op followed by the patterns of its inputs, a name that stands for one value wherever it
appears, or a number. The nodes that a fusion replaces are dropped unless something else uses them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import BUILDER
from fnmesh_worker.onnx.values import FLOAT32, Value, elementwise, emit, require_equal

_Pattern: TypeAlias = tuple[Any, ...] | str | float
_Names: TypeAlias = dict[str, Value]

_COMMUTATIVE = ("AddV2", "Mul", "Maximum")


def fuse(op: str, inputs: Sequence[Any]) -> Value | None:
    """Returns the output of a node as one ONNX op, if the node ends a known pattern."""
    if op == "AddN":
        return _joined_slices(inputs)
    for pattern, build in _FUSIONS:
        if pattern[0] == op and (inputs[0].dtype == FLOAT32 or op == "SelectV2"):
            for names in _match_inputs(pattern, inputs, {}):
                if (fused := build(**names)) is not None:
                    return fused
    return None


def _match(pattern: _Pattern, value: Value, names: _Names) -> Iterator[_Names]:
    if isinstance(pattern, str):
        if names.get(pattern, value) is value:
            yield {**names, pattern: value}
    elif isinstance(pattern, float):
        if value.known is not None and value.ndim == 0 and abs(value.known - pattern) < 1e-7:
            yield names
    elif value.source[0] == pattern[0]:
        yield from _match_inputs(pattern, value.source[1], names)


def _match_inputs(pattern: tuple[Any, ...], inputs: Sequence[Value], names: _Names) -> Iterator[_Names]:
    for ordered in (inputs, inputs[::-1]) if pattern[0] in _COMMUTATIVE else (inputs,):
        found = [names]
        for part, value in zip(pattern[1:], ordered):
            found = [more for known in found for more in _match(part, value, known)]
        yield from found


def _matches(pattern: _Pattern, value: Value, **names: Value) -> _Names | None:
    return next(_match(pattern, value, names), None)


def _joined_slices(terms: Sequence[Any]) -> Value | None:
    """Joins the gradients of slices that divide a tensor along its last axis, in place of adding them."""
    parts = {}
    for term in terms:
        if not isinstance(term, Value) or term.source[0] != "StridedSliceGrad" or term.dims != terms[0].dims:
            return None
        if term.node is None or term.node.op != "Pad" or (widths := term.node.inputs[1].known) is None:
            return None
        if widths.reshape(2, -1)[:, :-1].any() or not isinstance(term.shape[-1], int):
            return None
        parts[int(widths[term.ndim - 1])] = term.node.inputs[0]
    ordered = [parts[start] for start in sorted(parts)]
    ends = list(itertools.accumulate([part.shape[-1] for part in ordered], initial=0))
    fits = len(parts) == len(terms) and ends == [*sorted(parts), terms[0].shape[-1]]
    return arrays.concat(ordered, terms[0].ndim - 1) if fits else None


def _silu(x: Value) -> Value:
    """Fuses a SiLU. The gate need only be right to within 1e-7, so ONNX Runtime's own sigmoid serves."""
    return x * elementwise("Sigmoid", x)


def _hard_swish(x: Value) -> Value:
    """Fuses a hard swish. ONNX Runtime's gate may lose a NaN, but the product keeps it."""
    return x * elementwise("HardSigmoid", x, alpha=1 / 6, beta=0.5)


_RAMP = ("Relu6", ("AddV2", "x", 3.0))


def _gelu(x: Value, gate: Value) -> Value | None:
    if _matches(("Erfc", ("Mul", ("Neg", "x"), 0.5**0.5)), gate, x=x) is None:
        return None
    if gate.scope is BUILDER.get().scope:
        # The gradient uses the gate again, and has no more need of the digits of its tail.
        gate.substitute = 1 - elementwise("Erf", gate.source[1][0])
    return elementwise("com.microsoft.Gelu", x)


def _tanh_gelu(x: Value) -> Value:
    return elementwise("com.microsoft.FastGelu", x)


_TANH_GATE = (
    "AddV2",
    1.0,
    ("Tanh", ("Mul", (2 / np.pi) ** 0.5, ("AddV2", "x", ("Mul", 0.044715, ("Pow", "x", 3.0))))),
)


def _wrapped_index(x: Value, from_end: Value) -> Value | None:
    """Keras counts a negative index from the end."""
    return x if arrays.is_non_negative(x) and x.dims is not None and x.dims == from_end.dims else None


_CENTRED = ("Sub", "x", "mean")
_VARIANCES = [
    ("Mean", ("SquaredDifference", "x", "mean"), "axes"),
    ("Mean", ("Square", _CENTRED), "axes"),
    ("Maximum", ("Sub", ("Mean", ("Square", _CENTRED), "axes"), ("Square", ("Mean", _CENTRED, "axes"))), 0.0),
]


def _layer_norm(x: Value, factor: Value, mean: Value, offset: Value) -> Value | None:
    found = _matches(("Mul", ("Rsqrt", ("AddV2", "variance", "epsilon")), "scale"), factor)
    names = _matches(("Mean", "x", "axes"), mean, x=x)
    if found is None or names is None or None in (x.dims, mean.dims, offset.dims, found["scale"].dims):
        return None
    variance, epsilon = sorted(
        (found["variance"], found["epsilon"]), key=lambda value: value.known is not None
    )
    axes, scale = names["axes"].known, found["scale"]
    if (
        axes is None
        or np.ravel(axes).tolist() not in ([-1], [x.ndim - 1])
        or not x.ndim == mean.ndim == variance.ndim
        or epsilon.known is None
        or epsilon.ndim
        or not all(_is_row(vector, x) for vector in (scale, offset))
        or not any(_matches(pattern, variance, mean=mean, **names) for pattern in _VARIANCES)
    ):
        return None
    require_equal([scale.shape[-1], offset.shape[-1]], [x.shape[-1]] * 2)
    rows = [arrays.reshape(vector, vector.shape[-1:]) for vector in (scale, offset)]
    return emit("LayerNormalization", [x, *rows], x.shape, epsilon=float(epsilon.known))


def _is_row(vector: Value, x: Value) -> bool:
    """Returns whether it has an element for each place on the last axis of `x`, and no other axes to speak
    of.
    """
    return 0 < vector.ndim <= x.ndim and vector.size == vector.shape[-1] != 1 and x.shape[-1] != 1


_FUSIONS: list[tuple[tuple[Any, ...], Callable[..., Value | None]]] = [
    (("Mul", "x", ("Sigmoid", "x")), _silu),
    (("Mul", "x", ("Sigmoid", ("Mul", 1.0, "x"))), _silu),
    (("Mul", "x", ("RealDiv", _RAMP, 6.0)), _hard_swish),
    (("Mul", "x", ("Mul", _RAMP, 1 / 6)), _hard_swish),
    (("RealDiv", ("Mul", "x", _RAMP), 6.0), _hard_swish),
    (("Mul", ("Mul", "x", _RAMP), 1 / 6), _hard_swish),
    (("Mul", ("Mul", 0.5, "x"), "gate"), _gelu),
    (("Mul", ("Mul", 0.5, "x"), _TANH_GATE), _tanh_gelu),
    (("Mul", "x", ("Mul", 0.5, _TANH_GATE)), _tanh_gelu),
    (("SelectV2", ("Less", "x", 0.0), "from_end", "x"), _wrapped_index),
    (("AddV2", ("Mul", _CENTRED, "factor"), "offset"), _layer_norm),
    (("AddV2", ("Mul", "x", "factor"), ("Sub", "offset", ("Mul", "mean", "factor"))), _layer_norm),
    (("AddV2", ("Mul", "x", "factor"), ("AddV2", "offset", ("Mul", ("Neg", "mean"), "factor"))), _layer_norm),
]
