"""Turns the stacks on which a loop saves values for its gradient into variables that hold lists."""

from collections.abc import Iterator
from dataclasses import replace

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import ANONYMOUS, ImportedNode, gate, int32, typed
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_protos.tf.tensor_pb2 import DT_INT32, DT_VARIANT, TensorShapeProto

_LIST = typed(DT_VARIANT)


def _create(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    scalar = AttrValue(shape=TensorShapeProto())
    yield (handle := node.helper("handle", "VarHandleOp", dtype=_LIST, shape=scalar, shared_name=ANONYMOUS))
    yield (unknown := node.constant("unknown", int32(-1)))
    types = {"element_dtype": catalog.attr(node, "elem_type"), "shape_type": typed(DT_INT32)}
    yield (empty := node.helper("empty", "EmptyTensorList", unknown.output, *node.inputs, **types))
    yield (store := node.helper("store", "AssignVariableOp", handle.output, empty.output, dtype=_LIST))
    yield node.passing(handle.output, store)


def _push(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    handle, item = node.inputs
    yield from (waits := gate(node, [item]))
    node = replace(node, after=(waits[-1].name,))
    yield (old := node.helper("load", "ReadVariableOp", handle, dtype=_LIST))
    yield (new := node.helper("push", "TensorListPushBack", old.output, item, element_dtype=node.attrs["T"]))
    yield (store := node.helper("store", "AssignVariableOp", handle, new.output, dtype=_LIST))
    yield node.passing(item, store)


def _pop(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    (handle,) = node.inputs
    yield (old := node.helper("load", "ReadVariableOp", handle, dtype=_LIST))
    yield (unknown := node.constant("unknown", int32(-1)))
    dtype = node.attrs["elem_type"]
    yield (new := node.helper("pop", "TensorListPopBack", old.output, unknown.output, element_dtype=dtype))
    yield (store := node.helper("store", "AssignVariableOp", handle, new.output, dtype=_LIST))
    yield node.passing(Ref(new.name, 1), store)


def _close(node: ImportedNode, catalog: Catalog) -> Iterator[ImportedNode]:
    yield node.becoming("Identity", *node.inputs)


_LOWERINGS = {"StackV2": _create, "StackPushV2": _push, "StackPopV2": _pop, "StackCloseV2": _close}


def lower_stacks(cut: Cut, catalog: Catalog) -> Cut:
    nodes: list[ImportedNode] = []
    for node in cut.nodes:
        nodes += _LOWERINGS[node.op](node, catalog) if node.op in _LOWERINGS else [node]
    return cut._replace(nodes=nodes)
