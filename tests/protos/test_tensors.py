import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from fnmesh_protos import dtypes, literals, tensors
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.transport import wire
from fnmesh_protos.transport.chunks import Assembler, Packer
from fnmesh_protos.values import Composite
from tests.functions import fails

NUMERIC = [dtypes.from_enum(number) for number in (1, 2, 3, 4, 5, 6, 8, 9, 10, 14, 17, 18, 19, 22, 23)]
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@st.composite
def arrays(draw):
    shape = draw(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    dtype, size = draw(st.sampled_from([*NUMERIC, dtypes.STRING])), int(np.prod(shape))
    if dtype == dtypes.STRING:
        return tensors.strings(draw(st.lists(st.binary(max_size=200), min_size=size, max_size=size)), shape)
    numbers = np.array(draw(st.lists(st.integers(-(2**62), 2**62), min_size=size, max_size=size)), np.int64)
    with np.errstate(over="ignore"):
        return numbers.astype(dtype).reshape(shape[::-1]).T


def assert_equal(got, want):
    assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


def parsed_by_tensorflow(proto):
    tensor = tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype))
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


@quick
@given(arrays(), st.booleans())
def test_tensorflow_and_fnmesh_read_each_others_tensors(array, listed):
    proto = tensors.to_proto(array, listed=listed)
    assert_equal(tensors.from_proto(proto), array)
    assert_equal(parsed_by_tensorflow(proto), array)
    written = tf.io.serialize_tensor(parsed_by_tensorflow(proto)).numpy()
    assert_equal(tensors.from_proto(TensorProto.FromString(written)), array)


@quick
@given(st.lists(arrays(), max_size=4))
def test_values_survive_the_internal_wire(values):
    packed = wire.pack([*values, Composite("a kind", (Composite("empty"), *values))])
    *plain, composite = wire.unpack(packed.layout, np.frombuffer(b"".join(packed.buffers), np.uint8))
    assert (composite.kind, composite.parts[0]) == ("a kind", Composite("empty"))
    for got, want in zip([*plain, *composite.parts[1:]], values * 2, strict=True):
        assert_equal(got, want)


def test_large_tensors_travel_in_chunks_and_small_ones_inline():
    sent = [np.arange(700_000.0), np.arange(3), tensors.strings([b"x" * 900_000, b"", b"y\0" * 200_000])]
    packer = Packer()
    values = [packer.value(array) for array in sent]
    assembler = Assembler(values)
    for chunk in packer.chunks():
        assert not assembler.complete
        assembler.add(chunk)
    assert sorted(assembler.tensors()) == [0, 2]
    for position, array in assembler.tensors().items():
        assert_equal(array, sent[position])


def three(fields):
    return text_format.Parse(f"tensor_shape {{ dim {{ size: 3 }} }} {fields}", TensorProto())


@pytest.mark.parametrize(
    "fields",
    [
        "dtype: DT_INT32 int_val: [1, 2]",
        "dtype: DT_INT32 int_val: [1, 2, 3, 4]",
        "dtype: DT_INT32 float_val: [1, 2]",
        "dtype: DT_INT8 int_val: 300",
        "dtype: DT_STRING",
        'dtype: DT_STRING string_val: ["a", "b\\000"]',
        'dtype: DT_STRING tensor_content: "\\001\\000\\002abc"',
        "dtype: DT_COMPLEX64 scomplex_val: [1, 2, 3, 4]",
        "dtype: DT_HALF half_val: 15360",
        "dtype: DT_BFLOAT16 half_val: 16256",
        'dtype: DT_UINT8 int_val: 9 tensor_content: "abc"',
    ],
)
def test_odd_encodings_mean_what_they_do_to_tensorflow(fields):
    assert_equal(tensors.from_proto(three(fields)), parsed_by_tensorflow(three(fields)))


@pytest.mark.parametrize(
    "fields",
    [
        'dtype: DT_INT32 tensor_content: "abc"',
        'dtype: DT_BOOL tensor_content: "\\000\\001\\002"',
        'dtype: DT_STRING tensor_content: "\\005ab"',
        "dtype: DT_INVALID",
    ],
)
def test_malformed_tensors_are_refused(fields):
    with fails("INVALID_ARGUMENT"):
        tensors.from_proto(three(fields))


@pytest.mark.parametrize(("size", "code"), [(-1, "INVALID_ARGUMENT"), (2**40, "RESOURCE_EXHAUSTED")])
def test_a_shape_must_be_known_and_earned(size, code):
    with fails(code):
        tensors.from_proto(TensorProto(dtype="DT_FLOAT", tensor_shape=tensors.shape_to_proto([size])))


@pytest.mark.parametrize(
    ("value", "dtype", "wanted"),
    [
        (1, "float32", 1.0),
        ([1, 255], "uint8", [1, 255]),
        (2**63, "uint64", 2**63),
        ([], "int32", []),
        (2, "complex64", 2),
        (["é"], "O", ["é".encode()]),
    ],
)
def test_python_values_take_a_dtype_that_they_fit(value, dtype, wanted):
    converted = literals.convert(literals.to_array(value), np.dtype(dtype))
    assert (converted.dtype, converted.tolist()) == (np.dtype(dtype), wanted)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "int32"),
        (256, "uint8"),
        (-1, "uint64"),
        (1e300, "float32"),
        (1, "bool"),
        ("1", "int32"),
        (1j, "float64"),
        ([1, [2]], "int32"),
        (2**70, "int64"),
        (None, "float32"),
    ],
)
def test_python_values_that_do_not_fit_are_refused(value, dtype):
    with fails("INVALID_ARGUMENT"):
        literals.convert(literals.to_array(value), np.dtype(dtype))


@quick
@given(arrays())
def test_listed_values_written_as_bytes_are_what_tensorflow_reads(array):
    proto = TensorProto.FromString(b"".join(tensors.serialize_listed(array)))
    assert not proto.tensor_content
    assert_equal(parsed_by_tensorflow(proto), array)


def test_long_lists_of_integers_keep_their_extremes():
    array = np.resize(np.array([0, 127, 128, -1, 2**63 - 1, -(2**63)]), 200_001)
    assert list(TensorProto.FromString(b"".join(tensors.serialize_listed(array))).int64_val) == array.tolist()
