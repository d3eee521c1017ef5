"""Writes a FunctionDef. The gradients, the graph builder and the GraphDef importer all go through it."""

from collections.abc import Iterable, Mapping

from fnmesh_graph.graph import Ref
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef, OpDef


class FunctionWriter:
    """Knows how a FunctionDef spells its tensors and edges. Its user chooses the names."""

    def __init__(self, name: str = "", description: str = "") -> None:
        self.definition = FunctionDef(signature=OpDef(name=name, description=description))
        self._texts: dict[Ref, str] = {}

    def __contains__(self, tensor: Ref) -> bool:
        return tensor in self._texts

    def add_input(self, tensor: Ref, arg: OpDef.ArgDef, attrs: Mapping[str, AttrValue] | None = None) -> None:
        position = len(self.definition.signature.input_arg)
        self.definition.signature.input_arg.append(arg)
        self._texts[tensor] = arg.name
        for name, value in (attrs or {}).items():
            self.definition.arg_attr[position].attr[name].CopyFrom(value)

    def declare_outputs(self, source: str, name: str, outputs: Iterable[tuple[str, int]]) -> None:
        """Notes that node `source` is written as `name`. Each output is its op's argument and an index."""
        for position, (arg, index) in enumerate(outputs):
            self._texts.setdefault(Ref(source, position), f"{name}:{arg}:{index}")

    def add_node(
        self, node: NodeDef, inputs: Iterable[Ref], after: Iterable[str], is_stateful: bool
    ) -> NodeDef:
        """Adds a copy of a node with these edges, and returns the copy."""
        written = self.definition.node_def.add()
        written.CopyFrom(node)
        written.input[:] = [*(self._texts[tensor] for tensor in inputs), *(f"^{name}" for name in after)]
        self.definition.signature.is_stateful |= is_stateful
        return written

    def add_output(self, tensor: Ref, arg: OpDef.ArgDef) -> None:
        self.definition.signature.output_arg.append(arg)
        self.definition.ret[arg.name] = self._texts[tensor]

    def add_control_output(self, name: str, node: str) -> None:
        self.definition.signature.control_output.append(name)
        self.definition.control_ret[name] = node
