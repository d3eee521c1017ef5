"""Tensors survive the trip through the REST API's JSON, and any other JSON is refused with a reason."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import Error
from fnmesh_server.front_end import json_requests, json_responses
from fnmesh_server.serving.routes import Signature

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)
DTYPES = [
    np.dtype(name)
    for name in ("bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64")
]
KEYS = st.sampled_from(["instances", "inputs", "examples", "context", "b64", "x", "y"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=8,
)


def there_and_back(name, tensor):
    document = json_requests.parse(json_responses.predictions({name: tensor}, as_rows=False))
    return json_requests.to_tensor(document["outputs"], tensor.dtype)


@QUICK
@given(arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)))
def test_numbers_come_back_exactly(tensor):
    np.testing.assert_array_equal(there_and_back("y", tensor.T), tensor.T, strict=True)


@QUICK
@given(
    st.lists(st.binary(max_size=4) | st.text(max_size=4).map(str.encode)), st.sampled_from(["y", "y_bytes"])
)
def test_strings_come_back_exactly(items, name):
    assert there_and_back(name, tensors.strings(items)).tolist() == items


def test_characters_that_span_two_blocks_come_back():
    items = ["€".encode() * 100_000]
    assert there_and_back("y", tensors.strings(items)).tolist() == items


def test_a_default_does_not_hide_a_misspelt_input():
    signature = Signature("s", "", {"scale": np.dtype(np.float32)}, {"scale": np.float32(1)}, ("y",))
    assert json_requests.predict_inputs({"inputs": {}}, signature) == {}
    assert json_requests.predict_inputs({"inputs": {"scale": 2, "spare": 3}}, signature) == {"scale": 2}
    with pytest.raises(Error, match="does not have named input: 'scael'"):
        json_requests.predict_inputs({"inputs": {"scael": 2}}, signature)


@QUICK
@given(st.dictionaries(KEYS, VALUES, max_size=2), st.sampled_from([*DTYPES, dtypes.STRING]))
def test_any_document_is_read_or_refused(document, dtype):
    parsed = json_requests.parse(json.dumps(document).encode())
    with contextlib.suppress(Error):
        inputs = json_requests.predict_inputs(parsed, Signature("s", "", {"x": dtype}, {}, ("y",)))
        assert inputs["x"].dtype == dtype
    with contextlib.suppress(Error):
        assert json_requests.examples(parsed).WhichOneof("kind")
