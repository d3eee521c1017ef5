"""Writes the JSON of TensorFlow Serving's REST responses."""

import base64
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson
from google.protobuf import json_format
from grpc import StatusCode

from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.serving_pb2 import GetModelStatusResponse, ModelVersionStatus, MultiInferenceResponse
from fnmesh_server.serving.routes import Version

_BYTES_SUFFIX = "_bytes"
_CODE_NAMES = {code.value[0]: code.name for code in StatusCode}


def predictions(outputs: Mapping[str, Tensor], as_rows: bool) -> bytes:
    """Returns an answer in row form or in column form. The name of an only output is left out."""
    if not outputs:
        raise invalid("Cannot convert empty tensor map to JSON: the signature has no outputs; use gRPC")
    if as_rows:
        _check_rows(outputs)
    columns = {name: _encodable(name, tensor) for name, tensor in outputs.items()}
    if len(columns) == 1:
        (content,) = columns.values()
    else:
        content = [dict(zip(columns, row)) for row in zip(*columns.values())] if as_rows else columns
    return _dumps({"predictions" if as_rows else "outputs": content})


def results(result: MultiInferenceResponse.Result) -> bytes:
    if result.HasField("regression_result"):
        return _dumps(
            {"results": [_number(np.float32(own.value)) for own in result.regression_result.regressions]}
        )
    rows = result.classification_result.classifications
    return _dumps(
        {"results": [[[own.label, _number(np.float32(own.score))] for own in row.classes] for row in rows]}
    )


def status(response: GetModelStatusResponse) -> bytes:
    listed = [
        {
            "version": str(own.version),
            "state": ModelVersionStatus.State.Name(own.state),
            "status": {
                "error_code": _CODE_NAMES[own.status.error_code],
                "error_message": own.status.error_message,
            },
        }
        for own in response.model_version_status
    ]
    return _dumps({"model_version_status": listed}, orjson.OPT_INDENT_2)


def metadata(version: Version) -> bytes:
    spec, definitions = (
        json_format.MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        for message in (version.spec(), version.definitions())
    )
    return _dumps({"model_spec": spec, "metadata": {"signature_def": definitions}}, orjson.OPT_INDENT_2)


def error(failure: Error) -> bytes:
    return _dumps({"error": str(failure).encode(errors="replace").decode()})


def _dumps(content: object, options: int = 0) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE | options)


def _check_rows(outputs: Mapping[str, Tensor]) -> None:
    cure = "send the request in column form, with 'inputs'"
    first = next(iter(outputs.values()))
    for name, tensor in outputs.items():
        if not tensor.ndim:
            raise invalid(f"Tensor name: {name} has no shape information; {cure}")
        if len(tensor) != len(first):
            raise invalid(
                f"Tensor name: {name} has inconsistent batch size: {len(tensor)} expecting: {len(first)}; "
                f"{cure}"
            )


def _encodable(name: str, tensor: Tensor) -> Any:
    """Returns a tensor as something that orjson writes, with the fewest digits that give each float back."""
    if tensor.dtype.kind == "c":
        raise invalid(f"the output {name!r} has the tensor type: {tensor.dtype}, which JSON lacks; use gRPC")
    if tensor.dtype == dtypes.STRING:
        items: Iterator[object] = (_text(item, name.endswith(_BYTES_SUFFIX)) for item in tensor.flat)
    else:
        tensor = tensor if tensor.dtype.kind in "biu" or tensor.itemsize > 2 else tensor.astype(np.float32)
        if tensor.size and np.isfinite(tensor).all():
            return np.ascontiguousarray(tensor) if tensor.ndim else tensor[()]
        items = map(_number, tensor.flat)
    return np.fromiter(items, object, tensor.size).reshape(tensor.shape).tolist()


def _number(value: Any) -> Any:
    if math.isfinite(value):
        return value
    return orjson.Fragment(b"NaN" if math.isnan(value) else b"Infinity" if value > 0 else b"-Infinity")


def _text(value: bytes, is_binary: bool) -> object:
    """JSON can hold only Unicode, so bytes that are not UTF-8 are encoded whatever the output's name."""
    try:
        if not is_binary:
            return value.decode()
    except UnicodeDecodeError:
        pass
    return {"b64": base64.b64encode(value).decode()}
