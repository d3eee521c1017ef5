"""The rules for arithmetic: elementwise ops, layers, products and reductions."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fnmesh_graph import ops
from fnmesh_graph.passes.data_parallel.builder import (
    INT32,
    PARTIAL,
    Builder,
    Layout,
    Output,
    Outputs,
    Value,
    like,
    rule,
)
from fnmesh_graph.passes.data_parallel.list_rules import combine_lists
from fnmesh_graph.passes.data_parallel.sizes import Dim, is_batch
from fnmesh_protos.dtypes import VARIANT

_ELEMENTWISE = ops.ELEMENTWISE | {
    "Angle", "AsString", "Bucketize", "Digamma", "Erfinv", "Lgamma", "Mod", "StaticRegexReplace",
    "StringLower", "StringToHashBucketFast", "StringToHashBucketStrong", "TruncateDiv",
}  # fmt: skip
_SUMS = frozenset({"Add", "AddV2", "AddN"})
# A segment sum with more elements is quicker to compute from the gathered rows than to add up.
_MAX_SUMMED_ELEMENTS = 1 << 20


class _Layer(NamedTuple):
    """An op that treats each row along the first axis by itself."""

    batched: tuple[int, ...] = (0,)  # the inputs that have that axis
    sums: bool = False  # whether its output is a sum over the rows
    shape: int | None = None  # an input that gives the shape of its output


_ON_IMAGES = (
    "AvgPool", "AvgPool3D", "Conv2D", "Conv3D", "DepthToSpace", "DepthwiseConv2dNative",
    "ExtractImagePatches", "HSVToRGB", "LRN", "MaxPool", "MaxPool3D", "MaxPoolV2", "RGBToHSV",
    "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor", "ResizeNearestNeighborGrad", "SpaceToDepth",
)  # fmt: skip
_ON_PAIRS = (
    "InTopKV2", "ResizeBicubicGrad", "ResizeBilinearGrad", "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
)  # fmt: skip
_INPUT_GRADIENTS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
_LAYERS = {
    **dict.fromkeys(_ON_IMAGES, _Layer()),
    **dict.fromkeys(_ON_PAIRS, _Layer((0, 1))),
    **dict.fromkeys(("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad", "LRNGrad"), _Layer((0, 1, 2))),
    **dict.fromkeys(("AvgPoolGrad", "AvgPool3DGrad"), _Layer((1,), shape=0)),
    **dict.fromkeys(_INPUT_GRADIENTS, _Layer((2,), shape=0)),
    **dict.fromkeys(ops.FILTER_GRADIENTS, _Layer((0, 2), sums=True)),
    "BiasAddGrad": _Layer(sums=True),
}


@rule(*_ELEMENTWISE)
def _elementwise(builder: Builder, *inputs: Value) -> Outputs:
    node = builder.node
    if node.dtypes[0] == VARIANT:
        return combine_lists(builder, inputs)
    if (first := next((value for value in inputs if value.is_split), None)) is None:
        return _linear(builder, inputs)
    axis, dims = first.axis - len(first.shape), _broadcast(inputs)
    hint = node.shapes[0] if node.shapes else None
    if dims is None and hint is None:
        return None
    given = {i: builder.rows(value, axis, broadcasts=True) for i, value in enumerate(inputs)}
    output = like(first, axis + len(dims or hint or ()), dims)
    if node.op == "EnsureShape" and (shape := node.attrs["shape"]):
        local = tuple(-1 if i == first.axis else size for i, size in enumerate(shape))
        return builder.local(inputs, given, output, attrs={**node.attrs, "shape": local})
    return builder.local(inputs, given, output)


def _broadcast(inputs: Sequence[Value]) -> list[Dim | None] | None:
    if any(value.dims is None for value in inputs):
        return None
    columns = itertools.zip_longest(*(reversed(value.shape) for value in inputs), fillvalue=1)
    dims: list[Dim | None] = []
    for column in columns:
        others = [dim for dim in dict.fromkeys(column) if dim != 1] or [1]
        sure = [dim for dim in others if isinstance(dim, int) or is_batch(dim)]
        dims.insert(0, sure[0] if sure else others[0] if len(others) == 1 else None)
    return dims


def _linear(builder: Builder, inputs: Sequence[Value]) -> Outputs:
    """Adds partial sums before they are summed over the replicas, which is then done once."""
    if builder.node.op not in (*_SUMS, "Identity", "Neg") or builder.node.dtypes[0].hasobject:
        return None
    if not all(value.layout is Layout.PARTIAL or value.ref in builder.carried for value in inputs):
        return None
    given = {i: builder.partial(value) for i, value in enumerate(inputs)}
    return builder.local(inputs, given, Output(Layout.PARTIAL, dims=_broadcast(inputs)))


@rule("Select")
def _select(builder: Builder, *inputs: Value) -> Outputs:
    """Its condition has the shape of the other inputs, or only their first axis, or no axis."""
    first = next((value for value in inputs if value.is_split), None)
    condition = inputs[0].dims
    if first is None or condition is None or (first.axis and len(condition) == 1):
        return None
    given = {i: builder.rows(value, first.axis) for i, value in enumerate(inputs) if i or condition}
    return builder.local(inputs, given, like(first, dims=inputs[1].dims))


@rule("LookupTableFindV2")
def _find(builder: Builder, table: Value, keys: Value, default: Value) -> Outputs:
    if not keys.is_split or default.dims != () or builder.node.shapes[:1] in ((), (None,)):
        return None
    is_by_element = len(builder.node.shapes[0] or ()) == len(keys.shape)
    return builder.local([table, keys, default], {1: keys.ref}, like(keys)) if is_by_element else None


@rule("BiasAdd", "Softmax", "LogSoftmax", "TopKV2", "MatrixBandPart")
def _on_last_axes(builder: Builder, x: Value, *others: Value) -> Outputs:
    node = builder.node
    count = 2 if node.op == "MatrixBandPart" else 1
    if (
        not x.is_split
        or x.axis >= len(x.shape) - count
        or (x.axis and node.attrs.get("data_format") == "NCHW")
    ):
        return None
    dims = [*x.shape[:-1], None] if node.op == "TopKV2" else x.shape
    return builder.local([x, *others], {0: x.ref}, *[like(x, dims=dims)] * len(node.dtypes))


@rule(*_LAYERS)
def _layer(builder: Builder, *inputs: Value) -> Outputs:
    layer = _LAYERS[builder.node.op]
    first = next((inputs[i] for i in layer.batched if inputs[i].is_split), None)
    if first is None or first.axis or (builder.node.op == "BiasAddGrad" and len(first.shape) < 2):
        return None
    given = {i: builder.rows(inputs[i], 0) for i in layer.batched}
    dims = None
    if layer.shape is not None:
        ints = builder.ints(inputs[layer.shape])
        if ints is None or ints.shape != (len(first.shape),) or not is_batch(builder.in_batches(ints[0])):
            return None
        given[layer.shape], dims = builder.local_shape(inputs[layer.shape], 0), ints.tolist()
    if builder.node.op.endswith("CrossEntropyWithLogits"):  # TensorFlow declares no shape for the gradient
        return builder.local(inputs, given, like(first, dims=[None]), like(first, dims=inputs[0].dims))
    output = PARTIAL if layer.sums else like(first, dims=dims)
    return builder.local(inputs, given, *[output] * len(builder.node.dtypes))


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def _transform(builder: Builder, images: Value, transforms: Value, *others: Value) -> Outputs:
    if not images.is_split or images.axis:
        return None
    given = {0: images.ref, 1: builder.rows(transforms, -2, broadcasts=True)}
    return builder.local([images, transforms, *others], given, like(images))


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
def _product(builder: Builder, *inputs: Value) -> Outputs:
    """The batch's axis goes to the output, or is summed over. Broadcast axes are labelled from the end."""
    attrs = builder.node.attrs
    flips = [attrs.get(f"transpose_{a}") or attrs.get(f"adj_{x}") for a, x in ("ax", "by")]
    equation = (
        attrs.get("equation") or f"...{'ji' if flips[0] else 'ij'},...{'kj' if flips[1] else 'jk'}->...ik"
    )
    *terms, result = equation.replace("->", ",").split(",")
    if any(value.dims is None for value in inputs) or not any(value.is_split for value in inputs):
        return None
    spare = [len(value.shape) - len(term.replace("...", "")) for value, term in zip(inputs, terms)]
    labels = [_labels(term, count) for term, count in zip(terms, spare)]
    first, label = next((value, own[value.axis]) for value, own in zip(inputs, labels) if value.is_split)
    if any(own.count(label) > 1 for own in labels):
        return None
    given = {
        i: builder.rows(value, own.index(label) - len(own), broadcasts=isinstance(label, int))
        for i, (value, own) in enumerate(zip(inputs, labels))
        if label in own
    }
    known = {
        name: dim
        for value, own in zip(inputs, labels)
        for name, dim in zip(own, value.shape)
        if isinstance(name, str)
    }
    kept = _labels(result, max(spare))
    dims = [known.get(name) for name in kept]  # type: ignore[arg-type]
    output = like(first, kept.index(label), dims) if label in kept else Output(Layout.PARTIAL, dims=dims)
    return builder.local(inputs, given, output)


