"""Replaces a loop that only runs an LSTM or a GRU over a sequence by ONNX's own op for it.

That op multiplies the inputs of all steps at once, and takes a fifth of the loop's time on a sentence.
"""

import functools
from collections.abc import Sequence

from fnmesh_worker.execution.lowering.loop_body import Body, LoopVariable
from fnmesh_worker.execution.lowering.recurrent_cells import Cell, Matcher
from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.builder import NoFormError
from fnmesh_worker.onnx.values import (
    FLOAT32,
    INT32,
    INT64,
    Dim,
    Size,
    Value,
    as_vector,
    constant,
    emit,
    emit_many,
    require,
    require_equal,
)


def fuse(body: Body, starts: Value, goes_on: Value) -> bool:
    """Gives the body its final values and its stacks without a loop, if it is the step of such a layer."""
    checks = body.outer.conditions.copy()
    try:
        _Layer(body).build(starts, goes_on)
    except (NoFormError, ValueError):
        body.outer.conditions = checks
        return False
    return True


class _Layer:
    """A recurrent layer that was recognised in a loop.

    With a mask, a sequence skips some steps: its state stays, and it outputs zeros or its last output.
    """

    def __init__(self, body: Body) -> None:
        self._body = body
        self._mask: Value | None = None  # for one step
        self._slots = {slot.arg: slot for slot in body.slots}
        self._cell = self._match()

    def build(self, starts: Value, goes_on: Value) -> None:
        body, cell = self._body, self._cell
        steps = arrays.maximum(functools.reduce(arrays.minimum, self._limits(goes_on)), 0)
        require(steps >= 1)
        require(starts)
        for check in body.scope.conditions:
            require(steps <= self._limits(check, "LessOrEqual")[0])
        inputs = self._sequence(cell.inputs, steps)
        initial = [self._slots[state].initial for state in cell.states]
        for state in initial:
            require_equal(state.shape, [inputs.shape[1], cell.state_weights[0].shape[0]])
        if self._mask is None:
            hiddens, *finals = _run(cell, inputs, initial, None)
            outputs = {self._slots[cell.states[0]].result: hiddens}
        else:
            outputs, finals = self._run_masked(inputs, initial, steps)
        body.finals = {body.counter: as_vector(steps), **dict(zip(cell.states, finals))}
        for slot in body.slots:
            if slot.arg not in body.finals:
                require(slot.result in outputs)
                body.finals[slot.arg] = arrays.take(outputs[slot.result], arrays.from_elements(steps - 1))
        for value in body.collected:
            require(value in outputs)
            body.stacks[value] = outputs[value]

    def _match(self) -> Cell:
        matcher = Matcher(self._body.is_invariant)
        updates = [(slot.arg, self._update(slot)) for slot in self._body.slots]
        require(len(updates) <= 4)
        for hidden, new_hidden in updates:
            for cell, new_cell in updates:
                try:
                    if cell is hidden:
                        found = matcher.gru(hidden, new_hidden)
                    else:
                        found = matcher.lstm(hidden, cell, new_hidden, new_cell)
                except (NoFormError, ValueError):
                    continue
                masks = {self._mask_of(self._slots[state].result) for state in found.states}
                (self._mask,) = masks
                self._new_hidden = new_hidden
                return found
        raise NoFormError("the loop is not a recurrent layer")

    def _update(self, slot: LoopVariable) -> Value:
        """Returns the new value of a state, for a sequence that does not skip the step."""
        node = slot.result.node
        is_masked = node is not None and node.op == "Where" and node.inputs[2] is slot.arg
        return node.inputs[1] if node is not None and is_masked else slot.result

    def _mask_of(self, value: Value) -> Value | None:
        if value.node is None or value.node.op != "Where":
            return None
        mask: Value = value.node.inputs[0]
        while mask.node is not None and mask.node.op == "Expand":
            mask = mask.node.inputs[0]
        return mask

    def _limits(self, condition: Value, comparison: str = "Less") -> list[Dim]:
        """Returns the bounds that a condition compares the count of finished steps with."""
        node = condition.node
        require(node is not None and node.op in ("And", comparison) and len(node.inputs) == 2)
        assert node is not None
        if node.op == "And":
            require(comparison == "Less")
            return [limit for part in node.inputs for limit in self._limits(part)]
        count, limit = (arrays.elements_of(x).item() for x in node.inputs)
        require(
            isinstance(count, Size)
            and count - self._body.step == 1
            and self._body.is_invariant(node.inputs[1])
        )
        return [limit]

    def _sequence(self, item: Value, steps: Dim) -> Value:
        """Returns the rows of which each step takes the next."""
        node = item.node
        require(node is not None and node.op == "Gather" and node.attrs["axis"] == 0)
        assert node is not None
        rows, index = node.inputs
        require(self._body.is_invariant(rows) and index.elements is not None)
        require(index.ndim == 0 and index.elements.item() is self._body.step)
        require(steps <= rows.shape[0])
        return arrays.sliced(rows, 0, 0, steps)

    def _run_masked(
        self, inputs: Value, initial: list[Value], steps: Dim
    ) -> tuple[dict[Value, Value], list[Value]]:
        """Runs a layer with a mask.

        ONNX can only skip the last steps, so each sequence's own steps are moved to its front.
        """
        assert self._mask is not None
        batch, cell = inputs.shape[1], self._cell
        mask = self._sequence(self._mask, steps)
        require_equal(mask.shape, [steps, batch, 1])
        taken = emit("CumSum", [arrays.cast(mask, INT64), arrays.from_elements(0)], mask.shape)
        lengths = arrays.take(taken, arrays.from_elements(steps - 1))
        # Equal elements keep their order.
        results = [(INT64, mask.shape)] * 2
        _, order = emit_many("TopK", [arrays.cast(mask, INT64), as_vector(steps)], results, axis=0)
        hiddens, *finals = _run(cell, _reordered(inputs, order), initial, lengths)
        finals = [arrays.where(lengths > 0, final, first) for final, first in zip(finals, initial)]

        outputs = {}
        for value in [*(slot.result for slot in self._body.slots), *self._body.collected]:
            node = value.node
            if (
                node is None
                or self._mask_of(value) is not self._mask
                or node.inputs[1] is not self._new_hidden
            ):
                continue
            skipped = self._slots.get(node.inputs[2])
            if skipped is not None and skipped.result is value:
                before, places = skipped.initial, taken
            else:
                require(self._body.is_invariant(node.inputs[2]))
                before, places = node.inputs[2], arrays.where(mask, taken, 0)
            require_equal(before.shape, hiddens.shape[1:])
            outputs[value] = _reordered(
                arrays.concat([arrays.with_new_axes(before, [0]), hiddens], 0), places
            )
        return outputs, finals


