"""The rules for tensor lists and optionals, in which loops and branches keep their activations."""

from collections.abc import Sequence
from dataclasses import replace

from fnmesh_graph.graph import Ref
from fnmesh_graph.passes.data_parallel import sizes
from fnmesh_graph.passes.data_parallel.builder import (
    WHOLE,
    Builder,
    Layout,
    Output,
    Outputs,
    UnsplittableListError,
    Value,
    like,
    rule,
)
from fnmesh_graph.passes.data_parallel.sizes import BATCH, is_batch
from fnmesh_protos.dtypes import VARIANT

_PER_REPLICA = (Layout.ROWS, Layout.LOCAL_SHAPE)


def merged(first: Value, second: Value, name: str) -> Value:
    """Returns what is known of both of two values that have one layout."""
    dims = None
    if first.dims is not None and second.dims is not None and len(first.dims) == len(second.dims):
        dims = tuple(
            own
            if own == other
            else sizes.symbol(name, i) * (BATCH if is_batch(own) and is_batch(other) else 1)
            for i, (own, other) in enumerate(zip(first.dims, second.dims))
        )
    if first.is_split and dims is None:
        raise UnsplittableListError
    are_equal = (
        first.ints is not None and second.ints is not None and first.ints.tolist() == second.ints.tolist()
    )
    return Value(first.ref, first.layout, dims, first.axis, first.ints if are_equal else None)


def _emit(builder: Builder, inputs: Sequence[Value], given: dict[int, Ref], *results: Value) -> list[Value]:
    """Adds the node, whose outputs are known to be like `results`."""
    forms = (
        Output(value.layout, value.axis, value.shape[value.axis], value.dims) if value.is_split else WHOLE
        for value in results
    )
    made = builder.local(inputs, given, *forms)
    assert made is not None
    return [
        new
        if old.layout is Layout.EMPTY and builder.dtypes[new.ref] != VARIANT
        else replace(old, ref=new.ref)
        for old, new in zip(results, made)
    ]


def _element_shape(builder: Builder, shape: Value, elements: Value) -> Ref:
    """Returns the `element_shape` to give an op on a replica's list."""
    if not elements.is_split or shape.layout is Layout.LOCAL_SHAPE:
        # The lists inside a list are scalars, whatever their own elements are.
        return shape.ref if elements.is_split else builder.whole(shape)
    ints = builder.ints(shape)
    if ints is not None and (
        ints.tolist() in (-1, []) or (ints.shape == (len(elements.shape),) and ints[elements.axis] == -1)
    ):
        return shape.ref
    if ints is not None and ints.shape == (len(elements.shape),) and is_batch(ints[elements.axis]):
        return builder.local_shape(shape, elements.axis)
    raise UnsplittableListError


@rule("EmptyTensorList", "TensorListReserve", is_source=True)
def _new_list(builder: Builder, shape: Value, size: Value) -> Outputs:
    if not builder.splits_lists:
        return None
    if shape.layout is Layout.LOCAL_SHAPE:
        return _emit(builder, [shape, size], {0: shape.ref}, replace(shape, layout=Layout.ROWS))
    ints = builder.ints(shape)
    dims = tuple(ints.tolist()) if ints is not None and ints.ndim == 1 else None
    if (axis := next((i for i, dim in enumerate(dims or ()) if is_batch(dim)), None)) is not None:
        known = tuple(
            sizes.symbol(builder.scope, builder.node.name, i) if dim == -1 else dim
            for i, dim in enumerate(dims or ())
        )
        given = {0: builder.local_shape(shape, axis)}
        return _emit(builder, [shape, size], given, Value(shape.ref, Layout.ROWS, known, axis))
    # The sizes of an empty list are those that it was given, with -1 for any.
    return _emit(
        builder, [shape, size], {}, Value(shape.ref, Layout.EMPTY if ints is not None else Layout.WHOLE, dims)
    )


@rule("OptionalNone", is_source=True)
def _none(builder: Builder) -> Outputs:
    return _emit(builder, [], {}, Value(Ref(""), Layout.EMPTY, None)) if builder.splits_lists else None


