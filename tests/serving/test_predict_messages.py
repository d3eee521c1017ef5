"""A request whose large inputs are only viewed gives what protobuf's own parser does."""

import asyncio

import numpy as np
import pytest

from fnmesh_protos import tensors
from fnmesh_protos.errors import Error
from fnmesh_protos.v1.serving_pb2 import PredictRequest
from fnmesh_server.api import predict_messages

LARGE = 1 << 17


def random_field(rng):
    """Returns a request with one field, which may be a damaged input."""
    if rng.random() < 0.2:
        return PredictRequest(model_spec={"name": f"model{rng.integers(9)}"}).SerializeToString()
    values = rng.integers(0, 2, (rng.choice([1, LARGE]), rng.integers(1, 3)))
    tensor = tensors.to_proto(values.astype(rng.choice(["f4", "i8", "?", "f2"])), listed=rng.random() < 0.2)
    if rng.random() < 0.1:
        tensor.tensor_shape.dim[1].size += 1
    raw = bytearray(PredictRequest(inputs={str(rng.choice([*"abcd"])): tensor}).SerializeToString())
    if rng.random() < 0.1:
        raw[rng.integers(min(len(raw), 32))] = rng.integers(256)
    return bytes(raw)


def outcome(decode):
    try:
        request, inputs = decode()
    except Error as error:
        return error.code
    described = {name: (x.dtype, x.shape, x.tobytes()) for name, x in inputs.items()}
    return request.model_spec, list(request.output_filter), described


@pytest.mark.parametrize("seed", range(10))
def test_views_change_no_request_and_no_refusal(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        raw = b"".join(random_field(rng) for _ in range(rng.integers(1, 5)))
        viewed = outcome(lambda raw=raw: asyncio.run(predict_messages.unpack(raw)))
        assert viewed == outcome(lambda raw=raw: predict_messages._decode(raw))


def test_a_large_input_is_not_copied():
    given = {"image": np.arange(LARGE, dtype=np.float32), "size": np.int32(3)}
    request = PredictRequest(inputs={name: tensors.to_proto(np.asarray(x)) for name, x in given.items()})
    _, inputs = asyncio.run(predict_messages.unpack(raw := request.SerializeToString()))
    np.testing.assert_equal(inputs, given)
    assert np.shares_memory(inputs["image"], np.frombuffer(raw, np.uint8))
