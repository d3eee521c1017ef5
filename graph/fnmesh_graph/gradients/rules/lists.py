"""Tensor lists and optionals. The derivative of a list is a list, whose unset items stand for zeros.

So every read of one says what shape those zeros have.
"""

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.registry import Gradients, Site, Tangents, filled, gradient, linear, tangent

linear(
    "TensorListFromTensor", "TensorListScatter", "TensorListScatterV2", "TensorListSplit", "TensorListResize"
)
linear("TensorListPushBack", "TensorListScatterIntoExistingList", inputs=slice(2))
linear("TensorListSetItem", inputs=slice(0, 3, 2))
linear("OptionalFromValue", inputs=slice(None))
linear("OptionalGetValue")


def _unset_like(items: Value, op: Site) -> Value:
    return op.body.emit("TensorListReserve", -1, items.apply("TensorListLength"), **op.attrs)


@gradient("TensorListFromTensor")
def from_tensor(op: Site, g: Value) -> Gradients:
    return [g.apply("TensorListStack", op.inputs[0].row_shape(), **op.attrs)]


@gradient("TensorListStack")
def stack(op: Site, g: Value) -> Gradients:
    return [g.apply("TensorListFromTensor", g.row_shape())]


@gradient("TensorListGetItem")
def get_item(op: Site, g: Value) -> Gradients:
    return [_unset_like(op.inputs[0], op).apply("TensorListSetItem", op.inputs[1], g)]


@gradient("TensorListSetItem")
def set_item(op: Site, g: Value) -> Gradients:
    items, index, item = op.inputs
    found = g.apply("TensorListGetItem", index, item.shape(), **op.attrs)
    rest = g.apply("TensorListSetItem", index, found.zeros())
    if op.attrs["resize_if_index_out_of_bounds"]:
        rest = rest.apply("TensorListResize", items.apply("TensorListLength"))
    return [rest, None, found]


@gradient("TensorListPushBack")
def push(op: Site, g: Value) -> Gradients:
    return op.body.emit_all("TensorListPopBack", g, op.inputs[1].shape(), **op.attrs)


@gradient("TensorListPopBack")
def pop(op: Site, *gradients: Value | None) -> Gradients:
    return [op.body.emit("TensorListPushBack", *filled(gradients, op.outputs))]


@gradient("TensorListResize")
def resize(op: Site, g: Value) -> Gradients:
    return [g.apply("TensorListResize", op.inputs[0].apply("TensorListLength"))]


@gradient("TensorListGather")
def gather(op: Site, g: Value) -> Gradients:
    """Differentiates a gather from a list.

    An index may repeat, and a scatter would keep only its last row.
    """
    items, indices = op.inputs[:2]
    summed = g.apply("UnsortedSegmentSum", indices, items.apply("TensorListLength"))
    return [summed.apply("TensorListFromTensor", g.row_shape())]


@gradient("TensorListScatter", "TensorListScatterV2")
def scatter(op: Site, g: Value) -> Gradients:
    return [g.apply("TensorListGather", op.inputs[1], op.inputs[0].row_shape(), **op.attrs)]


@gradient("TensorListScatterIntoExistingList")
def scatter_into(op: Site, g: Value) -> Gradients:
    items, tensor, indices = op.inputs
    rest = g.apply(op.node.op, tensor.zeros(), indices).apply(
        "TensorListResize", items.apply("TensorListLength")
    )
    return [rest, g.apply("TensorListGather", indices, tensor.row_shape(), **op.attrs)]


def _concatenated(items: Value, like: Value, lengths: Value) -> Value:
    shape = items.body.emit("ConcatV2", [[-1], like.row_shape()], 0)
    return items.apply("TensorListConcatV2", shape, lengths, element_dtype=like.dtype)


@gradient("TensorListConcat", "TensorListConcatV2")
def concat(op: Site, g: Value, _: None) -> Gradients:
    return [g.apply("TensorListSplit", -1, op.outputs[1])]


@gradient("TensorListSplit")
def split(op: Site, g: Value) -> Gradients:
    return [_concatenated(g, op.inputs[0], op.inputs[2])]


@tangent("TensorListConcat", "TensorListConcatV2")
def concat_tangent(op: Site, items: Value, *_: None) -> Tangents:
    return [_concatenated(items, *op.outputs)]


@tangent("TensorListGetItem", "TensorListPopBack", "TensorListStack", "TensorListGather")
def read_tangent(op: Site, items: Value, *_: None) -> Tangents:
    read = op.outputs[-1]
    shape = read.row_shape() if op.node.op in ("TensorListStack", "TensorListGather") else read.shape()
    return op.again([items, *op.inputs[1:-1], shape])


@gradient("OptionalFromValue")
def wrap(op: Site, g: Value) -> Gradients:
    types = tuple(value.dtype for value in op.inputs)
    return op.body.emit_all("OptionalGetValue", g, output_types=types, output_shapes=(None,) * len(types))


@gradient("OptionalGetValue")
def unwrap(op: Site, *gradients: Value | None) -> Gradients:
    return [op.body.emit("OptionalFromValue", filled(gradients, op.outputs))]
