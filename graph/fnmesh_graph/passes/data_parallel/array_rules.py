"""The rules for ops that make tensors, read their shapes, or move their elements."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fnmesh_graph import ops, shard_ops
from fnmesh_graph.graph import Ref
from fnmesh_graph.passes.data_parallel import sizes
from fnmesh_graph.passes.data_parallel.builder import (
    EXTENT_REF,
    WHOLE,
    Builder,
    Layout,
    Output,
    Outputs,
    Value,
    like,
    rule,
)
from fnmesh_graph.passes.data_parallel.sizes import BATCH, Dim, is_batch, product
from fnmesh_protos.dtypes import VARIANT
from fnmesh_protos.errors import invalid

# A factor of the size of an axis along which a replica has other rows than those of its own examples.
_REGROUPED = sizes.symbol("regrouped")


def _vector(builder: Builder, value: Value) -> list[Dim] | None:
    ints = builder.ints(value)
    return ints.tolist() if ints is not None and ints.ndim == 1 else None


def _axis(builder: Builder, value: Value, rank: int) -> int | None:
    listed = builder.numbers(value)
    return listed[0] % rank if listed and len(listed) == 1 and -rank <= listed[0] < rank else None


def _new_rows(builder: Builder, shape: Value, is_by_example: bool = True) -> Output | None:
    """Returns the output with a shape, split along its first axis that is a multiple of the batch.

    If such outputs usually have a row for each example, a first size that equals a fixed batch's counts too.
    """
    dims = _vector(builder, shape) or []
    if is_by_example and dims and builder.in_batches(dims[0]) == BATCH:
        dims[0] = BATCH
    return next((Output(Layout.ROWS, i, dim, dims) for i, dim in enumerate(dims) if is_batch(dim)), None)


def _open(dims: Sequence[Dim]) -> list[Dim | None]:
    return [None if dim == -1 else dim for dim in dims]


def _with(dims: Sequence[Dim | None], axis: int, dim: Dim | None = None) -> list[Dim | None]:
    return [*dims[:axis], dim, *dims[axis + 1 :]]


# Shapes. Every replica has those of the whole values, and a rule gives its own node the local ones.


@rule(*ops.SHAPE_READERS)
def _shape(builder: Builder, *inputs: Value) -> Outputs:
    node, dtype = builder.node, builder.node.dtypes[0]
    if any(builder.dtypes[value.ref] == VARIANT for value in inputs):
        return None
    if node.op == "Rank" or not any(value.is_split for value in inputs):
        return builder.local(inputs, {i: value.ref for i, value in enumerate(inputs)}, *[WHOLE] * len(inputs))
    shapes = [builder.whole_shape(x, dtype) if x.is_split else builder.shape_of(x.ref, dtype) for x in inputs]
    if node.op == "Size":
        attrs = {"T": dtype, "Tidx": dtype, "keep_dims": False}
        given = {0: shapes[0], 1: builder.constant(0, dtype)}
        return builder.local(inputs * 2, given, WHOLE, op="Prod", attrs=attrs)
    builder.append(replace(node, op="NoOp", inputs=(), dtypes=(), attrs={}, shapes=()))
    return [Value(shape, Layout.WHOLE, None) for shape in shapes]


# Ops that make a value of a given shape.


@rule("Fill", is_source=True)
def _fill(builder: Builder, shape: Value, value: Value) -> Outputs:
    output = _new_rows(builder, shape, is_by_example=False)
    return output and builder.local([shape, value], {0: builder.local_shape(shape, output.axis)}, output)


@rule("RandomUniform", "RandomStandardNormal", "TruncatedNormal", is_source=True)
def _random(builder: Builder, shape: Value) -> Outputs:
    """With seeds, every replica would draw the same numbers, so one draws them for all."""
    if builder.node.attrs["seed"] or builder.node.attrs["seed2"] or not (output := _new_rows(builder, shape)):
        return None
    return builder.local([shape], {0: builder.local_shape(shape, output.axis)}, output)


@rule("StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessTruncatedNormalV2", is_source=True)
def _keyed_random(builder: Builder, shape: Value, *stream: Value) -> Outputs:
    """Each replica draws its own rows of the numbers that one worker would draw."""
    node, output = builder.node, _new_rows(builder, shape)
    if output is None or output.axis:
        return None
    inputs, attrs = [shape, *stream, shape], {**node.attrs, "op": node.op}
    return builder.local(
        inputs, {len(inputs) - 1: EXTENT_REF}, output, op=shard_ops.RANDOM_BATCH_ROWS, attrs=attrs
    )


@rule("BroadcastTo", is_source=True)
def _broadcast_to(builder: Builder, x: Value, shape: Value) -> Outputs:
    is_mean = ops.REPLICA_MEAN in builder.node.origin.node.rpartition("/")[2]
    dims, output = _vector(builder, shape), _new_rows(builder, shape, is_by_example=is_mean)
    if x.is_split and dims is not None:
        axis = x.axis + len(dims) - len(x.shape)
        output = like(x, axis, dims) if axis >= 0 and is_batch(builder.in_batches(dims[axis])) else None
    if output is None or dims is None:
        return None
    has_own_rows = not output.axis and sizes.quotient(dims[0], _REGROUPED) is None
    if has_own_rows and is_mean:
        source = _own_mean(builder, x)
    else:
        source = builder.rows(x, output.axis - len(dims), broadcasts=True)
    return builder.local([x, shape], {0: source, 1: builder.local_shape(shape, output.axis)}, output)


def _own_mean(builder: Builder, x: Value) -> Ref:
    """Returns the mean of the replica's own rows, in place of that of the batch.

    It does so for a whole operand too, or a gradient might take other rows than its forward pass did.
    """
    mean, inputs = builder.rewritten.get(x.ref.name, (builder.node, ()))
    if mean.op != "Mean" or builder.numbers(inputs[1]) != [0] or not mean.attrs["keep_dims"]:
        raise builder.node.origin.blame(
            invalid(f"a {ops.REPLICA_MEAN} must broadcast a mean over the first axis")
        )
    return builder.apply(
        "Mean", builder.rows(inputs[0], 0), inputs[1].ref, keep_dims=True, Tidx=mean.attrs["Tidx"]
    )


@rule("Tile", is_source=True)
def _tile(builder: Builder, x: Value, multiples: Value) -> Outputs:
    counts = _vector(builder, multiples)
    if counts is None or x.dims is None or len(counts) != len(x.dims):
        return None
    dims = [dim * count for dim, count in zip(x.dims, counts)]
    if x.is_split:
        return builder.local([x, multiples], {0: x.ref}, like(x, dims=dims)) if counts[x.axis] == 1 else None
    axis = next((i for i, count in enumerate(counts) if is_batch(count) and x.dims[i] == 1), None)
    if axis is None:
        return None
    given = {1: builder.local_shape(multiples, axis)}
    return builder.local([x, multiples], given, Output(Layout.ROWS, axis, dims[axis], dims))


@rule("OneHot")
def _one_hot(builder: Builder, indices: Value, *others: Value) -> Outputs:
    if not indices.is_split:
        return None
    at = builder.node.attrs["axis"] % (len(indices.shape) + 1)
    dims = [*indices.shape[:at], None, *indices.shape[at:]]
    return builder.local(
        [indices, *others], {0: indices.ref}, like(indices, indices.axis + (at <= indices.axis), dims)
    )


# Ops that keep the elements in their order.


@rule("Reshape", is_source=True)
def _reshape(builder: Builder, x: Value, shape: Value) -> Outputs:
    """The rows stay apart if as many elements lie before the split axis in both shapes."""
    wanted = _vector(builder, shape)
    known = None if wanted is None else _open(wanted)
    if x.layout is Layout.PARTIAL:
        return builder.local([x, shape], {0: x.ref}, Output(Layout.PARTIAL, dims=known))
    if not x.is_split or wanted is None:
        return builder.split_afterwards([x, shape], known or ())
    rest = sizes.quotient(product(x.shape), product(dim for dim in wanted if dim != -1))
    dims = [rest if dim == -1 else dim for dim in wanted]
    before: Dim = 1
    for axis, dim in enumerate(dims):
        if dim is None:
            break
        if is_batch(extent := builder.in_batches(dim)) and before == product(x.shape[: x.axis]):
            local = shape.ref if wanted[axis] == -1 else builder.local_shape(shape, axis)
            return builder.local([x, shape], {0: x.ref, 1: local}, Output(Layout.ROWS, axis, extent, dims))
        before *= dim
    return builder.split_afterwards([x, shape], dims)


@rule("Bitcast")
def _bitcast(builder: Builder, x: Value) -> Outputs:
    """A wider dtype takes the last axis away, and a narrower one adds an axis after it."""
    widens = builder.node.dtypes[0].itemsize > builder.dtypes[x.ref].itemsize
    return builder.local([x], {0: x.ref}, like(x)) if x.is_split and x.axis < len(x.shape) - widens else None


@rule("ExpandDims")
def _expand_dims(builder: Builder, x: Value, axis: Value) -> Outputs:
    if not x.is_split or (at := _axis(builder, axis, len(x.shape) + 1)) is None:
        return None
    return builder.local(
        [x, axis], {0: x.ref}, like(x, x.axis + (at <= x.axis), [*x.shape[:at], 1, *x.shape[at:]])
    )


@rule("Squeeze")
def _squeeze(builder: Builder, x: Value) -> Outputs:
    if not x.is_split:
        return None
    gone = [axis % len(x.shape) for axis in builder.node.attrs["squeeze_dims"]]
    if not gone:  # it would also take the axis of a replica that has one row
        gone = [axis for axis, dim in enumerate(x.shape) if dim == 1]
        if not gone or not all(isinstance(dim, int) or is_batch(dim) for dim in x.shape):
            return None
    if x.axis in gone:
        return None
    output = like(
        x, x.axis - sum(axis < x.axis for axis in gone), [n for i, n in enumerate(x.shape) if i not in gone]
    )
    return builder.local([x], {0: x.ref}, output, attrs={**builder.node.attrs, "squeeze_dims": tuple(gone)})


# Ops that move elements along other axes.


@rule("Transpose")
def _transpose(builder: Builder, x: Value, permutation: Value) -> Outputs:
    if x.layout is Layout.PARTIAL:
        return builder.local([x, permutation], {0: x.ref}, Output(Layout.PARTIAL))
    order = builder.numbers(permutation)
    if not x.is_split or order is None or sorted(order) != list(range(len(x.shape))):
        return None
    return builder.local(
        [x, permutation], {0: x.ref}, like(x, order.index(x.axis), [x.shape[i] for i in order])
    )


@rule("ConcatV2", "Pack")
def _join(builder: Builder, *inputs: Value) -> Outputs:
    is_pack = builder.node.op == "Pack"
    parts = inputs if is_pack else inputs[:-1]
    if (x := next((part for part in parts if part.is_split), None)) is None:
        return None
    if is_pack:
        at = builder.node.attrs["axis"] % (len(x.shape) + 1)
        output = like(x, x.axis + (at <= x.axis), [*x.shape[:at], len(parts), *x.shape[at:]])
    elif (at := _axis(builder, inputs[-1], len(x.shape))) is None:
        return None
    elif at == x.axis:
        return _join_batches(builder, inputs, x)
    else:
        output = like(x, dims=_with(x.shape, at))
    return builder.local(inputs, {i: builder.rows(part, x.axis) for i, part in enumerate(parts)}, output)


def _join_batches(builder: Builder, inputs: Sequence[Value], x: Value) -> Outputs:
    """Joins whole batches, as a GAN does its real and its made images, and splits the result anew."""
    if not all(part.dims and is_batch(builder.in_batches(part.dims[x.axis])) for part in inputs[:-1]):
        return None
    return builder.split_afterwards(
        inputs,
        [*[None] * x.axis, BATCH * _REGROUPED * sizes.symbol(builder.node.name), *x.shape[x.axis + 1 :]],
    )


@rule("Split", "SplitV", "Unpack")
def _split(builder: Builder, *inputs: Value) -> Outputs:
    node = builder.node
    position = int(node.op == "Split")
    if not (x := inputs[position]).is_split:
        return None
    if node.op == "Unpack":
        at = node.attrs["axis"] % len(x.shape)
        output = like(x, x.axis - (at < x.axis), x.shape[:at] + x.shape[at + 1 :])
    else:
        at = _axis(builder, inputs[0 if position else 2], len(x.shape))
        output = like(x, dims=_with(x.shape, at or 0))
    return (
        None
        if at in (None, x.axis)
        else builder.local(inputs, {position: x.ref}, *[output] * len(node.dtypes))
    )


@rule("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def _pad(builder: Builder, x: Value, paddings: Value, *others: Value) -> Outputs:
    ints = builder.ints(paddings)
    if not x.is_split or ints is None or ints.shape != (len(x.shape), 2) or ints[x.axis].tolist() != [0, 0]:
        return None
    dims = [dim if pair == [0, 0] else None for dim, pair in zip(x.shape, ints.tolist())]
    return builder.local([x, paddings, *others], {0: x.ref}, like(x, dims=dims))


@rule("ReverseSequence")
def _reverse_sequence(builder: Builder, x: Value, lengths: Value) -> Outputs:
    if not x.is_split or builder.node.attrs["batch_dim"] != x.axis:
        return None
    return builder.local([x, lengths], {0: x.ref, 1: builder.rows(lengths, 0)}, like(x, dims=x.shape))


@rule("Slice", is_source=True)
def _slice(builder: Builder, x: Value, begin: Value, size: Value) -> Outputs:
    starts, dims = _vector(builder, begin), _vector(builder, size)
    if starts is None or dims is None or (x.is_split and not len(starts) == len(dims) == len(x.shape)):
        return None
    if not x.is_split or starts[x.axis] != 0 or builder.in_batches(dims[x.axis]) not in (-1, x.shape[x.axis]):
        return builder.split_afterwards([x, begin, size], _open(dims))
    given = {0: x.ref, 2: size.ref if dims[x.axis] == -1 else builder.local_shape(size, x.axis)}
    return builder.local([x, begin, size], given, like(x, dims=_open(dims)))


def _untouched(builder: Builder, bounds: Sequence[Value], rank: int) -> list[int | None] | None:
    """Returns, for each axis of a StridedSlice's output, the input's axis that it takes whole, if any."""
    vectors = [_vector(builder, bound) for bound in bounds]
    if None in vectors:
        return None
    index = sizes.index_of(builder.node, *vectors)
    index += [...] * (... not in index)
    spare = rank - sum(item is not None and item is not ... for item in index)
    axes: list[int | None] = []
    axis = 0
    for item in index:
        items: list[Any] = [slice(None, None, 1)] * spare if item is ... else [item]
        for own in items:
            if own is None or isinstance(own, slice):
                axes.append(axis if own in (slice(None, None, 1), slice(0, None, 1)) else None)
            axis += own is not None
    return axes


@rule("StridedSlice")
def _strided_slice(builder: Builder, x: Value, *bounds: Value) -> Outputs:
    axes = _untouched(builder, bounds, len(x.shape)) if x.is_split else None
    if axes is None or x.axis not in axes:
        return None
    dims = [None if axis is None else x.shape[axis] for axis in axes]
    return builder.local([x, *bounds], {0: x.ref}, like(x, axes.index(x.axis), dims))


@rule("StridedSliceGrad", is_source=True)
def _strided_slice_grad(builder: Builder, *inputs: Value) -> Outputs:
    shape, *bounds, gradient = inputs
    dims = _vector(builder, shape)
    axes = _untouched(builder, bounds, len(dims)) if dims is not None and gradient.is_split else None
    if axes is None or dims is None or len(axes) != len(gradient.shape):
        return builder.split_afterwards(inputs, dims or ())
    if (axis := axes[gradient.axis]) is None or not is_batch(builder.in_batches(dims[axis])):
        return builder.split_afterwards(inputs, dims)
    return builder.local(
        inputs, {0: builder.local_shape(shape, axis), 4: gradient.ref}, like(gradient, axis, dims)
    )


@rule("ResourceGather", "Gather", "GatherV2")
def _gather(builder: Builder, *inputs: Value) -> Outputs:
    x, indices, *rest = inputs
    shared = builder.node.attrs.get("batch_dims", 0)
    first = next((value for value in (indices, x) if value.is_split), None)
    axis = 0 if not rest or builder.numbers(rest[0]) == [0] else _axis(builder, rest[0], len(x.dims or ()))
    if first is None or axis is None or indices.dims is None or not 0 <= shared <= axis:
        return None
    dims: list[Dim | None] | None = None
    if x.dims is not None:
        dims = [*x.dims[:axis], *indices.dims[shared:], *x.dims[axis + 1 :]]
    elif builder.node.shapes and (hint := builder.node.shapes[0]) is not None:  # as from a variable
        dims = [*indices.dims, *[None] * (len(hint) - len(indices.dims))]
    if first.axis < shared:
        return builder.local(
            inputs, {i: builder.rows(inputs[i], first.axis) for i in (0, 1)}, like(first, dims=dims)
        )
    if first is indices:
        return builder.local(inputs, {1: indices.ref}, like(indices, axis + indices.axis - shared, dims))
    moved = x.axis + (x.axis > axis) * (len(indices.dims) - shared - 1)
    return None if x.axis == axis else builder.local(inputs, {0: x.ref}, like(x, moved, dims))
