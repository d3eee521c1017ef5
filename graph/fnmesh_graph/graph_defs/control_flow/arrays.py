"""Turns TensorArrays into tensor lists. The flow, which only ordered an array's ops, carries the list."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fnmesh_graph.graph import Ref
from fnmesh_graph.graph_defs.catalog import Catalog
from fnmesh_graph.graph_defs.nodes import CARRIED, FINAL, JOIN, ImportedNode, typed
from fnmesh_graph.graph_defs.selection import Cut
from fnmesh_protos import tensors
from fnmesh_protos.errors import Error, unimplemented
from fnmesh_protos.tensors import Shape
from fnmesh_protos.tf.tensor_pb2 import DT_INT32

_CREATE, _CLOSE, _SIZE = "TensorArrayV3", "TensorArrayCloseV3", "TensorArraySizeV3"
_WRITES = frozenset({"TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"})
_READS = frozenset({"TensorArrayReadV3", "TensorArrayGatherV3", "TensorArrayConcatV3", _SIZE})
_INT32 = typed(DT_INT32)


def lower_arrays(cut: Cut, catalog: Catalog) -> Cut:
    if not any(node.op.startswith("TensorArray") for node in cut.nodes):
        return cut
    _check_ops(cut)
    _check_flows(cut)
    lowering = _Lowering(cut, catalog)
    return cut._replace(nodes=[new for node in cut.nodes for new in lowering.lower(node)])


def _check_ops(cut: Cut) -> None:
    for node in cut.nodes:
        if node.op.startswith("TensorArrayGrad"):
            raise _refusal(node.name, "gradients through a TensorFlow 1 TensorArray are not supported")
        if node.op.startswith("TensorArray") and not node.op.endswith("V3"):
            raise _refusal(node.name, f"{node.op} is older than TensorFlow 1.0, and is not supported")


def _check_flows(cut: Cut) -> None:
    """Checks the flow edges of a TensorArray.

    A list stands for an array only if the flows lead from each write to the reads, and nowhere else.
    """
    arrays = {node.name for node in cut.nodes if node.op == _CREATE}
    flows = {Ref(name, 1) for name in arrays}
    used = {ref for node in cut.nodes for ref in node.inputs}
    for node in cut.nodes:
        others = node.inputs
        if node.op in _WRITES or node.op in _READS:
            if node.inputs[0].name not in arrays or node.inputs[-1] not in flows:
                raise _refusal(node.name, "the handle or the flow of the TensorArray is fed or computed")
            others = node.inputs[1:-1]
        if node.op in _WRITES:
            if node.output not in used and node.name not in cut.targets:
                raise _refusal(node.name, "the TensorArray that this write returns is never used")
            flows.add(node.output)
        elif node.op in (JOIN, CARRIED, FINAL) and node.inputs[node.op == JOIN] in flows:
            flows.add(node.output)
        elif node.op != _CLOSE and any(ref in flows or ref.name in arrays for ref in others):
            raise _refusal(node.name, "the handle or the flow of a TensorArray is used as a tensor")
    for ref in cut.results:
        if ref in flows or ref.name in arrays:
            raise unimplemented(f"{ref.name!r} is a TensorArray, which cannot be fetched; fetch its stack()")


def _refusal(name: str, cause: str) -> Error:
    return unimplemented(f"{cause}; export the graph after tf.compat.v1.enable_control_flow_v2()").at(
        node=name
    )


class _Lowering:
    def __init__(self, cut: Cut, catalog: Catalog) -> None:
        self._catalog = catalog
        self._nodes = {node.name: node for node in cut.nodes}
        self._lists = {Ref(node.name, 1): node.output for node in cut.nodes if node.op == _CREATE}

    def lower(self, node: ImportedNode) -> Iterator[ImportedNode]:
        moved = replace(node, inputs=tuple(self._lists.get(ref, ref) for ref in node.inputs))
        if node.op == _CREATE:
            yield (shape := _shape(node, self._declared(node, "element_shape")))
            dtype = self._catalog.attr(node, "dtype")
            yield node.becoming(
                "TensorListReserve", shape.output, *node.inputs, element_dtype=dtype, shape_type=_INT32
            )
        elif node.op == _CLOSE:
            yield node.becoming("NoOp")
        elif node.op in _WRITES:
            yield from self._write(moved, self._nodes[node.inputs[0].name])
        elif node.op in _READS:
            yield from self._read(moved, self._nodes[node.inputs[0].name])
        else:
            yield moved

    def _declared(self, node: ImportedNode, attr: str) -> Shape:
        return tensors.shape_from_proto(self._catalog.attr(node, attr).shape)

    def _write(self, node: ImportedNode, array: ImportedNode) -> Iterator[ImportedNode]:
        _, first, second, items = node.inputs
        dtype = node.attrs["T"]
        if node.op == "TensorArrayWriteV3":
            grows = {"resize_if_index_out_of_bounds": self._catalog.attr(array, "dynamic_size")}
            yield node.becoming("TensorListSetItem", items, first, second, element_dtype=dtype, **grows)
        elif node.op == "TensorArrayScatterV3":
            yield node.becoming(
                "TensorListScatterIntoExistingList", items, second, first, element_dtype=dtype
            )
        else:
            yield (shape := _shape(node, None))
            yield node.becoming(
                "TensorListSplit", first, shape.output, second, element_dtype=dtype, shape_type=_INT32
            )

    def _read(self, node: ImportedNode, array: ImportedNode) -> Iterator[ImportedNode]:
        items = node.inputs[-1]
        if node.op == _SIZE:
            yield node.becoming("TensorListLength", items)
            return
        dtype = node.attrs["dtype"]
        if node.op == "TensorArrayReadV3":
            yield (shape := _shape(node, None))
            yield node.becoming("TensorListGetItem", items, node.inputs[1], shape.output, element_dtype=dtype)
        elif node.op == "TensorArrayGatherV3":
            yield (shape := _shape(node, self._declared(node, "element_shape")))
            if self._takes_all(self._nodes[node.name], array):
                yield node.becoming("TensorListStack", items, shape.output, element_dtype=dtype)
            else:
                yield node.becoming(
                    "TensorListGather", items, node.inputs[1], shape.output, element_dtype=dtype
                )
        else:
            rest = self._declared(node, "element_shape_except0")
            yield (shape := _shape(node, None if rest is None else (-1, *rest)))
            yield (lengths := node.constant("lengths", np.zeros(0, np.int64)))
            inputs = items, shape.output, lengths.output
            yield node.becoming("TensorListConcatV2", *inputs, element_dtype=dtype, shape_type=_INT32)

    def _takes_all(self, gather: ImportedNode, array: ImportedNode) -> bool:
        """Returns whether this is how TensorFlow 1 writes `stack()`, which can be compiled where a gather
        cannot.
        """
        _, indices, flow = gather.inputs
        span = self._nodes.get(indices.name)
        if span is None or span.op != "Range":
            return False
        start, stop, step = span.inputs
        if (self._number(start), self._number(step)) != (0, 1):
            return False
        if (size := self._nodes.get(stop.name)) and size.op == _SIZE:
            return size.inputs[-1] == flow
        count = self._number(stop)
        same = stop == array.inputs[0] or (count is not None and count == self._number(array.inputs[0]))
        return same and not array.flag("dynamic_size")

    def _number(self, ref: Ref) -> int | None:
        node = self._nodes.get(ref.name)
        if node is None or node.op != "Const":
            return None
        value = self._catalog.attr(node, "value").tensor
        return int(tensors.from_proto(value)) if tensors.declared(value) == (np.dtype(np.int32), ()) else None


def _shape(node: ImportedNode, shape: Shape) -> ImportedNode:
    return node.constant("element_shape", np.array(-1 if shape is None else shape).astype(np.int32))
