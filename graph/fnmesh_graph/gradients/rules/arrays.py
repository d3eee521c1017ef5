"""Ops that move elements, and the reads of variables. A gather from the first axis gives rows."""

from fnmesh_graph.gradients import rows
from fnmesh_graph.gradients.body import INT32, Value
from fnmesh_graph.gradients.kernel_op import through_kernel
from fnmesh_graph.gradients.registry import Gradients, Site, Tangents, constant, gradient, linear, tangent
from fnmesh_graph.gradients.rows import Gradient, Rows
from fnmesh_graph.gradients.sweeps import as_if
from fnmesh_protos.errors import invalid

_COPIES = (
    "Identity",
    "IdentityN",
    "Snapshot",
    "DeepCopy",
    "GuaranteeConst",
    "DebugGradientIdentity",
    "EnsureShape",
    "PlaceholderWithDefault",
    "ReadVariableOp",
)

constant("StopGradient", "ZerosLike", "OnesLike", "OneHot")
linear("Reshape", "ExpandDims", "Squeeze", "Transpose", "Slice", "StridedSlice", "Gather", "GatherV2")


@gradient(*_COPIES, takes_rows=True)
@tangent(*_COPIES)
def copy(op: Site, *derivatives: Value | None) -> Tangents:
    return derivatives


@gradient("Print")
def printed(op: Site, g: Value) -> Gradients:
    return [g]


@gradient("CheckNumerics", "CheckNumericsV2")
def checked(op: Site, g: Value) -> Gradients:
    return [g.apply(op.node.op, message=f"in the gradient: {op.attrs['message']}")]


@gradient("PreventGradient")
def prevented(op: Site, g: Value) -> Gradients:
    raise invalid(f"the function forbids this gradient: {op.attrs['message'] or 'it has a PreventGradient'}")


@gradient("Cast", takes_rows=True)
def cast(op: Site, g: Gradient) -> Gradients:
    dtype = op.inputs[0].dtype
    return [Rows(g.ids, g.values.cast(dtype)) if isinstance(g, Rows) else g.cast(dtype)]


@gradient("Reshape", "ExpandDims", "Squeeze")
def reshape(op: Site, g: Value) -> Gradients:
    return [g.apply("Reshape", op.inputs[0].shape())]


@gradient("Transpose", "ConjugateTranspose")
def transpose(op: Site, g: Value) -> Gradients:
    order = op.inputs[1].cast(INT32)
    return [g.apply(op.node.op, order.apply("FloorMod", order.apply("Size")).apply("InvertPermutation"))]


@gradient("StridedSlice")
def strided_slice(op: Site, g: Value) -> Gradients:
    x, begin, end, strides = op.inputs
    return [x.shape().cast(begin.dtype).apply("StridedSliceGrad", begin, end, strides, g, **op.attrs)]


@gradient("Slice")
def contiguous_slice(op: Site, g: Value) -> Gradients:
    x, before = op.inputs[0], op.inputs[1].cast(INT32)
    return [g.apply("Pad", op.body.emit("Pack", [before, x.shape() - g.shape() - before], axis=1))]


@gradient("Gather", "GatherV2")
def gather(op: Site, g: Value) -> Gradients:
    axis = op.inputs[2].known() if op.node.op == "GatherV2" else 0
    if axis is None or axis != 0 or op.attrs.get("batch_dims"):
        return through_kernel(op, g)
    return [rows.gathered(op.inputs[1], g)]


def _gather_like(op: Site, table: Value, ids: Value) -> Value:
    return table.apply("GatherV2", ids, op.attrs["batch_dims"], batch_dims=op.attrs["batch_dims"])


@gradient("ResourceGather")
def resource_gather(op: Site, g: Value) -> Gradients:
    if not op.attrs["batch_dims"]:
        return [rows.gathered(op.inputs[1], g)]
    return as_if(
        op, lambda handle, ids: _gather_like(op, handle.apply("ReadVariableOp", dtype=g.dtype), ids), g
    )


@tangent("ResourceGather")
def resource_gather_tangent(op: Site, table: Value, _: None) -> Tangents:
    return [_gather_like(op, table, op.inputs[1])]


@gradient("ResourceGatherNd")
def resource_gather_nd(op: Site, g: Value) -> Gradients:
    handle, indices = op.inputs
    return [indices.apply("ScatterNd", g, handle.shape().cast(indices.dtype))]


@gradient("TensorScatterUpdate")
def scatter_update(op: Site, g: Value) -> Gradients:
    """Differentiates a scatter that replaces elements.

    Where an index repeats, TensorFlow credits every update and not only the one that stays.
    """
    _, indices, updates = op.inputs
    return [op.again([g, indices, updates.zeros()])[0], None, g.apply("GatherNd", indices, **op.attrs)]
