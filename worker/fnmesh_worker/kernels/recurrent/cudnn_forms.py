"""cuDNN's LSTM and GRU as ONNX's, which take any length."""

from collections.abc import Sequence
from typing import Any

from fnmesh_worker.kernels.recurrent import cudnn_params
from fnmesh_worker.kernels.recurrent.cells import CELLS, Cell, Gru, Lstm
from fnmesh_worker.kernels.recurrent.cudnn import reserves
from fnmesh_worker.kernels.recurrent.cudnn_params import Layout, Weights
from fnmesh_worker.kernels.registry import onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import FLOAT32, Value, as_vector, emit_many, require, require_equal

# ONNX's op for each kind of cell, its order of the gates, and its attributes.
_OPS: dict[type, tuple[str, str, dict[str, int]]] = {
    Lstm: ("LSTM", "iofc", {}),
    Gru: ("GRU", "zrh", {"linear_before_reset": 1}),
}


@onnx_form("CudnnRNNV3")
def layers_with_lengths(
    x: Value,
    hidden: Value,
    cell_state: Value,
    params: Value,
    lengths: Value | None,
    *,
    rnn_mode: str,
    direction: str,
    time_major: bool = True,
) -> tuple[Any, ...]:
    cell, directions = CELLS[rnn_mode], cudnn_params.direction_count(direction)
    require(type(cell) in _OPS and x.dtype == FLOAT32 and x.ndim == hidden.ndim == 3)
    x = x if time_major else ox.transpose(x, [1, 0, 2])
    steps, batch, features = x.shape
    count, units = ox.fixed(hidden.shape[not time_major]), ox.fixed(hidden.shape[2])
    require(count > 0 and count % directions == 0 and units > 0)
    require(steps >= 1)
    require(batch >= 1)
    layout = _layout(cell, directions, count, units, ox.fixed(params.size))
    require_equal([features], [layout.features])
    shape = [count, batch, units] if time_major else [batch, count, units]
    initial = [hidden, cell_state][: cell.state_count]
    for state in initial:
        require_equal(state.shape, shape)
    for operand in (x, params, *initial):
        ox.require_finite(operand)
    if lengths is not None:
        require_equal(lengths.shape, [batch])
        require((lengths >= 0) & (lengths <= ox.cast(as_vector(steps), lengths.dtype)))

    flat = ox.reshape(params, [layout.size])
    weights = cudnn_params.by_layer(
        layout.parts(lambda start, stop, part: ox.reshape(ox.sliced(flat, 0, start, stop), part))
    )
    initial = [ox.reshape(state, [count, batch, units]) for state in initial]
    finals = []
    for first in range(0, count, directions):
        states = [ox.sliced(state, 0, first, first + directions) for state in initial]
        x, *last = _layer(cell, x, weights[first : first + directions], states, lengths)
        finals.append(last)
    joined = [ox.reshape(ox.concat(parts, 0), shape) for parts in zip(*finals)]
    return x if time_major else ox.transpose(x, [1, 0, 2]), *[*joined, 0][:2], *reserves(rnn_mode)


def _declare_without_lengths(op: str, output_count: int) -> None:
    @onnx_form(op)
    def layers(x: Value, hidden: Value, cell: Value, params: Value, *, rnn_mode: str, direction: str) -> Any:
        outputs = layers_with_lengths(x, hidden, cell, params, None, rnn_mode=rnn_mode, direction=direction)
        return outputs[:output_count]


_declare_without_lengths("CudnnRNN", 4)
_declare_without_lengths("CudnnRNNV2", 5)


def _layout(cell: Cell, directions: int, count: int, units: int, size: int) -> Layout:
    """Finds the number of features from the size of the weights, since the input's may be open."""
    layout = Layout(len(cell.order), directions, count // directions, units, 0)
    features, left_over = divmod(size - layout.size, directions * layout.gates * units)
    require(features > 0 and not left_over)
    return layout._replace(features=features)


def _layer(
    cell: Cell, x: Value, weights: Sequence[Weights], initial: Sequence[Value], lengths: Value | None
) -> list[Value]:
    """Returns the outputs of a layer's directions side by side, and then its final states."""
    op, order, attrs = _OPS[type(cell)]
    (steps, batch, _), (directions, _, units) = x.shape, initial[0].shape

    def stacked(*fields: str) -> Value:
        starts = [cell.order.index(gate) * units for gate in order]
        gates = [
            [ox.sliced(getattr(own, field), 0, start, start + units) for field in fields for start in starts]
            for own in weights
        ]
        return ox.concat([ox.with_new_axes(ox.concat(own, 0), [0]) for own in gates], 0)

    outputs, *finals = emit_many(
        op,
        [
            x,
            stacked("input_matrix"),
            stacked("hidden_matrix"),
            # With no steps or no rows, the op would end the process.
            ox.after_checks(stacked("input_bias", "hidden_bias")),
            lengths,
            *initial,
        ],
        [
            (FLOAT32, [steps, directions, batch, units]),
            *[(FLOAT32, [directions, batch, units])] * len(initial),
        ],
        hidden_size=units,
        direction="bidirectional" if directions == 2 else "forward",
        **attrs,
    )
    if lengths is not None:
        # ONNX gives zeros for the state of a sequence that has no steps.
        has_steps = ox.with_new_axes(lengths > 0, [0, 2])
        finals = [ox.where(has_steps, final, first) for final, first in zip(finals, initial)]
    if directions == 2:
        outputs = ox.transpose(outputs, [0, 2, 1, 3])
    return [ox.reshape(outputs, [steps, batch, directions * units]), *finals]
