"""Which values of a graph are known while it is traced, and which have to be."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fnmesh_graph import ops, signatures
from fnmesh_graph.graph import Arg, Graph, Node, Ref, Variation
from fnmesh_protos import dtypes, tensors
from fnmesh_worker.execution.routine import LARGE_CONSTANT
from fnmesh_worker.kernels.registry import KERNELS, Backend, backend_of, static_slots
from fnmesh_worker.values.opaque import MISSING

# TensorFlow marks these so as not to fold them before it knows the device. Ours are the same on all.
_STATEFUL_IN_NAME = frozenset({"DeviceIndex", "StatelessRandomGetAlg", "StatelessRandomGetKeyCounterAlg"})
# The attribute of a slice whose position is an ordinary input of the compiled code.
DYNAMIC_POSITION = "dynamic_position"
# For each op that reads or writes a slice, the inputs that say where it lies. Range gives a slice of the
# integers, and Pad is the gradient of Slice.
_POSITION_SLOTS = {
    "Range": (0, 1),
    **dict.fromkeys(("Slice", "Pad"), (1,)),
    **dict.fromkeys(
        ("StridedSlice", "StridedSliceGrad", "TensorStridedSliceUpdate", "ResourceStridedSliceAssign"), (1, 2)
    ),
}


def is_control_flow(node: Node) -> bool:
    return bool(node.bodies) or node.op == ops.RECURSE


def backend(node: Node) -> Backend:
    return Backend.HOST if is_control_flow(node) else backend_of(node.op, node.attrs)


def needs_numpy(node: Node) -> bool:
    return not node.bodies and backend(node) is Backend.HOST


def is_innermost(loop: Node) -> bool:
    """Returns whether a loop holds no loop or call, which could keep compiled code from ever coming back."""
    return all(node.op == ops.CASE or not is_control_flow(node) for node in loop.bodies[0].walk())


def is_traceable(body: Graph) -> bool:
    """Returns whether whatever only NumPy can compute in a loop's body is known in advance."""
    folded = foldable(body)
    return not any(needs_numpy(node) and node.name not in folded for node in body.walk())


def is_scalar_loop(node: Node, values: Sequence[Any]) -> bool:
    """Returns whether a node is a loop that has no size to vary.

    XLA takes its steps a thousand times as fast.
    """
    is_steady = node.op == ops.WHILE and node.varying is not Variation.DATA
    return is_steady and all(getattr(value, "shape", None) == () for value in values)


def is_costly(node: Node) -> bool:
    """Returns whether an op does much work for each element, as a product or a resize does."""
    return node.op in ops.CONTRACTIONS or (node.op in KERNELS and KERNELS[node.op].costly)


def is_pure(node: Node) -> bool:
    if is_control_flow(node) or node.op == ops.MISSING:
        return False
    return node.op in _STATEFUL_IN_NAME or not signatures.signature(node.op).is_stateful


def is_large_constant(node: Node) -> bool:
    return node.op == "Const" and math.prod(tensors.declared(node.attrs["value"])[1]) > LARGE_CONSTANT


def static_inputs(node: Node) -> list[Ref]:
    """Returns the inputs whose values decide a shape."""
    if node.op == ops.CASE:
        positions = {position for body in node.bodies for position in static_args(body)}
        return [node.inputs[position + 1] for position in sorted(positions)]
    if is_control_flow(node):
        return []
    dynamic = _POSITION_SLOTS[node.op] if DYNAMIC_POSITION in node.attrs else ()
    return [node.inputs[slot] for slot in static_slots(node.op, node.attrs) if slot not in dynamic]


def is_moving_slice(node: Node, folded: Container[str]) -> bool:
    """Returns whether a node is a slice with no bound among the `folded` nodes, as `x[i : i + 4]` is."""
    slots = _POSITION_SLOTS.get(node.op)
    return slots is not None and not any(node.inputs[slot].name in folded for slot in slots)


def shape_deciders(graph: Graph) -> set[str]:
    """Returns the nodes and arguments whose values lead to a static input."""
    return _with_sources(graph, {ref.name for node in graph.nodes for ref in static_inputs(node)})


def needed_in_advance(graph: Graph) -> set[str]:
    """Returns the nodes and arguments whose values lead to a static input, or to an op that only
    NumPy has.
    """
    hosted = {node.name for node in graph.nodes if needs_numpy(node)}
    return shape_deciders(graph) | _with_sources(graph, hosted)


def _with_sources(graph: Graph, names: set[str]) -> set[str]:
    for node in reversed(graph.nodes):
        if node.name in names and node.op not in ops.SHAPE_READERS:
            names.update(ref.name for ref in node.inputs)
    return names


def static_args(graph: Graph) -> list[int]:
    deciders = shape_deciders(graph)
    return [position for position, arg in enumerate(graph.args) if arg.name in deciders]


