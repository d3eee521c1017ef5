"""The messages of Predict to and from tensors, with few copies of their bytes."""

import math
from collections.abc import Mapping

import numpy as np

from fnmesh_protos import fields, tensors
from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_protos.v1.serving_pb2 import ModelSpec, PredictRequest, PredictResponse
from fnmesh_server.api import values
from fnmesh_server.api.handlers import parse
from fnmesh_server.tasks import on_thread_if_large

# The numbers of the two fields of a map's entry.
_KEY, _VALUE = 1, 2
_CONTENT_PATH = (PredictRequest.INPUTS_FIELD_NUMBER, _VALUE, TensorProto.TENSOR_CONTENT_FIELD_NUMBER)
# Copying fewer bytes is quicker than finding them.
_LARGE_BYTES = 1 << 17
_MOST_OTHER_BYTES = 1 << 10


async def unpack(raw: bytes) -> tuple[PredictRequest, dict[str, Tensor]]:
    """Returns a request, which may lack its inputs, and those. Large ones are views of `raw`."""
    if len(raw) >= _LARGE_BYTES and (present := fields.split(memoryview(raw))) is not None:
        viewed = [_viewed(field.whole) for field in present]
        if large := list(filter(None, viewed)):
            rest = [field.whole for field, view in zip(present, viewed) if view is None]
            request, inputs = await on_thread_if_large(sum(map(len, rest)), lambda: _decode(b"".join(rest)))
            # Of a name that comes twice, only the whole message can say which counts.
            if len(joined := inputs | dict(large)) == len(inputs) + len(large):
                return request, joined
    return await on_thread_if_large(len(raw), _decode, raw)


def _viewed(field: memoryview) -> tuple[str, Tensor] | None:
    """Returns the name and a view of the input that a field holds, if it is large and plainly right."""
    cut = fields.cut_out(field, _CONTENT_PATH) if len(field) >= _LARGE_BYTES else None
    if cut is None or len(cut[0]) > _MOST_OTHER_BYTES:
        return None
    try:
        ((name, tensor),) = parse(PredictRequest, cut[0]).inputs.items()
        dtype, shape = tensors.declared(tensor)
    except (Error, ValueError):  # protobuf drops an entry that has an unknown field
        return None
    if dtype.kind in "bO" or len(cut[1]) != math.prod(shape) * dtype.itemsize:
        return None
    return name, np.ndarray(shape, dtype, cut[1])


def _decode(raw: bytes) -> tuple[PredictRequest, dict[str, Tensor]]:
    request, inputs = parse(PredictRequest, raw), {}
    given, name = request.inputs, ""
    try:
        protos = {name: given[name] for name in given}
        values.check_repeats(protos.values())
        for name, tensor in protos.items():
            inputs[name] = tensors.from_proto(tensor)
    except Error as error:
        error.message = f"tensor parsing error: {name or 'an input'}: {error.message}"
        raise
    return request, inputs


def pack(spec: ModelSpec, outputs: Mapping[str, Tensor]) -> bytes:
    """Returns a PredictResponse whose tensors list their values, as TensorFlow Serving's do."""
    parts: list[fields.Buffer] = [PredictResponse(model_spec=spec).SerializeToString()]
    for name, tensor in outputs.items():
        entry = [
            *fields.delimited(_KEY, [name.encode()]),
            *fields.delimited(_VALUE, tensors.serialize_listed(tensor)),
        ]
        parts += fields.delimited(PredictResponse.OUTPUTS_FIELD_NUMBER, entry)
    return b"".join(parts)
