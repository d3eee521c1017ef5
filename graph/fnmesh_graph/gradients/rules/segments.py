"""Ops whose shapes depend on their data. They run on the host, out of JAX's sight."""

from fnmesh_graph.gradients import rows
from fnmesh_graph.gradients.body import INT64, Value
from fnmesh_graph.gradients.registry import Gradients, Site, gradient, linear
from fnmesh_graph.gradients.rules.arithmetic import where
from fnmesh_graph.gradients.sweeps import as_if

_SPARSE = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")

linear("SegmentSum", "SegmentMean", "DynamicPartition", *_SPARSE)


@gradient("SegmentSum", "SegmentProd", "SegmentMax", "SegmentMin")
def segment(op: Site, g: Value) -> Gradients:
    return as_if(op, lambda x, ids: x.apply(f"Unsorted{op.node.op}", ids, g.length()), g)


@gradient("UnsortedSegmentProd", "SegmentProdV2")
def segment_product(op: Site, g: Value) -> Gradients:
    """Differentiates a product over segments.

    Each factor gets the product of the others, which a division cannot give where one is zero.
    """
    x, ids, count = op.inputs
    is_zero = x.apply("Equal", 0)
    factors, zero = where(is_zero, x.apply("OnesLike"), x), is_zero.cast(x.dtype)

    def spread(by_segment: Value) -> Value:
        # A negative id belongs to no segment, and gets the row of zeros that is put first.
        blank = rows.shape_of_rows(1, by_segment).apply("Fill", op.body.constant(0, x.dtype))
        return op.body.emit("ConcatV2", [blank, by_segment], 0).apply(
            "GatherV2", (ids + 1).apply("Maximum", 0), 0
        )

    others = spread(g * factors.apply("UnsortedSegmentProd", ids, count).conj()) / factors.conj()
    other_zeros = spread(zero.apply("UnsortedSegmentSum", ids, count)) - zero
    return [where(other_zeros.apply("Equal", 0), others, 0)]


@gradient("SegmentMean")
def segment_mean(op: Site, g: Value) -> Gradients:
    x, ids = op.inputs
    counts = x.apply("OnesLike").apply("SegmentSum", ids)
    return [(g / counts.apply("Maximum", 1)).apply("GatherV2", ids, 0)]


@gradient(*_SPARSE)
def sparse_segment(op: Site, g: Value) -> Gradients:
    ids, segments = op.inputs[1:]
    shares = g.apply("GatherV2", segments, 0)
    if op.node.op != "SparseSegmentSum":
        counts = shares.apply("OnesLike").apply("SegmentSum", segments).apply("GatherV2", segments, 0)
        shares /= counts if op.node.op == "SparseSegmentMean" else counts.apply("Sqrt")
    return [rows.gathered(ids, shares)]


@gradient("DynamicPartition")
def partition(op: Site, *gradients: Value | None) -> Gradients:
    x, parts = op.inputs
    positions = op.body.emit("Range", 0, parts.apply("Size"), 1).apply("Reshape", parts.shape())
    sources = op.body.emit_all("DynamicPartition", positions, parts, **op.attrs)
    pieces = [g or output.zeros() for g, output in zip(gradients, op.outputs)]
    return [op.body.emit("DynamicStitch", sources, pieces).apply("Reshape", x.shape())]


@gradient("RaggedTensorToSparse")
def ragged_to_sparse(op: Site, _: None, g: Value, __: None) -> Gradients:
    return [*[None] * (len(op.inputs) - 1), g.apply("Reshape", op.inputs[-1].shape())]


@gradient("SparseFillEmptyRows")
def fill_empty_rows(op: Site, _: None, g: Value, *__: None) -> Gradients:
    values, default = op.body.emit_all("SparseFillEmptyRowsGrad", op.outputs[3], g)
    return [None, values, None, default]


@gradient("SparseAdd")
def sparse_add(op: Site, _: None, g: Value, __: None) -> Gradients:
    a, b = op.body.emit_all("SparseAddGrad", g, op.inputs[0], op.inputs[3], op.output)
    return [None, a, None, None, b]


# These only move values. Run on their positions, they say where each went.


@gradient("SparseReorder", "SparseSlice")
def sparse_move(op: Site, _: None, g: Value, *__: None) -> Gradients:
    indices, values, *others = op.inputs
    positions = op.body.emit("Range", 0, values.length(), 1)
    return [None, rows.Rows(op.again([indices, positions, *others])[1].cast(INT64), g)]


@gradient("RaggedGather")
def ragged_gather(op: Site, *gradients: Value) -> Gradients:
    *splits, values, indices = op.inputs
    sources = op.again([*splits, op.body.emit("Range", 0, values.length(), 1), indices])[-1]
    return [*[None] * len(splits), rows.Rows(sources.cast(INT64), gradients[-1])]


@gradient("RaggedTensorToTensor")
def ragged_to_tensor(op: Site, g: Value) -> Gradients:
    shape, values, default, *partitions = op.inputs
    count = values.apply("Size")
    positions = op.body.emit("Range", 0, count, 1).apply("Reshape", values.shape())
    extra = (op.body.emit("Range", 0, default.apply("Size"), 1) + count).apply("Reshape", default.shape())
    sources = op.again([shape, positions, extra, *partitions])[0]
    sums = g.apply("UnsortedSegmentSum", sources, count + default.apply("Size"))
    return [None, sums.apply("GatherV2", positions, 0), sums.apply("GatherV2", extra, 0)]
