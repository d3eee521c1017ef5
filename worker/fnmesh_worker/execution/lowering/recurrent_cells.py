"""Recognises the step of an LSTM or a GRU in a lowered loop, however its arithmetic is arranged."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fnmesh_worker.onnx import arrays
from fnmesh_worker.onnx.values import FLOAT32, Value, require


class Cell(NamedTuple):
    """The operands of ONNX's LSTM or GRU. Each list has the gates in ONNX's order."""

    op: str
    inputs: Value  # for one step
    states: Sequence[Value]  # the arguments of the step: the hidden state, and an LSTM's cell state
    input_weights: Sequence[Value]
    state_weights: Sequence[Value]
    biases: Sequence[Value | None]  # those beside the input weights, and then those beside the state weights


class _Affine(NamedTuple):
    """A sum of a bias and of a step's values times matrices. The bias and the matrices never change."""

    matrices: dict[Value, Value]
    bias: Value | None = None


class Matcher:
    """Recognises the step of a recurrent cell.

    Its methods raise `NoFormError` where the step turns out to be something else.
    """

    def __init__(self, is_invariant: Callable[[Value], bool]) -> None:
        self._is_invariant = is_invariant

    def lstm(self, hidden: Value, cell: Value, new_hidden: Value, new_cell: Value) -> Cell:
        output_gate, squashed = _gated(new_hidden)
        require(_operand(squashed, "Tanh") is new_cell)
        kept, added = sorted(map(_gated, _operands(new_cell, "Add")), key=lambda pair: pair[1] is not cell)
        require(kept[1] is cell)
        gates = [*map(self._affine, (added[0], output_gate, kept[0], _operand(added[1], "Tanh")))]
        (inputs,) = gates[0].matrices.keys() - {hidden}
        require(all(gate.matrices.keys() == {inputs, hidden} for gate in gates))
        return Cell(
            "LSTM",
            inputs,
            (hidden, cell),
            [gate.matrices[inputs] for gate in gates],
            [gate.matrices[hidden] for gate in gates],
            [*(gate.bias for gate in gates), *[None] * len(gates)],
        )

    def gru(self, hidden: Value, new_hidden: Value) -> Cell:
        """Matches the variant that resets the state after multiplying it, which is Keras's default."""
        terms = [_operands(term, "Mul") for term in _operands(new_hidden, "Add")]
        kept, added = sorted(terms, key=lambda factors: hidden not in factors)
        (update,) = [factor for factor in kept if factor is not hidden]
        rest, candidate = sorted(added, key=lambda factor: factor.source[0] == "Tanh")
        one, same = _operands(rest, "Sub")
        require(same is update and one.ndim == 0 and arrays.known(one).item() == 1)
        direct, gated = sorted(
            _operands(_operand(candidate, "Tanh"), "Add"), key=lambda x: x.source[0] == "Mul"
        )
        reset, recalled = _gated(gated)
        gates = [*map(self._affine, (_operand(update, "Sigmoid"), reset))]
        from_inputs, from_state = self._affine(direct), self._affine(recalled)
        (inputs,) = from_inputs.matrices
        require(inputs is not hidden and from_state.matrices.keys() == {hidden})
        require(all(gate.matrices.keys() == {inputs, hidden} for gate in gates))
        return Cell(
            "GRU",
            inputs,
            (hidden,),
            [gate.matrices[inputs] for gate in (*gates, from_inputs)],
            [gate.matrices[hidden] for gate in (*gates, from_state)],
            [*(gate.bias for gate in gates), from_inputs.bias, None, None, from_state.bias],
        )

    def _affine(self, value: Value) -> _Affine:
        node = value.node
        require(value.dtype == FLOAT32)
        if self._is_invariant(value):
            require(value.ndim == 1 or (value.ndim == 2 and value.shape[0] == 1))
            return _Affine({}, arrays.reshape(value, value.shape[-1:]))
        require(node is not None and value.ndim == 2)
        assert node is not None
        if node.op == "MatMul":
            require(self._is_invariant(node.inputs[1]) and node.inputs[1].ndim == node.inputs[0].ndim == 2)
            return _Affine({node.inputs[0]: node.inputs[1]})
        if node.op == "Add":
            a, b = map(self._affine, node.inputs)
            require(a.matrices.keys().isdisjoint(b.matrices))
            require(all(x.shape[-1] == value.shape[-1] for x in node.inputs))
            bias = b.bias if a.bias is None else a.bias if b.bias is None else a.bias + b.bias
            return _Affine(a.matrices | b.matrices, bias)
        if node.op == "Split":
            require(node.attrs["axis"] == 1)
            start = sum(arrays.fixed(part.shape[1]) for part in node.outputs[: node.outputs.index(value)])
        else:
            require(node.op == "Slice")
            start, _, axis, step = (arrays.known(bound).item() for bound in node.inputs[1:])
            require(start >= 0 and (axis, step) == (1, 1))
        whole, stop = self._affine(node.inputs[0]), start + arrays.fixed(value.shape[1])
        matrices = {x: arrays.sliced(matrix, 1, start, stop) for x, matrix in whole.matrices.items()}
        return _Affine(matrices, None if whole.bias is None else arrays.sliced(whole.bias, 0, start, stop))


def _operands(value: Value, onnx_op: str) -> Sequence[Value]:
    require(value.node is not None and value.node.op == onnx_op)
    assert value.node is not None
    return value.node.inputs


def _operand(value: Value, tensorflow_op: str) -> Value:
    op, operands = value.source
    require(op == tensorflow_op)
    operand: Value = operands[0]
    return operand


def _gated(product: Value) -> tuple[Value, Value]:
    """Returns the operand of the sigmoid and the other factor, for a product with a sigmoid."""
    gate, other = sorted(_operands(product, "Mul"), key=lambda factor: factor.source[0] != "Sigmoid")
    return _operand(gate, "Sigmoid"), other
