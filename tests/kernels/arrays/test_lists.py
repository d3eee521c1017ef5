"""Each case is a function of `x` that uses its op. It runs by itself, and as a step of a loop."""

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.registry import KERNELS, Backend
from fnmesh_worker.values.opaque import from_portable, to_portable
from fnmesh_worker.values.tensor_lists import ListType, TensorList
from tests.execution.direct import Direct
from tests.kernels.oracle import normal

raw = tf.raw_ops
FLOATS = {"element_dtype": tf.float32}


def split(x):
    return raw.TensorListFromTensor(tensor=x, element_shape=-1)


def stack(items, shape=-1, **attrs):
    return raw.TensorListStack(input_handle=items, element_shape=shape, **FLOATS, **attrs)


def empty(limit=-1):
    return raw.EmptyTensorList(element_shape=-1, max_num_elements=limit, **FLOATS)


def reserve(length, shape=-1):
    return raw.TensorListReserve(element_shape=shape, num_elements=length, **FLOATS)


def push(items, item):
    return raw.TensorListPushBack(input_handle=items, tensor=item)


def pop(items):
    rest, item = raw.TensorListPopBack(input_handle=items, element_shape=-1, **FLOATS)
    return stack(rest, tf.shape(item)), item


def get(items, index, shape=-1):
    return raw.TensorListGetItem(input_handle=items, index=index, element_shape=shape, **FLOATS)


def put(items, index, item, grows=False):
    return raw.TensorListSetItem(
        input_handle=items, index=index, item=item, resize_if_index_out_of_bounds=grows
    )


def value_of(optional):
    return raw.OptionalGetValue(optional=optional, output_types=[tf.float32], output_shapes=[None])


def forked(x):
    base = push(empty(), x)
    return stack(push(base, x + 1)), stack(push(base, x + 2)), stack(base)


LIST_CASES = [
    ("EmptyTensorList", lambda x: stack(empty(), tf.shape(x))),
    ("EmptyTensorList", lambda x: stack(push(push(empty(1), x), x))),
    ("TensorListReserve", lambda x: stack(reserve(2, tf.shape(x)))),
    ("TensorListReserve", lambda x: stack(reserve(tf.size(x) - 1), [])),
    ("TensorListFromTensor", lambda x: stack(split(x))),
    ("TensorListFromTensor", lambda x: stack(raw.TensorListFromTensor(tensor=x, element_shape=[2]))),
    ("TensorListStack", lambda x: stack(split(x), num_elements=3)),
    ("TensorListStack", lambda x: stack(split(x), num_elements=2)),
    ("TensorListStack", lambda x: stack(split(x), tf.shape(x)[1:] + 1)),
    ("TensorListStack", lambda x: stack(reserve(tf.size(x)))),
    ("TensorListLength", lambda x: raw.TensorListLength(input_handle=split(x))),
    (
        "TensorListElementShape",
        lambda x: raw.TensorListElementShape(input_handle=reserve(1, tf.shape(x)), shape_type=tf.int64),
    ),
    ("TensorListGetItem", lambda x: get(split(x), 2)),
    ("TensorListGetItem", lambda x: get(put(reserve(2), 0, x), 1)),
    ("TensorListGetItem", lambda x: get(reserve(2), 1, tf.shape(x))),
    ("TensorListSetItem", lambda x: stack(put(reserve(3), 1, x))),
    ("TensorListSetItem", lambda x: stack(put(reserve(1), 2, x))),
    ("TensorListSetItem", lambda x: stack(put(reserve(1), 2, x, grows=True))),
    ("TensorListSetItem", lambda x: stack(put(split(x), 0, x))),
    ("TensorListPushBack", forked),
    ("TensorListPushBack", lambda x: stack(push(split(x), tf.reduce_sum(x, 0)))),
    ("TensorListPopBack", lambda x: pop(split(x))),
    (
        "TensorListGather",
        lambda x: raw.TensorListGather(input_handle=split(x), indices=[2, 0], element_shape=-1, **FLOATS),
    ),
    (
        "TensorListScatter",
        lambda x: stack(raw.TensorListScatter(tensor=x, indices=[4, 0, 1], element_shape=-1)),
    ),
    (
        "TensorListScatterV2",
        lambda x: stack(
            raw.TensorListScatterV2(tensor=x, indices=[2, 0, 1], element_shape=-1, num_elements=5)
        ),
    ),
    (
        "TensorListScatterIntoExistingList",
        lambda x: stack(
            raw.TensorListScatterIntoExistingList(input_handle=split(x), tensor=-x, indices=[3, 0, 1])
        ),
    ),
    (
        "TensorListResize",
        lambda x: [stack(raw.TensorListResize(input_handle=split(x), size=n)) for n in (1, 5)],
    ),
    ("TensorListConcat", lambda x: raw.TensorListConcat(input_handle=split(x), **FLOATS)),
    (
        "TensorListConcatV2",
        lambda x: raw.TensorListConcatV2(
            input_handle=put(reserve(2), 0, x), element_shape=-1, leading_dims=[3, 1], **FLOATS
        ),
    ),
    ("TensorListSplit", lambda x: get(raw.TensorListSplit(tensor=x, element_shape=-1, lengths=[1, 2]), 1)),
    (
        "TensorListConcatLists",
        lambda x: stack(raw.TensorListConcatLists(input_a=split(x), input_b=split(-x), **FLOATS)),
    ),
    ("OptionalFromValue", lambda x: value_of(tf.add_n([raw.OptionalFromValue(components=[x])] * 2))),
    ("OptionalGetValue", lambda x: value_of(raw.ZerosLike(x=raw.OptionalFromValue(components=[x])))),
    ("OptionalNone", lambda x: value_of(raw.OptionalNone()) + x),
    (
        "OptionalHasValue",
        lambda x: [
            raw.OptionalHasValue(optional=o)
            for o in (raw.OptionalNone(), raw.OptionalFromValue(components=[x]))
        ],
    ),
]
ALSO_TESTED = {op for op, _ in LIST_CASES}
INPUTS = [normal(3, 2), normal(0, 2), np.float32(1), normal(3)]


@pytest.mark.parametrize(("op", "function"), LIST_CASES, ids=[op for op, _ in LIST_CASES])
def test_matches_tensorflow(op, function):
    def in_a_loop(x):
        def step(total):
            parts = [tf.reshape(tf.cast(part, tf.float32), [-1]) for part in tf.nest.flatten(function(x))]
            return [total + tf.reduce_sum(tf.cumsum(tf.concat([[1.0], *parts], 0)))]

        return tf.while_loop(lambda total: True, step, [0.0], maximum_iterations=2)

    for form in [function] if KERNELS[op].backend is Backend.HOST else [function, in_a_loop]:
        direct = Direct(form, tf.TensorSpec(None))
        assert op in {node.op for node in direct.inlined.walk()}
        for x in INPUTS:
            direct.check(x)


@pytest.mark.parametrize("items", [[], [None, normal(2)], [normal(1), normal(3)]])
def test_a_list_survives_the_trip_to_another_worker(items):
    sent = TensorList.from_items(ListType(np.dtype(np.float32), (-1,), 5), items)
    received = from_portable(to_portable(sent))
    assert received.type == sent.type
    np.testing.assert_equal(received.items(), items)
