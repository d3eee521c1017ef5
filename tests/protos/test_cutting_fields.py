"""Cutting a field out of a message gives what protobuf's own parser does, or else declines."""

import random

from google.protobuf.message import DecodeError

from fnmesh_protos import fields
from fnmesh_protos.tf.eager_pb2 import RecvTensorResponse
from fnmesh_server.eager.client import CONTENT_PATH


def parsed(raw):
    try:
        return RecvTensorResponse.FromString(raw)
    except DecodeError:
        return None


def test_the_rest_and_the_content_make_the_message_again():
    rng, cuts = random.Random(0), 0
    for _ in range(3000):
        tensor = {"dtype": "DT_UINT8", "tensor_content": rng.randbytes(rng.randrange(300)), "int_val": [-1]}
        raw = bytearray(RecvTensorResponse(tensor=tensor, is_dead=rng.random() < 0.5).SerializeToString())
        if is_damaged := rng.random() < 0.5:
            raw[rng.randrange(min(len(raw), 12))] = rng.randrange(256)
            raw = raw[: rng.choice([None, -1])] * rng.choice([1, 2])
        cut = fields.cut_out(memoryview(raw), CONTENT_PATH)
        assert cut or is_damaged or not tensor["tensor_content"]
        if cut and (message := parsed(cut[0])) is not None:
            message.tensor.tensor_content, cuts = cut[1].tobytes(), cuts + 1
            assert message == parsed(bytes(raw))
    assert cuts > 1000
