"""A graph's ops and functions, under the names and containers that they will have on the mesh."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from google.protobuf import text_format

from fnmesh_graph import asset_ops, attrs, ops, signatures
from fnmesh_graph.graph_defs.nodes import ARG, ImportedNode
from fnmesh_graph.library import no_kernels
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, FunctionDefLibrary, NodeDef, OpDef

REF_VARIABLES = frozenset({"Variable", "VariableV2"})
REF_TABLES = frozenset({"HashTable", "MutableHashTable", "MutableHashTableOfTensors"})
_TABLES = REF_TABLES | {f"{op}V2" for op in REF_TABLES} | {"MutableDenseHashTableV2"}
RESOURCES = REF_VARIABLES | _TABLES | ops.PLAIN_HANDLES

_REF_OFFSET = 100
_PRIVATE_OPS = {
    ARG: text_format.Parse('output_arg { name: "output" type_attr: "T" }', OpDef()),
    "_SwitchN": text_format.Parse(
        """input_arg { name: "data" type_attr: "T" } input_arg { name: "output_index" type: DT_INT32 }
        output_arg { name: "outputs" type_attr: "T" number_attr: "num_outs" }""",
        OpDef(),
    ),
    **{op: signatures.signature(op) for op in (asset_ops.INITIALIZE_FROM_TEXT, asset_ops.LOAD_FOREST)},
}


class OutputSlot(NamedTuple):
    """One tensor among a node's inputs or outputs."""

    arg: OpDef.ArgDef
    position: int  # within the argument, which may be a list
    dtype: int


class Catalog:
    def __init__(self, library: FunctionDefLibrary, container: str, prefix: str, clear_devices: bool) -> None:
        self._container = attrs.as_bytes(container)
        self._prefix = prefix
        self._clear_devices = clear_devices
        self._written = {prefix + function.signature.name: function for function in library.function}
        self._adapted: dict[str, FunctionDef] = {}
        self.gradients = {
            prefix + link.function_name: prefix + link.gradient_func for link in library.gradient
        }

    def is_function(self, name: str) -> bool:
        return name in self._written

    def function(self, name: str) -> FunctionDef:
        if name not in self._written:
            raise not_found(f"the graph calls {name!r}, which its library lacks; export it with its library")
        if name not in self._adapted:
            function = FunctionDef()
            function.CopyFrom(self._written[name])
            for node in function.node_def:
                self._adapt(node, function.signature.name)
            function.signature.name = name
            self._adapted[name] = function
        return self._adapted[name]

    def adapted(self, node: NodeDef) -> NodeDef:
        """Returns a node of the main graph under its names on the mesh."""
        if node.op == "Const":
            # Its value may be large, and it names no function or resource.
            return node
        copy = NodeDef()
        copy.CopyFrom(node)
        self._adapt(copy, "")
        return copy

    def node(self, written: NodeDef) -> ImportedNode:
        """Returns a node without its edges."""
        dropped = ("_class",) if self._clear_devices else ()
        kept = {name: written.attr[name] for name in written.attr if name not in dropped}
        device = "" if self._clear_devices else written.device
        return ImportedNode(written.name, written.op, attrs=kept, device=device)

    def _adapt(self, node: NodeDef, function: str) -> None:
        if self._clear_devices:
            node.device = ""
            node.attr.pop("_class", None)
        if node.op in RESOURCES:
            self._name_resource(node, function)
        if prefix := self._prefix:
            if not signatures.is_op(node.op) and prefix + node.op in self._written:
                node.op = prefix + node.op
            _rename_callees(node.attr.values(), prefix)

    def _name_resource(self, node: NodeDef, function: str) -> None:
        if node.op != "VarHandleOp" and not node.attr["shared_name"].s:
            sharing = node.attr.get("use_node_name_sharing")
            by_name = node.op in REF_VARIABLES or (sharing is not None and sharing.b)
            private = "/".join(filter(None, ["unnamed", function, node.name]))
            node.attr["shared_name"].s = (node.name if by_name else private).encode()
        if self._container:
            own = node.attr["container"].s
            node.attr["container"].s = self._container + b"/" + own if own else self._container

    def knows(self, op: str) -> bool:
        return signatures.is_op(op) or op in _PRIVATE_OPS or op in self._written

    def signature(self, node: ImportedNode) -> OpDef:
        if node.op in _PRIVATE_OPS:
            return _PRIVATE_OPS[node.op]
        if signatures.is_op(node.op):
            return signatures.signature(node.op)
        if node.op not in self._written:
            raise no_kernels({node.op: node.name})
        return self._written[node.op].signature

    def attr(self, node: ImportedNode, name: str) -> AttrValue:
        if name in node.attrs:
            return node.attrs[name]
        for declared in self.signature(node).attr:
            if declared.name == name and declared.HasField("default_value"):
                return declared.default_value
        raise not_found(f"{node.op} needs the attribute {name!r}; set it").at(node=node.name)

    def inputs(self, node: ImportedNode) -> list[OutputSlot]:
        return self._slots(node, self.signature(node).input_arg)

    def outputs(self, node: ImportedNode) -> list[OutputSlot]:
        return self._slots(node, self.signature(node).output_arg)

    def _slots(self, node: ImportedNode, args: Iterable[OpDef.ArgDef]) -> list[OutputSlot]:
        slots: list[OutputSlot] = []
        for arg in args:
            if arg.type_list_attr:
                numbers = list(self.attr(node, arg.type_list_attr).list.type)
            else:
                count = self.attr(node, arg.number_attr).i if arg.number_attr else 1
                if not 0 <= count <= signatures.MAX_LIST_LENGTH:
                    limit = signatures.MAX_LIST_LENGTH
                    raise invalid(f"{arg.number_attr} is {count}; it must be 0 to {limit}").at(node=node.name)
                numbers = [self.attr(node, arg.type_attr).type if arg.type_attr else arg.type] * count
            slots += (OutputSlot(arg, i, number % _REF_OFFSET) for i, number in enumerate(numbers))
        return slots


def resource_name(given: Mapping[str, AttrValue]) -> str:
    """Returns the container and shared_name in the attributes of a variable or table, joined by a slash."""
    parts = (given[name].s for name in ("container", "shared_name") if name in given)
    return b"/".join(filter(None, parts)).decode(errors="surrogateescape")


def _rename_callees(values: Iterable[AttrValue], prefix: str) -> None:
    for value in values:
        for callee in attrs.functions_in(value):
            callee.name = prefix + callee.name
            _rename_callees(callee.attr.values(), prefix)
