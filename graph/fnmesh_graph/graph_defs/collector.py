"""Gathers imported nodes into functions, and knows the dtype of every tensor."""

import itertools
import re
from collections.abc import Iterable, Sequence

from fnmesh_graph.building.names import UniqueNames, argument_name
from fnmesh_graph.building.writer import FunctionWriter
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import CARRIED, FINAL, JOIN, ImportedNode, typed, unique
from fnmesh_protos.tf.graph_pb2 import FunctionDef, NameAttrList, NodeDef, OpDef


def captures(nodes: Sequence[ImportedNode], results: Iterable[Ref]) -> list[Ref]:
    """Returns the tensors that some nodes take from outside."""
    own = {node.name for node in nodes}
    used = dict.fromkeys([*(ref for node in nodes for ref in node.operands), *results])
    return [ref for ref in used if ref.name not in own]


class FunctionCollector:
    """Collects the branches and loop bodies of one function."""

    def __init__(self, name: str, catalog: Catalog) -> None:
        self._name = name
        self.catalog = catalog
        self.dtypes: dict[Ref, int] = {}
        self.bodies: list[FunctionDef] = []
        self.serials = itertools.count()

    def declare(self, node: ImportedNode) -> ImportedNode:
        """Notes the dtypes of a node's outputs."""
        if node.op in (JOIN, CARRIED, FINAL):
            self.dtypes[node.output] = self.dtypes[node.inputs[node.op == JOIN]]
        else:
            self.dtypes.update(
                (Ref(node.name, i), slot.dtype) for i, slot in enumerate(self.catalog.outputs(node))
            )
        return node

    def identity(self, node: ImportedNode, value: Ref) -> ImportedNode:
        attrs = {"T": typed(self.dtypes[value])}
        return ImportedNode(
            node.name, "Identity", (value,), attrs=attrs, frame=node.frame, guards=node.guards
        )

    def body(
        self, role: str, args: Sequence[Ref], nodes: Sequence[ImportedNode], results: Sequence[Ref]
    ) -> NameAttrList:
        name = f"{self._name}/{role}_{len(self.bodies)}"
        self.bodies.append(self.function(name, args, nodes, results))
        return NameAttrList(name=name)

    def function(
        self,
        name: str,
        args: Sequence[Ref],
        nodes: Sequence[ImportedNode],
        results: Sequence[Ref],
        targets: Iterable[str] = (),
    ) -> FunctionDef:
        """Writes some nodes as a function.

        Every node runs. Control edges from outside are left to the caller.
        """
        writer, names = FunctionWriter(name), UniqueNames(node.name for node in nodes)

        def argument(name: str, tensor: Ref) -> OpDef.ArgDef:
            return OpDef.ArgDef(name=names.claim(name), type=typed(self.dtypes[tensor]).type)

        for ref in args:
            writer.add_input(ref, argument(argument_name(ref.name.removesuffix(":0")), ref))
        written: dict[str, str] = {}
        unused: dict[str, None] = {}
        for node in nodes:
            data = {ref.name for ref in node.inputs}
            after = [source for source in unique(node.after) if source in written and source not in data]
            if node.op == "NoOp" and not after:
                continue
            own = written[node.name] = (
                names.claim(re.sub(":+", "/", node.name)) if ":" in node.name else node.name
            )
            node_def, controls = (
                NodeDef(name=own, op=node.op, device=node.device),
                map(written.__getitem__, after),
            )
            added = writer.add_node(node_def, node.inputs, controls, self.catalog.signature(node).is_stateful)
            for attr, value in node.attrs.items():
                added.attr[attr].CopyFrom(value)
            writer.declare_outputs(
                node.name, own, [(slot.arg.name, slot.position) for slot in self.catalog.outputs(node)]
            )
            for source in (*data, *after):
                unused.pop(source, None)
            if node.op != "Const":
                unused[node.name] = None
        for position, ref in enumerate(results):
            writer.add_output(ref, argument(f"output_{position}", ref))
            unused.pop(ref.name, None)
        for effect in unique([*unused, *(target for target in targets if target in written)]):
            writer.add_control_output(written[effect], written[effect])
        return writer.definition
