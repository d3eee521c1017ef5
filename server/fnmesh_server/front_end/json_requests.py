"""Reads the JSON of TensorFlow Serving's REST requests. Errors keep the key words of its messages."""

import base64
import math
import reprlib
from typing import Any, TypeAlias

import numpy as np
import rapidjson

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.example_pb2 import Example, Feature
from fnmesh_protos.v1.serving_pb2 import Input
from fnmesh_server.serving.methods import type_name
from fnmesh_server.serving.routes import Signature

Document: TypeAlias = dict[str, Any]

# No other thread runs while a library works on one block, so a large request is taken a block at a time.
_BLOCK = 1 << 16
_JSON_TYPES = {bool: "Boolean", int: "Number", float: "Number", str: "String", list: "Array", dict: "Object"}
# By NumPy's kind of dtype. Every other takes any number.
_ALLOWED_TYPES: dict[str, set[type]] = {"O": {str, dict}, "b": {bool}, "i": {int}, "u": {int}}
_FEATURE_KINDS = {bool: "int64", int: "int64", float: "float", str: "bytes"}
_URL_SAFE = str.maketrans("-_", "+/")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_TOO_DEEP = f"the nesting exceeds maximum recursion depth; give a tensor at most {tensors.MAX_RANK} levels"
_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2


class _Blocks:
    def __init__(self, body: bytes) -> None:
        self._blocks = (body[start : start + _BLOCK] for start in range(0, len(body), _BLOCK))

    def read(self, size: int) -> bytes:
        return next(self._blocks, b"")


def parse(body: bytes) -> Document:
    stream: Any = _Blocks(body.removeprefix(_BYTE_ORDER_MARK))
    try:
        document = rapidjson.load(stream, chunk_size=_BLOCK)
    except RecursionError:
        raise invalid(f"JSON Parse error: {_TOO_DEEP}") from None
    except ValueError as error:
        place, _, cause = str(error).partition(": ")
        raise invalid(f"JSON Parse error: {cause} ({place})") from None
    if not isinstance(document, dict):
        raise invalid(f'JSON Value: {_shown(document)} Is not object; send {{"instances": [...]}}')
    return document


def signature_name(document: Document) -> str:
    if not isinstance(name := document.get("signature_name", ""), str):
        raise invalid(f"JSON Value: {_shown(name)} 'signature_name' key must be a string value.")
    return name


def predict_inputs(document: Document, signature: Signature) -> dict[str, Tensor]:
    """Returns the inputs of a request in row form, with `instances`, or in column form, with `inputs`."""
    if "instances" in document and "inputs" in document:
        raise invalid("Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist")
    if "instances" in document:
        columns = _columns_of_rows(document["instances"], signature)
    elif "inputs" not in document:
        raise invalid("Missing 'inputs' or 'instances' key")
    elif _is_object(columns := document["inputs"]):
        _check_columns(columns, signature)
    elif (name := _only_input(signature)) is None:
        raise invalid(f"inputs is a plain value/list, but expecting an object with {_names(signature)}")
    else:
        columns = {name: columns}
    inputs = {}
    for name in filter(columns.__contains__, signature.inputs):
        try:
            inputs[name] = to_tensor(columns[name], signature.inputs[name])
        except Error as error:
            uneven = _uneven_row(columns[name]) if "instances" in document else ""
            error.message = f"Failed to process the input {name!r}. Error: {uneven or error.message}"
            raise
    return inputs


def _check_columns(columns: dict[str, Any], signature: Signature) -> None:
    absent = [name for name in signature.inputs if name not in columns]
    if missing := [name for name in absent if name not in signature.defaults]:
        raise invalid(f"Missing named input: {missing[0]} in 'inputs' object.")
    # A spare key is ignored, as in TensorFlow Serving, unless it may be a misspelling that a default hides.
    if absent:
        _check_names(columns, signature)


def _check_names(given: dict[str, Any], signature: Signature) -> None:
    if unknown := [name for name in given if name not in signature.inputs]:
        raise invalid(
            f"JSON object: does not have named input: {_shown(unknown[0])}; give {_names(signature)}"
        )


def _uneven_row(rows: list[Any]) -> str:
    """Says how the first row that is unlike the others differs, or nothing if all are alike."""
    first = _apparent_shape(rows[0])
    for index, row in enumerate(rows):
        if _is_object(row) and not _is_object(rows[0]):
            return f"Expecting value/list but got object at item {index} of input list"
        if (shape := _apparent_shape(row)) != first:
            sizes = math.prod(first), math.prod(shape)
            problem = (
                f"Expecting shape {first} but got: {shape}"
                if sizes[0] == sizes[1]
                else f"Expecting tensor size: {sizes[0]} but got: {sizes[1]}"
            )
            return f"{problem} at item {index} of 'instances'; give every instance the same shape"
    return ""


def _apparent_shape(value: Any) -> list[int]:
    """Returns the lengths of the first list at each level."""
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = value[0] if value else None
    return shape


def _columns_of_rows(rows: Any, signature: Signature) -> dict[str, Any]:
    if not isinstance(rows, list):
        raise invalid(f"JSON Value: {_shown(rows)} Excepting 'instances' to be an list/array")
    if not rows:
        raise invalid("No values in 'instances' array")
    if not _is_object(rows[0]):
        if (name := _only_input(signature)) is None:
            raise invalid(
                f"instances is a plain list, but expecting list of objects with {_names(signature)}"
            )
        return {name: rows}
    _check_names(rows[0], signature)
    names = {name for name in signature.inputs if name in rows[0] or name not in signature.defaults}
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise invalid(f"Expecting object but got list at item {index} of input list")
        if row.keys() != names:
            raise invalid(
                f"Failed to process element: {index} of 'instances' list. "
                f"JSON object: {_shown(row)} keys must be equal to: {','.join(sorted(names))}"
            )
    return {name: [row[name] for row in rows] for name in names}


