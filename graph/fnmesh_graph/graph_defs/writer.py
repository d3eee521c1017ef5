"""Writes nodes out as FunctionDefs, and knows the dtype of every tensor."""

import itertools
import re
from collections.abc import Iterable, Sequence

from fnmesh_graph.building.names import UniqueNames, argument_name
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import CARRIED, FINAL, JOIN, ImportedNode, typed, unique
from fnmesh_protos.tf.graph_pb2 import FunctionDef, NameAttrList


def captures(nodes: Sequence[ImportedNode], results: Iterable[Ref]) -> list[Ref]:
    """The tensors that some nodes take from outside."""
    own = {node.name for node in nodes}
    used = dict.fromkeys([*(ref for node in nodes for ref in node.operands), *results])
    return [ref for ref in used if ref.name not in own]


class Writer:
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
        """Every node runs. Control edges from outside are left to the caller."""
        function = FunctionDef()
        signature = function.signature
        signature.name = name
        names = UniqueNames(node.name for node in nodes)
        texts = {}
        for ref in args:
            texts[ref] = names.claim(argument_name(ref.name.removesuffix(":0")))
            signature.input_arg.add(name=texts[ref], type=typed(self.dtypes[ref]).type)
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
            inputs = [*(texts[ref] for ref in node.inputs), *(f"^{written[source]}" for source in after)]
            node_def = function.node_def.add(name=own, op=node.op, input=inputs, device=node.device)
            for attr, value in node.attrs.items():
                node_def.attr[attr].CopyFrom(value)
            for i, slot in enumerate(self.catalog.outputs(node)):
                texts[Ref(node.name, i)] = f"{own}:{slot.arg.name}:{slot.position}"
            for source in (*data, *after):
                unused.pop(source, None)
            if node.op != "Const":
                unused[node.name] = None
            signature.is_stateful |= self.catalog.signature(node).is_stateful
        for position, ref in enumerate(results):
            output = signature.output_arg.add(
                name=names.claim(f"output_{position}"), type=typed(self.dtypes[ref]).type
            )
            function.ret[output.name] = texts[ref]
            unused.pop(ref.name, None)
        for effect in unique([*unused, *(target for target in targets if target in written)]):
            signature.control_output.append(written[effect])
            function.control_ret[written[effect]] = written[effect]
        return function
