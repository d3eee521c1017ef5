"""The nodes that the importer's passes hand to each other, in lists where each follows its inputs.

A node that a pass adds has a colon in its name. No name in a GraphDef has one, so they cannot clash.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fnmesh_graph import ops
from fnmesh_graph.graph import Ref
from fnmesh_protos import tensors
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import TensorShapeProto

# An argument, with the attribute `T` and perhaps `shape`.
ARG = "_Arg"
# The value of the branch that ran. Its inputs are the selector, then a value for each branch.
JOIN = "_Join"
# A loop variable. Its inputs are its first value and its next one.
CARRIED = "_Carried"
# The last value of a loop variable. Its inputs are the variable and the loop's condition.
FINAL = "_Final"

RECORDED_SHAPES = "_output_shapes"

SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})
ENTERS = frozenset({"Enter", "RefEnter"})
BACK_EDGES = frozenset({"NextIteration", "RefNextIteration"})
MERGES = frozenset({"Merge", "RefMerge"})

# The shared_name that gives a new variable at every run.
ANONYMOUS = AttrValue(s=ops.ANONYMOUS.encode())


class Guard(NamedTuple):
    """A condition for a node to run: the selector picks this one of so many branches. False is branch 0."""

    selector: Ref
    branch: int
    branches: int


@dataclass(frozen=True, slots=True)
class ImportedNode:
    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    after: tuple[str, ...] = ()
    attrs: Mapping[str, AttrValue] = field(default_factory=dict)
    device: str = ""
    # Set by `regions.py`: the innermost loop, and the conditions within it, outermost first.
    frame: str = ""
    guards: tuple[Guard, ...] = ()

    @property
    def output(self) -> Ref:
        return Ref(self.name)

    @property
    def operands(self) -> tuple[Ref, ...]:
        """The tensors that it needs, whether to compute or to know if it runs."""
        return (*self.inputs, *(guard.selector for guard in self.guards))

    @property
    def sources(self) -> tuple[str, ...]:
        return (*(ref.name for ref in self.operands), *self.after)

    def flag(self, name: str) -> bool:
        return name in self.attrs and self.attrs[name].b

    def recorded_shape(self, output: int = 0) -> TensorShapeProto:
        """Returns the shape that the graph's author inferred for an output, or else an unknown one."""
        shapes = self.attrs.get(RECORDED_SHAPES, AttrValue()).list.shape
        return shapes[output] if output < len(shapes) else TensorShapeProto(unknown_rank=True)

    def becoming(self, op: str, *inputs: Ref, **attrs: AttrValue) -> Self:
        """Returns another op under the same name, after the same nodes."""
        return replace(self, op=op, inputs=inputs, attrs=attrs)

    def helper(self, role: str, op: str, *inputs: Ref, **attrs: AttrValue) -> Self:
        """Returns a new node beside this one, after the same nodes."""
        return replace(self, name=f"{self.name}:{role}", op=op, inputs=inputs, attrs=attrs)

    def constant(self, role: str, value: Tensor) -> Self:
        tensor = tensors.to_proto(value)
        return self.helper(role, "Const", value=AttrValue(tensor=tensor), dtype=typed(tensor.dtype))

    def passing(self, value: Ref, after: "ImportedNode") -> Self:
        """Returns an Identity under the same name, which hands a value on once another node has run."""
        return replace(self, op="Identity", inputs=(value,), attrs={}, after=(after.name,))


def typed(number: Any) -> AttrValue:
    return AttrValue(type=number)


def type_list(numbers: Iterable[Any]) -> AttrValue:
    return AttrValue(list=AttrValue.ListValue(type=numbers))


def int32(value: int | Sequence[int]) -> Tensor:
    return np.array(value, np.int32)


def unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def gate(node: ImportedNode, inputs: Iterable[Ref]) -> list[ImportedNode]:
    """Nodes of which the last runs when `node` could, as far as its control edges and these inputs go."""
    # An edge from a Switch itself would not say which of its outputs is meant.
    taps = [ImportedNode(f"{node.name}:input_{i}", "Identity", (ref,)) for i, ref in enumerate(inputs)]
    return [
        *taps,
        ImportedNode(f"{node.name}:ready", "NoOp", after=(*node.after, *(tap.name for tap in taps))),
    ]


def origins(nodes: Iterable[ImportedNode]) -> dict[Ref, Ref]:
    """Maps each tensor that is only another one handed on to the tensor at the start of the chain."""
    found: dict[Ref, Ref] = {}
    for node in nodes:
        for slot, ref in _handed_on(node):
            found[Ref(node.name, slot)] = found.get(ref, ref)
    return found


def _handed_on(node: ImportedNode) -> Iterator[tuple[int, Ref]]:
    if node.op in ("Identity", "RefIdentity", "IdentityN") or (
        node.op in ENTERS and node.flag("is_constant")
    ):
        yield from enumerate(node.inputs)
    elif node.op in SWITCHES:
        yield from ((slot, node.inputs[0]) for slot in range(branch_count(node)))


def branch_count(switch: ImportedNode) -> int:
    return switch.attrs["num_outs"].i if switch.op == "_SwitchN" else 2
