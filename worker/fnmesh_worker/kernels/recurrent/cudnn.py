"""The recurrent layers that TensorFlow runs only on a GPU, through cuDNN, and their gradients.

A sequence outputs zeros past its length, and its state stays. The gradient ops run the layers again, so
`reserve_space` holds no activations. Its size only tells them the order of the gates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnmesh_graph.rewrites.gate_order import MIOPEN
from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.numerics import widened
from fnmesh_worker.kernels.recurrent import cudnn_params
from fnmesh_worker.kernels.recurrent.cells import CELLS
from fnmesh_worker.kernels.recurrent.cudnn_params import Layout, Weights
from fnmesh_worker.kernels.recurrent.steps import (
    Arrays,
    flat_steps,
    project,
    require_rank,
    require_shapes,
    scan,
)
from fnmesh_worker.kernels.registry import Array, Xp, kernel

_SEEDS = ["seed", "seed2"]
# `support.py` refuses dropout in training, and it does nothing otherwise.
_UNUSED_FORWARD = [*_SEEDS, "dropout", "is_training"]


class _Run(NamedTuple):
    """What one direction of one layer computed."""

    inputs: Array
    outputs: Array
    final: Arrays
    saved: Arrays  # for each step, the hidden state before it and what the cell's gradient needs


class _Stack:
    """The checked inputs of an op, with the steps on the first axis."""

    def __init__(
        self, xp: Xp, inputs: Sequence[Array], lengths: Array, mode: str, direction: str, time_major: bool
    ) -> None:
        x, hidden, cell, params = inputs
        require_rank(3, input=x, input_h=hidden)
        self._xp, self._cell, self._time_major = xp, CELLS[mode], time_major
        self._inputs = self.swapped(widened(x))
        steps, batch, features = self._inputs.shape
        self._directions = cudnn_params.direction_count(direction)
        count, units = hidden.shape[not time_major], hidden.shape[2]
        if not count or count % self._directions:
            raise invalid(f"input_h must have a state for each direction of each layer, but has {count}")
        require_shapes((count, batch, units) if time_major else (batch, count, units), input_h=hidden)
        if self._cell.state_count == 2:
            require_shapes(hidden.shape, input_c=cell)
        self._state_shape = hidden.shape
        self._initial = self.split_states(hidden, cell)
        layout = Layout(len(self._cell.order), self._directions, count // self._directions, units, features)
        self._weights = cudnn_params.by_layer(layout.parts_of(widened(params)))
        if lengths is None:
            lengths = np.full(batch, steps)
        require_shapes([batch], sequence_lengths=lengths)
        checks.require_in_range(lengths, steps + 1, "sequence_lengths")
        self._live = xp.arange(steps)[:, None, None] < lengths[:, None]

    def swapped(self, x: Array) -> Array:
        return x if self._time_major else x.swapaxes(0, 1)

    def split_states(self, hidden: Array, cell: Array) -> list[Arrays]:
        """Returns the state of each layer.

        With the batch first, TensorFlow hands cuDNN the same memory under the other shape.
        """
        first, second, units = self._state_shape
        shape = (first, second, units) if self._time_major else (second, first, units)
        return list(zip(*(widened(x).reshape(shape) for x in (hidden, cell)[: self._cell.state_count])))

    def join_states(self, states: Sequence[Arrays], without_cell: Array) -> list[Array]:
        joined = [self._xp.stack(parts).reshape(self._state_shape) for parts in zip(*states)]
        return [*joined, without_cell][:2]

    def forward(self, saves: bool) -> tuple[Array, list[_Run]]:
        # Padding may hold anything, even NaN, and must not reach the gradient of the weights.
        x, runs = self._xp.where(self._live, self._inputs, 0), []
        for first in range(0, len(self._weights), self._directions):
            runs += [self._run(x, at, saves) for at in range(first, first + self._directions)]
            x = self._xp.concatenate([run.outputs for run in runs[first:]], -1)
        return x, runs

    def _run(self, x: Array, layer: int, saves: bool) -> _Run:
        xp, weights = self._xp, self._weights[layer]

        def step(state: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            by_input, live = rows
            by_hidden = state[0] @ weights.hidden_matrix.T + weights.hidden_bias
            new, saved = self._cell.forward(xp, by_input, by_hidden, state)
            kept = tuple([xp.where(live, ours, old) for ours, old in zip(new, state)])
            return kept, (new[0], state[0], *saved) if saves else (new[0],)

        sequences = project(x, weights.input_matrix.T) + weights.input_bias, self._live
        final, (outputs, *saved) = scan(xp, step, self._initial[layer], sequences, self._is_reversed(layer))
        return _Run(x, xp.where(self._live, outputs, 0), final, tuple(saved))

    def _is_reversed(self, layer: int) -> bool:
        return bool(layer % self._directions)

    def backward(self, grad: Array, of_finals: Sequence[Arrays]) -> tuple[Array, list[Arrays], list[Weights]]:
        """Returns the gradients of the input, of each layer's first state, and of each layer's weights."""
        outputs, runs = self.forward(saves=True)
        require_shapes(self.swapped(outputs).shape, output_backprop=grad)
        grad = self.swapped(widened(grad))
        found: list[tuple[Array, Arrays, Weights]] = []
        for first in reversed(range(0, len(runs), self._directions)):
            parts = enumerate(self._xp.split(grad, self._directions, -1), first)
            found[:0] = [self._run_back(runs[at], at, part, of_finals[at]) for at, part in parts]
            grad = sum(item[0] for item in found[: self._directions])
        return self.swapped(grad), [item[1] for item in found], [item[2] for item in found]

    def _run_back(
        self, run: _Run, layer: int, grad: Array, of_final: Arrays
    ) -> tuple[Array, Arrays, Weights]:
        xp, weights = self._xp, self._weights[layer]

        def step(grads: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            of_output, live, *saved = rows
            by_input, by_hidden, direct = self._cell.backward(
                xp, tuple(saved), (grads[0] + of_output, *grads[1:])
            )
            new = (direct[0] + by_hidden @ weights.hidden_matrix, *direct[1:])
            return tuple([xp.where(live, ours, old) for ours, old in zip(new, grads)]), (by_input, by_hidden)

        hiddens, *saved = run.saved
        of_initial, gates = scan(xp, step, of_final, (grad, self._live, *saved), not self._is_reversed(layer))
        by_input, by_hidden = (xp.where(self._live, x, 0) for x in gates)
        of_weights = Weights(
            flat_steps(by_input).T @ flat_steps(run.inputs),
            flat_steps(by_hidden).T @ flat_steps(hiddens),
            by_input.sum((0, 1)),
            by_hidden.sum((0, 1)),
        )
        return project(by_input, weights.input_matrix), of_initial, of_weights


def reserves(rnn_mode: str) -> tuple[Array, Array]:
    """Returns `reserve_space` and `host_reserved`."""
    return np.zeros(int(rnn_mode.endswith(MIOPEN)), np.float32), np.zeros(0, np.int8)


@kernel("CudnnRNNV3", ignores=_UNUSED_FORWARD, costly=True)
def layers_with_lengths(
    xp: Xp,
    x: Array,
    hidden: Array,
    cell: Array,
    params: Array,
    lengths: Array,
    *,
    rnn_mode: str,
    direction: str,
    time_major: bool = True,
) -> Arrays:
    stack = _Stack(xp, (x, hidden, cell, params), lengths, rnn_mode, direction, time_major)
    outputs, runs = stack.forward(saves=False)
    finals = stack.join_states([run.final for run in runs], np.zeros((), x.dtype))
    return stack.swapped(outputs), *finals, *reserves(rnn_mode)


def _declare_without_lengths(op: str, output_count: int) -> None:
    @kernel(op, ignores=_UNUSED_FORWARD, costly=True)
    def layers(
        xp: Xp, x: Array, hidden: Array, cell: Array, params: Array, *, rnn_mode: str, direction: str
    ) -> Arrays:
        outputs = layers_with_lengths(
            xp, x, hidden, cell, params, None, rnn_mode=rnn_mode, direction=direction
        )
        return outputs[:output_count]


_declare_without_lengths("CudnnRNN", 4)
_declare_without_lengths("CudnnRNNV2", 5)


@kernel("CudnnRNNBackpropV3", ignores=_SEEDS, costly=True)
def gradient_with_lengths(
    xp: Xp,
    x: Array,
    hidden: Array,
    cell: Array,
    params: Array,
    lengths: Array,
    output: Array,
    output_h: Array,
    output_c: Array,
    grad: Array,
    of_hidden: Array,
    of_cell: Array,
    reserve_space: Array,
    host_reserved: Array,
    *,
    rnn_mode: str,
    direction: str,
    time_major: bool = True,
) -> Arrays:
    mode = rnn_mode + MIOPEN if reserve_space.shape == (1,) and rnn_mode + MIOPEN in CELLS else rnn_mode
    stack = _Stack(xp, (x, hidden, cell, params), lengths, mode, direction, time_major)
    require_shapes(hidden.shape, output_h_backprop=of_hidden)
    if CELLS[mode].state_count == 2:
        require_shapes(hidden.shape, output_c_backprop=of_cell)
    of_input, of_states, of_weights = stack.backward(grad, stack.split_states(of_hidden, of_cell))
    of_params = cudnn_params.flatten(xp, of_weights).reshape(params.shape)
    return of_input, *stack.join_states(of_states, xp.zeros_like(cell)), of_params


@kernel("CudnnRNNBackpropV2", ignores=_SEEDS, costly=True)
def gradient_without_lengths(
    xp: Xp,
    x: Array,
    hidden: Array,
    cell: Array,
    params: Array,
    output: Array,
    output_h: Array,
    output_c: Array,
    grad: Array,
    of_hidden: Array,
    of_cell: Array,
    reserve_space: Array,
    host_reserved: Array,
    *,
    rnn_mode: str,
    direction: str,
) -> Arrays:
    others = output, output_h, output_c, grad, of_hidden, of_cell, reserve_space, host_reserved
    return gradient_with_lengths(
        xp, x, hidden, cell, params, None, *others, rnn_mode=rnn_mode, direction=direction
    )


@kernel("CudnnRNNBackprop", ignores=_SEEDS, costly=True)
def gradient_without_host_reserve(
    xp: Xp,
    x: Array,
    hidden: Array,
    cell: Array,
    params: Array,
    output: Array,
    output_h: Array,
    output_c: Array,
    grad: Array,
    of_hidden: Array,
    of_cell: Array,
    reserve_space: Array,
    *,
    rnn_mode: str,
    direction: str,
) -> Arrays:
    others = output, output_h, output_c, grad, of_hidden, of_cell, reserve_space, None
    return gradient_with_lengths(
        xp, x, hidden, cell, params, None, *others, rnn_mode=rnn_mode, direction=direction
    )