@rule("OptionalFromValue", "OptionalGetValue", is_source=True)
def _optional(builder: Builder, *inputs: Value) -> Outputs:
    if (
        not builder.splits_lists
        or len(inputs) != 1
        or len(builder.node.dtypes) != 1
        or inputs[0].layout is Layout.PARTIAL
    ):
        return None
    return _emit(builder, inputs, {0: inputs[0].ref}, inputs[0])


@rule("TensorListFromTensor")
def _from_tensor(builder: Builder, x: Value, shape: Value) -> Outputs:
    if not builder.splits_lists or not x.is_split or not x.axis:
        return None
    elements = Value(x.ref, Layout.ROWS, x.shape[1:], x.axis - 1)
    return _emit(builder, [x, shape], {0: x.ref, 1: _element_shape(builder, shape, elements)}, elements)


@rule("TensorListStack")
def _stack(builder: Builder, items: Value, shape: Value) -> Outputs:
    if not items.is_split:
        return None
    given = {0: items.ref, 1: _element_shape(builder, shape, items)}
    return builder.local([items, shape], given, like(items, items.axis + 1, [None, *items.shape]))


@rule("TensorListGetItem", "TensorListPopBack", is_source=True)
def _read(builder: Builder, *inputs: Value) -> Outputs:
    items, shape = inputs[0], inputs[-1]
    if items.layout is Layout.EMPTY and shape.layout is Layout.LOCAL_SHAPE:
        items = replace(shape, ref=items.ref, layout=Layout.ROWS)
    given = {0: items.ref, len(inputs) - 1: _element_shape(builder, shape, items)}
    outputs = _emit(builder, inputs, given, *[items] * len(builder.node.dtypes))
    if outputs[-1].dims is None and builder.node.shapes:
        name = f"{builder.scope}/{builder.node.name}"
        outputs[-1] = replace(outputs[-1], dims=sizes.from_hint(builder.node.shapes[-1], name))
    return outputs


@rule("TensorListSetItem", "TensorListPushBack", is_source=True)
def _write(builder: Builder, *inputs: Value) -> Outputs:
    items, item, last = inputs[0], inputs[-1], len(inputs) - 1
    if not builder.splits_lists:
        return None
    if item.layout is Layout.PARTIAL:
        item = replace(item, ref=builder.whole(item), layout=Layout.WHOLE)
    if items.is_split and builder.dtypes[item.ref] != VARIANT:
        item = replace(
            item if item.is_split and item.axis == items.axis else items, ref=builder.rows(item, items.axis)
        )
    if (
        items.layout is Layout.EMPTY
        and item.is_split
        and items.dims
        and items.dims[item.axis : item.axis + 1] != (-1,)
    ):
        raise UnsplittableListError  # it was made for a batch of one size
    return _emit(builder, inputs, {0: items.ref, last: item.ref}, _holding_both(builder, items, item))


def combine_lists(builder: Builder, inputs: Sequence[Value]) -> Outputs:
    """Is the rule for an elementwise op on lists, such as their sum."""
    result = replace(inputs[0], ints=None)
    for other in inputs[1:]:
        result = _holding_both(builder, result, other)
    return _emit(
        builder, inputs, {i: value.ref for i, value in enumerate(inputs)}, replace(result, ints=None)
    )


def _holding_both(builder: Builder, first: Value, second: Value) -> Value:
    if Layout.EMPTY in (first.layout, second.layout):
        return second if first.layout is Layout.EMPTY else first
    if (first.layout, first.axis) == (second.layout, second.axis):
        return merged(first, second, f"{builder.scope}/{builder.node.name}")
    if not builder.scope:
        raise UnsplittableListError
    # An earlier pass over a loop's body took the list to be whole. The next pass starts from this layout.
    builder.is_provisional = True
    return first if first.layout in _PER_REPLICA else second


@rule("TensorListLength", "OptionalHasValue")
def _length(builder: Builder, items: Value) -> Outputs:
    return builder.local([items], {0: items.ref}, WHOLE)


@rule("TensorListElementShape")
def _shape_of_elements(builder: Builder, items: Value) -> Outputs:
    if not items.is_split:
        return None
    return _emit(builder, [items], {0: items.ref}, replace(items, layout=Layout.LOCAL_SHAPE))
