"""Proves that a graph treats each row of a batch apart from the others, so that it may be padded or divided.

The proof runs on the graph's ONNX form, in which the number of rows is a symbol. Whatever is not known
to keep the rows apart is taken to mix them.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from fnmesh_graph.graph import Graph
from fnmesh_worker.execution.lowering.boundary import TensorOutline
from fnmesh_worker.execution.lowering.graphs import lower
from fnmesh_worker.onnx.axes import destination
from fnmesh_worker.onnx.builder import NoFormError, OnnxNode, Subgraph, building
from fnmesh_worker.onnx.values import INT64, Size, Value, factors_of, placeholder

# Their other input only says what the shape of their output does.
_SHAPING = frozenset({"Reshape", "Expand", "Tile"})
# A copy of a row changes nothing in these.
_IDEMPOTENT = frozenset({"ReduceMin", "ReduceMax"})


class _MixesRowsError(Exception):
    """Rows that are added or left out might change the results for the others."""


def batched_results(
    graph: Graph, outlines: Sequence[TensorOutline], batched: Container[int], only_copies: bool
) -> list[bool] | None:
    """Returns whether each result has a row for each row of the `batched` inputs, or None if the rows may
    mix.

    With `only_copies`, the rows may mix in ways that a copy of a row does not change.
    """
    try:
        with building(fuses_loops=False) as builder:
            rows = Size.of(placeholder(INT64, [1]), is_natural=True)
            args = [
                placeholder(dtype, (rows, *shape[1:]) if i in batched else shape)
                for i, (dtype, shape) in enumerate(outlines)
            ]
            results = [_tensor(result) for result in lower(graph, args)]
            _require(not builder.host_calls)
            proof = _Proof(rows, only_copies)
            proof.check([*results, *builder.root.conditions])
            _require(all(proof.axis(x) is None or x.shape[0] is rows for x in results))
            return [proof.axis(x) is not None for x in results]
    except (NoFormError, _MixesRowsError):
        return None


def _require(condition: bool) -> None:
    if not condition:
        raise _MixesRowsError


def _tensor(result: Any) -> Value:
    if not isinstance(result, Value):
        raise _MixesRowsError
    return result if result.substitute is None else result.substitute


class _Proof:
    """A proof that, along a tensor's batch axis, each block of equal size follows from one row of
    the inputs.
    """

    def __init__(self, rows: Size, only_copies: bool) -> None:
        self._rows = rows
        self._only_copies = only_copies

    def axis(self, value: Value) -> int | None:
        axes = [axis for axis, dim in enumerate(value.shape) if self._counts_rows(dim)]
        _require(len(axes) < 2)
        return axes[0] if axes else None

    def _counts_rows(self, dim: int | Size) -> bool:
        return factors_of(dim)[1] == (self._rows,)

    def check(self, values: Sequence[Value]) -> None:
        """Checks all that the values follow from."""
        pending, seen = list(values), set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            _require(value is not self._rows.value)
            pending += [d.value for d in value.shape if isinstance(d, Size) and not self._counts_rows(d)]
            if (node := value.node) is not None:
                is_control_flow = node.op in ("Loop", "If")
                pending += self._check_bodies(node, value) if is_control_flow else self._check_op(node, value)

    def _check_bodies(self, node: OnnxNode, output: Value) -> Iterator[Value]:
        """Checks the bodies of a loop or a branch.

        The condition must be the same for all rows, and each value must keep its batch axis.
        """
        position = node.outputs.index(output) - len(node.outputs)
        bodies = [attr for attr in node.attrs.values() if isinstance(attr, Subgraph)]
        if node.op == "If":
            conditions, links = node.inputs, [[output, *(body.outputs[position] for body in bodies)]]
        else:
            (body,) = bodies
            conditions = [node.inputs[1], body.outputs[0]]
            links = [*map(list, zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs))]
            links.append([output, body.outputs[position]])
        _require(all(self.axis(condition) is None for condition in conditions))
        yield from conditions
        for linked in links:
            # From the end, since what a loop collects gains an axis in front.
            _require(len({None if (axis := self.axis(x)) is None else axis - x.ndim for x in linked}) == 1)
            yield from linked

    def _check_op(self, node: OnnxNode, output: Value) -> list[Value]:
        inputs = [x for x in node.inputs[: 1 if node.op in _SHAPING else None] if x is not None]
        axes, wanted = [self.axis(x) for x in inputs], self.axis(output)
        if node.op == "Tile":
            _require(wanted is None or inputs[0].shape[wanted] in (1, output.shape[wanted]))
        if all(axis is None for axis in axes):
            _require(wanted is None or node.op in ("Expand", "Tile"))
        elif wanted is not None or not (self._only_copies and node.op in _IDEMPOTENT):
            _require(wanted is not None and not (node.op in ("Concat", "GatherElements") and None in axes))
            for position, axis in enumerate(axes):
                _require(axis is None or destination(node, position, axis, wanted) == wanted)
        return inputs