def _only_input(signature: Signature) -> str | None:
    names = [name for name in signature.inputs if name not in signature.defaults] or list(signature.inputs)
    return names[0] if len(names) == 1 else None


def _names(signature: Signature) -> str:
    return f"the inputs {', '.join(signature.inputs)}" if signature.inputs else "no inputs"


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def to_tensor(value: Any, dtype: DType) -> Tensor:
    """Converts nested lists. Unlike NumPy, it takes no text for a number, and no fraction for an integer."""
    shape: list[int] = []
    level = [value]
    while level and isinstance(level[0], list):
        if len(shape) == tensors.MAX_RANK:
            raise invalid(_TOO_DEEP)
        shape.append(size := len(level[0]))
        inner: list[Any] = []
        for item in level:
            if not isinstance(item, list):
                raise invalid(
                    f"JSON Value: {_shown(item)} found at incorrect level: {len(shape)} in the JSON DOM"
                )
            if len(item) != size:
                raise invalid(
                    f"Encountered list at unexpected size: {len(item)} at level: {len(shape) - 1} "
                    f"expected size: {size}; pad the lists to one length"
                )
            inner += item
        level = inner
    flat = np.empty(len(level), dtype)
    for start in range(0, len(level), _BLOCK):
        _fill(flat[start : start + _BLOCK], level[start : start + _BLOCK])
    return flat.reshape(shape)


def _fill(block: Tensor, values: list[Any]) -> None:
    dtype = block.dtype
    if dtype.kind == "c":
        raise invalid(f"JSON cannot hold the tensor type: {type_name(dtype)}; use gRPC")
    allowed = _ALLOWED_TYPES.get(dtype.kind, {int, float})
    if not allowed.issuperset(map(type, values)):
        raise _wrong_type(next(value for value in values if type(value) not in allowed), dtype)
    try:
        with np.errstate(over="ignore"):
            block[:] = (
                [*map(_to_bytes, values)] if dtype == dtypes.STRING else np.array(values, _carrier(dtype))
            )
    except OverflowError:
        extreme = max(values, key=abs) if dtype.kind != "u" or min(values) >= 0 else min(values)
        raise _wrong_type(extreme, dtype) from None


def _carrier(dtype: DType) -> DType:
    return dtype if dtype.kind in "biu" else np.dtype(np.float64)


def _to_bytes(value: str | dict[str, Any]) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if not _is_base64(value):
        raise invalid(
            f'JSON Value: {_shown(value)} not formatted correctly for base64 data; write {{"b64": "..."}}'
        )
    try:
        text = "".join(value["b64"].split()).translate(_URL_SAFE).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise invalid(f"Unable to base64 decode {_shown(value['b64'])}: {error}") from None


def _wrong_type(value: Any, dtype: DType) -> Error:
    if isinstance(value, list):
        return invalid(f"Encountered list at unexpected level: {_shown(value)}; nest all values equally deep")
    return invalid(
        f"JSON Value: {_shown(value)} Type: {_json_type(value)} is not of expected type: {type_name(dtype)}"
    )


def _json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "Null")


def examples(document: Document) -> Input:
    """Returns the input of a request to classify or to regress."""
    given = Input()
    if "context" in document:
        _fill_example(given.example_list_with_context.context, document["context"])
    if not isinstance(listed := document.get("examples"), list) or not listed:
        raise invalid(
            "When method is classify or regress, key 'examples' is expected, with a list/array of objects"
        )
    target = given.example_list_with_context if "context" in document else given.example_list
    for value in listed:
        _fill_example(target.examples.add(), value)
    return given


def _fill_example(example: Example, value: Any) -> None:
    if not isinstance(value, dict):
        raise invalid(f"Example must be JSON object but got {_shown(value)}")
    example.SetInParent()
    for name, content in value.items():
        _fill_feature(
            example.features.feature[name], name, content if isinstance(content, list) else [content]
        )


def _fill_feature(feature: Feature, name: str, values: list[Any]) -> None:
    """JSON has one kind of number, so only a decimal point or an exponent makes a float."""
    if not values:
        feature.SetInParent()
        return
    kind = _feature_kind(name, values[0])
    for value in values:
        if (other := _feature_kind(name, value)) != kind:
            raise invalid(
                f"Unexpected element type in feature: {name} expecting type: {kind} but got: {other}; "
                "give all its values one type, and write each float with a decimal point"
            )
    if kind == "bytes":
        feature.bytes_list.value.extend(map(_to_bytes, values))
    elif kind == "float":
        feature.float_list.value.extend(values)
    else:
        try:
            feature.int64_list.value.extend(map(int, values))
        except (ValueError, OverflowError):
            raise invalid(f"Feature: {name} has too large a number. Only int64_t is supported.") from None


def _feature_kind(name: str, value: Any) -> str:
    if kind := _FEATURE_KINDS.get(type(value)) or ("bytes" if _is_base64(value) else ""):
        return kind
    raise invalid(
        f"Feature: {name} has element with unexpected JSON type: {_json_type(value)}; "
        "give numbers or strings, in one flat list"
    )


def _shown(value: Any) -> str:
    return _SHORT.repr(value)