def with_constant_operands(graph: Graph, packs: bool = True) -> Graph:
    """Tells the bodies of a graph's loops and branches which of their arguments are the same in every call.

    A body that the host drives can then keep its weights in the layout that suits its engine, if it `packs`.

    A branch also learns the declared shapes of its operands. It would otherwise take each short vector of
    row splits for a shape, and build a session for every length of it.
    """
    constants = {Ref(arg.name): arg for arg in graph.args if arg.is_constant}
    declarations = graph.declarations()

    def declared(node: Node, body: Graph) -> Graph:
        args = []
        for i, (arg, ref) in enumerate(zip(body.args, node.inputs[node.op == ops.CASE :])):
            if node.op == ops.CASE and ref in declarations:
                arg = replace(arg, shape=declarations[ref].shape)
            if ref in constants and (node.op == ops.CASE or body.passes_through(i)):
                arg = replace(arg, is_constant=True, may_pack=packs and constants[ref].may_pack)
            args.append(arg)
        return replace(body, args=tuple(args))

    nodes = [
        replace(node, bodies=tuple(declared(node, body) for body in node.bodies))
        if node.op in (ops.WHILE, ops.CASE)
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes))


def from_variables(graph: Graph) -> dict[Ref, Arg]:
    """Declares the tensors that follow from variables and constants alone, as normalized filters do."""
    found = {
        Ref(arg.name): arg
        for arg in graph.args
        if arg.has_fixed_shape or (arg.dtype == dtypes.RESOURCE and not arg.resizes)
    }
    for node in graph.nodes:
        if node.varying is not Variation.DATA and (node.op == ops.CASE or not is_control_flow(node)):
            is_derived = all(ref in found for ref in node.inputs)
            for ref, dtype in zip(node.outputs, node.dtypes):
                if is_derived or (dtype == dtypes.RESOURCE and node.inputs[0] in found):
                    found[ref] = Arg(node.name, dtype, has_fixed_shape=True)
    return found


def invariant_pushes(body: Graph) -> dict[int, Ref]:
    """Returns the lists to which a loop only appends the same value at every step, by position, and that
    value.

    For its gradient, TensorFlow has a loop record its weights in this way.
    """
    invariant = {
        arg.name for i, arg in enumerate(body.args) if body.passes_through(i) and arg.dtype != dtypes.VARIANT
    }
    for node in body.nodes:
        repeats = node.op == "ReadVariableOp" or is_pure(node)
        if repeats and invariant.issuperset(node.sources) and all(map(dtypes.is_numeric, node.dtypes)):
            invariant.add(node.name)
    return {position: item for position, item in pushes(body).items() if item.name in invariant}


def pushes(body: Graph) -> dict[int, Ref]:
    """Returns the lists to which a loop only appends one item at every step, by position, and that item."""
    uses = Counter([*body.results, *(ref for node in body.nodes for ref in node.inputs)])
    appends = {Ref(node.name): node.inputs for node in body.nodes if node.op == "TensorListPushBack"}
    found = {}
    for position, (arg, result) in enumerate(zip(body.args, body.results)):
        if result in appends:
            items, item = appends[result]
            if items == Ref(arg.name) and uses[items] == uses[result] == 1:
                found[position] = item
    return found


def unused_results(graph: Graph, positions: Container[int]) -> set[Ref]:
    """Returns those of the results at `positions` that no node uses, and that are no other result."""
    others = {ref for i, ref in enumerate(graph.results) if i not in positions}
    return set(graph.results).difference(others, *(node.inputs for node in graph.nodes))


def volume(shape: Any) -> float:
    """Returns the size of the tensor that a static input asks for, if it could be a shape."""
    if shape is MISSING or shape.size > tensors.MAX_RANK or shape.dtype.kind not in "iu":
        return 0
    return abs(math.prod(size or 1 for size in np.ravel(shape).tolist()))


def foldable(graph: Graph, excluded: Container[str] = (), with_branches: bool = False) -> set[str]:
    """Returns the nodes whose values follow from small constants and from shapes alone."""
    found: set[str] = set()
    for node in graph.nodes:
        if node.name in excluded:
            continue
        if node.op in ops.SHAPE_READERS:
            folds = dtypes.is_numeric(node.attrs["T"])
        else:
            folds = all(ref.name in found for ref in node.inputs) and _can_fold(node, with_branches)
        if folds:
            found.add(node.name)
    return found


def _can_fold(node: Node, with_branches: bool) -> bool:
    if node.op == ops.CASE:
        return with_branches and all(_can_fold(inner, True) for body in node.bodies for inner in body.nodes)
    return is_pure(node) and backend(node) is not Backend.XLA and not is_large_constant(node)
