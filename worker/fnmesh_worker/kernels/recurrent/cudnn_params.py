"""The flat buffer in which cuDNN keeps the weights of a stack of recurrent layers.

Each direction of each layer counts as a layer here. The buffer holds the matrices of all layers and then
their biases. A layer has those for the input and then those for the hidden state, with a row for each unit of
each gate.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.numerics import scalar
from fnmesh_worker.kernels.recurrent.cells import CELLS
from fnmesh_worker.kernels.registry import Array, Static, Xp, kernel

# The layout does not depend on dropout.
_RANDOMNESS = ["dropout", "seed", "seed2"]


class Weights(NamedTuple):
    input_matrix: Any
    hidden_matrix: Any
    input_bias: Any
    hidden_bias: Any


class Layout(NamedTuple):
    gates: int
    directions: int
    depth: int
    units: int
    features: int

    def shapes(self) -> list[tuple[int, ...]]:
        rows, layers = self.gates * self.units, range(self.depth * self.directions)
        widths = [self.features if at < self.directions else self.directions * self.units for at in layers]
        matrices = [shape for width in widths for shape in ((rows, width), (rows, self.units))]
        return [*matrices, *[(rows,)] * len(matrices)]

    @property
    def size(self) -> int:
        inputs = self.features + (self.depth - 1) * self.directions * self.units
        return self.directions * self.gates * self.units * (inputs + self.depth * (self.units + 2))

    def parts(self, cut: Callable[[int, int, Sequence[int]], Any]) -> list[Any]:
        """Returns the matrices and biases. `cut` takes a start, a stop and a shape."""
        parts, start = [], 0
        for shape in self.shapes():
            parts.append(cut(start, start := start + math.prod(shape), shape))
        return parts

    def parts_of(self, params: Array) -> list[Array]:
        if params.size != self.size:
            raise invalid(
                f"params has {params.size} elements, but {self.depth} layers of {self.units} units in "
                f"{self.directions} directions need {self.size} for {self.features} features"
            )
        flat = params.reshape(-1)
        return self.parts(lambda start, stop, shape: flat[start:stop].reshape(shape))


def by_layer(parts: Sequence[Any]) -> list[Weights]:
    matrices, biases = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return [Weights(*matrices[at : at + 2], *biases[at : at + 2]) for at in range(0, len(matrices), 2)]


def flatten(xp: Xp, layers: Sequence[Weights]) -> Array:
    parts = [part for half in (slice(2), slice(2, 4)) for layer in layers for part in layer[half]]
    return xp.concatenate([part.reshape(-1) for part in parts])


def direction_count(direction: str) -> int:
    return 2 if direction == "bidirectional" else 1


def _layout(depth: Static, units: Static, features: Static, rnn_mode: str, direction: str) -> Layout:
    sizes = [scalar(depth, "num_layers"), scalar(units, "num_units"), scalar(features, "input_size")]
    if min(sizes) < 1:
        raise invalid(f"num_layers, num_units and input_size must be positive, but are {sizes}")
    return Layout(len(CELLS[rnn_mode].order), direction_count(direction), *sizes)


def _require_count(layout: Layout, count: int) -> None:
    if count != (wanted := 2 * layout.gates * layout.directions * layout.depth):
        raise invalid(f"these layers have {wanted} matrices and as many biases, but the op has {count}")


@kernel("CudnnRNNParamsSize", ignores=["T", *_RANDOMNESS])
def params_size(
    xp: Xp, depth: Static, units: Static, features: Static, *, rnn_mode: str, direction: str
) -> list[int]:
    return [_layout(depth, units, features, rnn_mode, direction).size]


@kernel("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2", ignores=_RANDOMNESS)
def from_canonical(
    xp: Xp,
    depth: Static,
    units: Static,
    features: Static,
    weights: list[Array],
    biases: list[Array],
    *,
    rnn_mode: str,
    direction: str,
) -> Array:
    layout = _layout(depth, units, features, rnn_mode, direction)
    for given in (weights, biases):
        _require_count(layout, len(given))
    wanted = [math.prod(shape) // layout.gates for shape in layout.shapes() for _ in range(layout.gates)]
    if (sizes := [x.size for x in (*weights, *biases)]) != wanted:
        raise invalid(f"the weights and biases must have {wanted} elements, but have {sizes}")
    return xp.concatenate([x.reshape(-1) for x in (*weights, *biases)])


@kernel("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2", ignores=_RANDOMNESS)
def to_canonical(
    xp: Xp,
    depth: Static,
    units: Static,
    features: Static,
    params: Array,
    *,
    rnn_mode: str,
    direction: str,
    num_params: int = 0,
    num_params_weights: int = 0,
    num_params_biases: int = 0,
) -> tuple[list[Array], list[Array]]:
    layout = _layout(depth, units, features, rnn_mode, direction)
    for count in (num_params_weights, num_params_biases):
        _require_count(layout, num_params or count)
    gates = [gate for part in layout.parts_of(params) for gate in xp.split(part, layout.gates)]
    return gates[: len(gates) // 2], gates[len(gates) // 2 :]
