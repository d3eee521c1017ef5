"""Splits a restore op into small cuts that take the checkpoint's tensors as arguments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs import calls, selection
from fnmesh_graph.graph_defs.catalog import RESOURCES, Catalog, resource_name
from fnmesh_graph.graph_defs.nodes import ARG, ImportedNode, origins, typed
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE

_RESTORE = "RestoreV2"
_OLD_RESTORES = frozenset({"Restore", "RestoreSlice"})
# They take a resource and leave it as it is.
_HARMLESS = frozenset({
    "Identity", "IdentityN", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter", "ReadVariableOp",
    "VariableShape", "VarIsInitializedOp", "IsVariableInitialized",
})  # fmt: skip


class SavedTensor(NamedTuple):
    """A tensor to read from the checkpoint."""

    key: str
    slice_spec: str  # empty for all of it, or the whole shape and a part, as in "10 4 0,5:-"
    dtype: DType


class RestoreCut(NamedTuple):
    cut: Cut
    tensors: tuple[SavedTensor, ...]  # one for each argument
    resource: str


def split(cut: Cut, catalog: Catalog) -> Iterator[RestoreCut]:
    """Yields one piece for each variable or table that the cut writes."""
    cut = calls.inline(cut, catalog)
    nodes = {node.name: node for node in cut.nodes}
    found = origins(cut.nodes)
    saved: dict[str, SavedTensor] = {}
    writers: dict[str, list[str]] = {}
    sequenced: set[str] = set()  # nodes that wait for a read or a write
    loose: dict[str, ImportedNode] = {}
    for node in cut.nodes:
        if node.op in _OLD_RESTORES:
            cause = "the model reads checkpoints in the format from before TensorFlow 1.0"
            raise unimplemented(f"{cause}; save it again with a newer tf.train.Saver").at(node=node.name)
        if node.op == _RESTORE:
            listed = _saved_tensors(node, nodes, found, catalog)
            saved.update((f"{node.name}:{slot}", tensor) for slot, tensor in enumerate(listed))
        inputs = tuple(_fed(found.get(ref, ref), nodes) or ref for ref in node.inputs)
        # Those edges would pull other variables into a piece.
        after = tuple(name for name in node.after if name not in sequenced)
        if resource := _written(node, catalog):
            earlier = writers.setdefault(found.get(resource, resource).name, [])
            after = (*after, *earlier[-1:])
            earlier.append(node.name)
        if resource or node.op == _RESTORE or not sequenced.isdisjoint(node.sources):
            sequenced.add(node.name)
        loose[node.name] = replace(node, inputs=inputs, after=after)
    positions = {name: position for position, name in enumerate(nodes)}
    for handle, targets in writers.items():
        members = selection.in_order(selection.reach(targets, loose.get), positions)
        taken = {ref.name: saved[ref.name] for node in members for ref in node.inputs if ref.name in saved}
        args = [
            ImportedNode(name, ARG, attrs={"T": typed(dtypes.to_enum(item.dtype))})
            for name, item in taken.items()
        ]
        name = resource_name(nodes[handle].attrs) if nodes[handle].op in RESOURCES else handle
        yield RestoreCut(Cut(args, members, [], targets), tuple(taken.values()), name)


def _fed(ref: Ref, nodes: Mapping[str, ImportedNode]) -> Ref | None:
    return Ref(f"{ref.name}:{ref.output}") if nodes[ref.name].op == _RESTORE else None


def _written(node: ImportedNode, catalog: Catalog) -> Ref | None:
    """Returns the first resource that a node may change."""
    if node.op in _HARMLESS:
        return None
    slots = zip(node.inputs, catalog.inputs(node))
    return next((ref for ref, slot in slots if slot.arg.is_ref or slot.dtype == DT_RESOURCE), None)


def _saved_tensors(
    restore: ImportedNode, nodes: Mapping[str, ImportedNode], found: Mapping[Ref, Ref], catalog: Catalog
) -> Sequence[SavedTensor]:
    types = [dtypes.from_enum(slot.dtype) for slot in catalog.outputs(restore)]
    columns = []
    for ref in restore.inputs[1:]:
        source = nodes[found.get(ref, ref).name]
        if source.op != "Const":
            cause = "the keys to restore are computed, so they are not known before the graph runs"
            raise unimplemented(f"{cause}; save the model with a standard saver").at(node=restore.name)
        value = catalog.attr(source, "value").tensor
        if tensors.declared(value) != (dtypes.STRING, (len(types),)):
            raise invalid(f"{source.name!r} must hold {len(types)} strings, one for each dtype").at(
                node=restore.name
            )
        columns.append([text.decode(errors="surrogateescape") for text in tensors.from_proto(value)])
    return [SavedTensor(key, spec, dtype) for key, spec, dtype in zip(*columns, types)]
