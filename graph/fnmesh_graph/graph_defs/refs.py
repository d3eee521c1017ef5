"""Turns ref variables into resource variables.

Every tensor that was a reference carries the variable's handle instead, and a node that wants the value
reads it when that node is ready to run. A variable's snapshot (`v/read`) shares the variable's memory in
TensorFlow 1, and programs rely on seeing updates through it, so it counts as a reference too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fnmesh_graph import signatures
from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import REF_VARIABLES, Catalog
from fnmesh_graph.graph_defs.nodes import (
    ANONYMOUS,
    ENTERS,
    MERGES,
    SWITCHES,
    ImportedNode,
    branch_count,
    gate,
)
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.errors import unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import TensorShapeProto

VARIABLES = REF_VARIABLES | {"TemporaryVariable"}
_RELAYS = frozenset({"RefSwitch", "RefEnter", "RefExit", "RefMerge", "RefNextIteration", "RefIdentity"})
_IRREGULAR_FORMS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
    "DestroyTemporaryVariable": "ReadVariableOp",
}
_FAMILIES = ("Apply", "SparseApply", "Scatter", "CountUpTo", "StridedSliceAssign")


def resource_form(op: str) -> str | None:
    """Returns the op that does to a handle what this one does to a reference."""
    if op.startswith(_FAMILIES) and signatures.is_op(f"Resource{op}"):
        return f"Resource{op}"
    return _IRREGULAR_FORMS.get(op)


def lower_refs(cut: Cut, catalog: Catalog) -> Cut:
    nodes = [
        replace(node, op=node.op.removeprefix("Ref")) if node.op in _RELAYS else node for node in cut.nodes
    ]
    if not any(node.op in VARIABLES or resource_form(node.op) for node in nodes):
        return cut._replace(nodes=nodes)
    lowering = _Lowering(cut, catalog)
    lowered = [new for node in nodes for new in lowering.lower(node)]
    return cut._replace(nodes=lowered, results=[lowering.shared_reads.get(ref, ref) for ref in cut.results])


def _owners(
    nodes: Sequence[ImportedNode], catalog: Catalog, shared: frozenset[str]
) -> dict[Ref, ImportedNode]:
    """Returns the variable behind each reference, counting the snapshots of the `shared` variables."""
    owners: dict[Ref, ImportedNode] = {}
    for node in nodes:
        if node.op in VARIABLES:
            owners[node.output] = node
        elif node.inputs and (owner := owners.get(node.inputs[0])):
            if node.op in SWITCHES:
                owners.update((Ref(node.name, slot), owner) for slot in range(branch_count(node)))
            elif (
                node.op == "RefIdentity"
                or (node.op in ENTERS and node.flag("is_constant"))
                or (node.op == "Identity" and node.inputs[0].name in shared and not node.after)
                or (resource_form(node.op) and catalog.outputs(node)[0].arg.is_ref)
            ):
                owners[node.output] = owner
    return owners


def _selectors(nodes: Sequence[ImportedNode]) -> set[Ref]:
    direct = {node.inputs[1] for node in nodes if node.op in SWITCHES}
    return direct | {node.inputs[0] for node in nodes if node.op == "Identity" and node.output in direct}


class _Lowering:
    def __init__(self, cut: Cut, catalog: Catalog) -> None:
        self._catalog = catalog
        strict = _owners(cut.nodes, catalog, frozenset())
        updates = [
            node for node in cut.nodes if resource_form(node.op) and node.op != "IsVariableInitialized"
        ]
        written = frozenset(strict[ref].name for node in updates for ref in self._refs(node) if ref in strict)
        self._owners = _owners(cut.nodes, catalog, written)
        # All the Switches of one conditional must see one value.
        self._selectors = _selectors(cut.nodes)
        self._results = set(cut.results)
        self.shared_reads: dict[Ref, Ref] = {}

    def _refs(self, node: ImportedNode) -> list[Ref]:
        return [ref for ref, slot in zip(node.inputs, self._catalog.inputs(node)) if slot.arg.is_ref]

    def lower(self, node: ImportedNode) -> Iterator[ImportedNode]:
        if node.op in VARIABLES:
            yield self._handle(node)
        elif form := resource_form(node.op):
            yield from self._update(node, form)
        elif node.output in self._owners:
            yield from self._with_reads(node, handles=1)
        elif (
            node.op == "Identity" and node.inputs[0] in self._owners and node.inputs[0] not in self._selectors
        ):
            yield node.becoming("ReadVariableOp", *node.inputs, dtype=self._dtype(node.inputs[0]))
        else:
            yield from self._with_reads(node, handles=0)
        if node.output in self._results and node.output in self._owners:
            yield from self._shared_read(node.output)

    def _dtype(self, ref: Ref) -> AttrValue:
        return self._owners[ref].attrs["dtype"]

    def _handle(self, node: ImportedNode) -> ImportedNode:
        shape = self._catalog.attr(node, "shape")
        if node.op == "Variable" and not shape.shape.dim:
            # The first Variable op could not tell a scalar from an unknown shape.
            shape = AttrValue(shape=TensorShapeProto(unknown_rank=True))
        naming = {name: node.attrs[name] for name in ("container", "shared_name") if name in node.attrs}
        attrs = {"shared_name": ANONYMOUS, **naming}
        return node.becoming("VarHandleOp", dtype=node.attrs["dtype"], shape=shape, **attrs)

    def _update(self, node: ImportedNode, form: str) -> Iterator[ImportedNode]:
        handles = self._refs(node)
        for ref in handles:
            if ref not in self._owners:
                raise unimplemented(
                    f"{node.op} needs a variable, but {ref.name!r} is fed, or is chosen by a branch or "
                    "carried by a loop; apply the op to the variable itself"
                ).at(node=node.name)
        given = {"dtype": self._dtype(handles[0]), **node.attrs}
        if node.op == "Assign":
            given["validate_shape"] = self._catalog.attr(node, "validate_shape")
        attrs = {
            attr.name: given[attr.name] for attr in signatures.signature(form).attr if attr.name in given
        }
        *reads, update = self._with_reads(replace(node, op=form, attrs=attrs), len(handles))
        yield from reads
        if node.output in self._owners:
            yield (update := replace(update, name=f"{node.name}:update"))
            yield node.passing(handles[0], update)
        else:
            yield update

    def _with_reads(self, node: ImportedNode, handles: int) -> Iterator[ImportedNode]:
        """Yields the node, last, with a value for each reference after the first `handles` inputs."""
        wanted = dict.fromkeys(ref for ref in node.inputs[handles:] if ref in self._owners)
        if not wanted:
            yield node
            return
        after: tuple[str, ...] = ()
        # A Merge does not wait for all its inputs.
        if node.op not in MERGES:
            yield from (waits := gate(node, node.inputs))
            after = (waits[-1].name,)
        values = {}
        for position, ref in enumerate(wanted):
            if ref in self._selectors:
                yield from self._shared_read(ref)
                values[ref] = self.shared_reads[ref]
            else:
                yield (read := self._read(f"{node.name}:read_{position}", ref, after))
                values[ref] = read.output
        yield replace(
            node, inputs=(*node.inputs[:handles], *(values.get(r, r) for r in node.inputs[handles:]))
        )

    def _shared_read(self, ref: Ref) -> Iterator[ImportedNode]:
        if ref not in self.shared_reads:
            yield (read := self._read(f"{ref.name}:value_{ref.output}", ref, ()))
            self.shared_reads[ref] = read.output

    def _read(self, name: str, ref: Ref, after: tuple[str, ...]) -> ImportedNode:
        return ImportedNode(name, "ReadVariableOp", (ref,), after, {"dtype": self._dtype(ref)})
