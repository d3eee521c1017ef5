"""Parts the body of a loop or branch, with its gradient added, into a forward and a backward function.

Nothing stateful runs twice. What the backward part needs of the forward one is computed again if it
follows from values that the caller still has, and is otherwise saved.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fnmesh_graph import signatures
from fnmesh_graph.gradients.body import Body, Value
from fnmesh_graph.gradients.functions import NESTING
from fnmesh_graph.gradients.registry import Site
from fnmesh_graph.graph import Node, Ref

# Their results are far smaller than their inputs, and so are saved in their place.
_MEASURES = frozenset({"Shape", "Size", "Rank", "TensorListLength"})


class Residuals:
    def __init__(self, op: Site, body: Body, args: Sequence[Value], fixed: Mapping[Ref, Value]) -> None:
        """Made before the gradient is added. `fixed` has the caller's value for each unchanging argument."""
        self._op, self._body, self._fixed = op, body, fixed
        self._args = {arg.ref.name for arg in args}
        self._boundary = body.add(Node("backward", "NoOp"))
        self._may_read_outside = not op.functions.writes(op.node)
        self._copied: list[Node] = []
        self._twins: dict[Ref, Ref] = {}
        self._results: Sequence[Value] = ()
        self.effects = list(body.effects)  # those of the forward part
        self.saved: list[Value] = []
        self.captured: dict[Ref, Value] = {}  # what the caller passes in place of a forward value

    def settle(self, results: Sequence[Value]) -> None:
        """Works out what the backward part needs for its results."""
        body, self._results = self._body, results
        forward = body.nodes[: body.nodes.index(self._boundary)]
        reads = {node.name for node in forward if self._is_fixed_read(node)}
        lost = self._args - {ref.name for ref in self._fixed}
        for node in forward:
            is_pure = node.op not in NESTING and not signatures.signature(node.op).is_stateful
            if node.name not in reads and not (is_pure and lost.isdisjoint(ref.name for ref in node.inputs)):
                lost.add(node.name)
        needed = dict.fromkeys(result.ref for result in results)
        effects = set(body.effects[len(self.effects) :])
        kept, measures = [], []
        for node in reversed(body.nodes):
            if node.name in lost or not (node.name in effects or any(ref in needed for ref in node.outputs)):
                continue
            if node.name in reads:
                self.captured[node.outputs[0]] = self._read_outside(node)
                continue
            kept.append(node)
            if node.op in _MEASURES and node.inputs[0].name in lost:
                measures.append(node)
            else:
                needed.update(dict.fromkeys(node.inputs))
        self.captured.update((ref, value) for ref, value in self._fixed.items() if ref in needed)
        saved = [ref for ref in needed if ref.name in lost]
        saved += self._save_measures(measures, needed)
        self.saved = [body.value(ref) for ref in saved]
        self._copied = [node for node in reversed(kept) if self._twins.keys().isdisjoint(node.outputs)]

    def _save_measures(self, measures: Sequence[Node], saved: Collection[Ref]) -> list[Ref]:
        firsts: dict[object, Ref] = {}
        for node in measures:
            if node.inputs[0] not in saved:
                (output,) = node.outputs
                self._twins[output] = firsts.setdefault((node.op, node.inputs, node.dtypes), output)
        return list(firsts.values())

    def _is_fixed_read(self, node: Node) -> bool:
        return self._may_read_outside and node.op == "ReadVariableOp" and node.inputs[0] in self._fixed

    def _read_outside(self, read: Node) -> Value:
        """Reads a variable once for all steps, before anything that follows the loop can write it."""
        outer, site = self._op.body, self._op.node
        name, handle = f"{site.name}/grad/{read.name}", self._fixed[read.inputs[0]].ref
        with outer.before(site):
            copy = outer.add(replace(read, name=name, inputs=(handle,), after=site.after, beside=()))
        return outer.value(copy.outputs[0])

    def replay(self, target: Body, given: Mapping[Ref, Value]) -> list[Value]:
        """Copies the backward part. `given` has its seeds and the saved and captured values."""
        values = {**given, **{ref: given[first] for ref, first in self._twins.items()}}
        names: dict[str, str] = {}
        for node in self._copied:
            inputs = tuple(values[ref].ref for ref in node.inputs)
            after, beside = (
                tuple(names[n] for n in group if n in names) for group in (node.after, node.beside)
            )
            copy = target.add(replace(node, inputs=inputs, after=after, beside=beside))
            names[node.name] = copy.name
            values.update(zip(node.outputs, map(target.value, copy.outputs)))
        target.effects += [names[name] for name in self._body.effects[len(self.effects) :]]
        return [values[result.ref] for result in self._results]