def _labels(term: str, spare: int) -> list[str | int]:
    before, dots, after = term.partition("...")
    return [*before, *range(-spare if dots else 0, 0), *after]


@rule("Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "ArgMax", "ArgMin", "EuclideanNorm")
def _reduction(builder: Builder, x: Value, axes: Value) -> Outputs:
    node, keeps = builder.node, builder.node.attrs.get("keep_dims")
    if not x.is_split:
        return None
    if (listed := builder.numbers(axes)) is not None:
        reduces: Sequence[bool | None] = [
            i in listed or i - len(x.shape) in listed for i in range(len(x.shape))
        ]
    elif axes.reduces is not None and len(axes.reduces) <= len(x.shape):
        reduces = [*axes.reduces, *[False] * (len(x.shape) - len(axes.reduces))]
    else:
        return None
    if reduces[x.axis] is None or (not keeps and None in reduces):
        return None
    dims = [
        None if gone is None else 1 if gone else dim
        for dim, gone in zip(x.shape, reduces)
        if keeps or not gone
    ]
    if not reduces[x.axis]:
        axis = x.axis if keeps else x.axis - sum(map(bool, reduces[: x.axis]))
        return builder.local([x, axes], {0: x.ref}, like(x, axis, dims))
    partial = Output(Layout.PARTIAL, dims=dims)
    if node.op == "Sum" and not node.dtypes[0].hasobject:
        return builder.local([x, axes], {0: x.ref}, partial)
    if node.op != "Mean" or node.dtypes[0].kind != "f":
        return None
    total, _, own = (builder.cast(size, node.dtypes[0]) for size in builder.batch(INT32))
    mean = builder.apply("Mean", x.ref, axes.ref, **{key: node.attrs[key] for key in ("keep_dims", "Tidx")})
    given = {0: mean, 1: builder.apply("RealDiv", own, total)}
    return builder.local([x, axes], given, partial, op="Mul", attrs={"T": node.dtypes[0]})


@rule("Cumsum", "Cumprod", "ReverseV2")
def _along_other_axes(builder: Builder, x: Value, axes: Value) -> Outputs:
    listed = builder.numbers(axes)
    if not x.is_split or listed is None or x.axis in listed or x.axis - len(x.shape) in listed:
        return None
    return builder.local([x, axes], {0: x.ref}, like(x, dims=x.shape))


@rule("UnsortedSegmentSum")
def _segment_sum(builder: Builder, data: Value, ids: Value, count: Value) -> Outputs:
    if not data.is_split or ids.dims is None:
        return None
    inputs, rest = [data, ids, count], data.shape[len(ids.dims) :]
    if data.axis >= len(ids.dims):
        return builder.local(inputs, {0: data.ref}, like(data, data.axis - len(ids.dims) + 1, [None, *rest]))
    shape = builder.node.shapes[0] if builder.node.shapes else None
    if shape is None or -1 in shape or math.prod(shape) > _MAX_SUMMED_ELEMENTS:
        return None
    return builder.local(inputs, {0: data.ref, 1: builder.rows(ids, data.axis)}, PARTIAL)