def _reordered(sequences: Value, steps: Value) -> Value:
    """Picks from [step, sequence, feature] the steps that a tensor of shape [step, sequence, 1] names."""
    length, batch, features = sequences.shape
    rows = arrays.reshape(steps, steps.shape[:2]) * as_vector(batch) + arrays.arange(batch)
    return arrays.take(arrays.reshape(sequences, [length * batch, features]), rows)


def _run(cell: Cell, inputs: Value, initial: Sequence[Value], lengths: Value | None) -> list[Value]:
    """Returns the hidden state after every step, and then each final state."""
    units = arrays.fixed(cell.state_weights[0].shape[0])
    steps, batch, _ = inputs.shape
    require(batch >= 1)
    weights = [
        arrays.with_new_axes(arrays.transpose(arrays.concat(gates, 1), [1, 0]), [0])
        for gates in (cell.input_weights, cell.state_weights)
    ]
    biases = [constant([0] * units, FLOAT32) if bias is None else bias for bias in cell.biases]
    bias = arrays.with_new_axes(arrays.concat(biases, 0), [0])
    for operand in (inputs, *weights, bias, *initial):
        arrays.require_finite(operand)  # the gates would clip a NaN to a number
    outputs = emit_many(
        cell.op,
        [
            inputs,
            *weights,
            arrays.after_checks(bias),  # with no steps or no rows, the op ends the process
            None if lengths is None else arrays.cast(arrays.reshape(lengths, [batch]), INT32),
            *(arrays.with_new_axes(state, [0]) for state in initial),
        ],
        [(FLOAT32, [steps, 1, batch, units]), *[(FLOAT32, [1, batch, units])] * len(initial)],
        hidden_size=units,
        **({"linear_before_reset": 1} if cell.op == "GRU" else {}),
    )
    hiddens, *finals = outputs
    return [
        arrays.reshape(hiddens, [steps, batch, units]),
        *(arrays.reshape(x, [batch, units]) for x in finals),
    ]
