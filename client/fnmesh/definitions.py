"""Reads function definitions and graphs from messages, bytes and files."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from fnmesh_protos import text_messages
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary, GraphDef

M = TypeVar("M", bound=Message)
# A message (fnmesh's or TensorFlow's), its bytes in binary or text form, or the path of a file of them.
Source: TypeAlias = Message | bytes | bytearray | memoryview | str | os.PathLike[str]

_FIRST_FIELD = re.compile(r"(?:\s|#.*)*+([a-z_]+)\s*[:{<]")


def read_library(source: Source) -> FunctionDefLibrary:
    raw, origin = _read(source)
    if _is_graph(raw):
        raise _graph_given(origin)
    # A function's bytes may also parse as a library, but as one of functions without names.
    library = _from_binary(FunctionDefLibrary, raw)
    if (
        library
        and (library.function or library.gradient)
        and all(item.signature.name for item in library.function)
    ):
        return library
    if (function := _from_binary(FunctionDef, raw)) and function.signature.name:
        return FunctionDefLibrary(function=[function])
    text = text_messages.decode(raw)
    first = _first_field(text)
    if first in GraphDef.DESCRIPTOR.fields_by_name:
        raise _graph_given(origin)
    if first in FunctionDefLibrary.DESCRIPTOR.fields_by_name:
        return _from_text(FunctionDefLibrary(), text, origin)
    if first:
        return FunctionDefLibrary(function=[_from_text(FunctionDef(), text, origin)])
    raise invalid(
        f"{origin} is not a FunctionDef or a FunctionDefLibrary, in binary or in UTF-8 text; "
        "it may be empty or cut short"
    )


def read_graph(source: Source) -> GraphDef:
    raw, origin = _read(source)
    if _is_graph(raw):
        return GraphDef.FromString(raw)
    text = text_messages.decode(raw)
    if _first_field(text):
        return _from_text(GraphDef(), text, origin)
    raise invalid(
        f"{origin} is not a GraphDef, in binary or in UTF-8 text; "
        "it may be cut short, or be a SavedModel, which `load` opens"
    )


def _graph_given(origin: str) -> Error:
    return invalid(
        f"{origin} is a GraphDef; register it with `register_graph`, naming its inputs and outputs"
    )


def _is_graph(raw: bytes) -> bool:
    graph = _from_binary(GraphDef, raw)
    return graph is not None and bool(graph.node) and all(node.op.isidentifier() for node in graph.node)


def _read(source: Any) -> tuple[bytes, str]:
    if isinstance(source, Message):
        return source.SerializeToString(), f"the {source.DESCRIPTOR.name} message"
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "the data"
    if not isinstance(source, str | os.PathLike):
        raise invalid(f"expected a message, bytes or a path, not a {type(source).__name__}")
    try:
        return Path(source).read_bytes(), os.fspath(source)
    except FileNotFoundError:
        raise not_found(
            f"there is no file {os.fspath(source)[:200]!r}; give a path, or the definition as bytes"
        ) from None
    except (OSError, ValueError) as error:
        raise invalid(
            f"cannot read {os.fspath(source)[:200]!r}: {getattr(error, 'strerror', error)}"
        ) from None


def _first_field(text: str) -> str:
    found = _FIRST_FIELD.match(text)
    return found[1] if found else ""


def _from_binary(kind: type[M], raw: bytes) -> M | None:
    try:
        return kind.FromString(raw)
    except DecodeError:
        return None


def _from_text(message: M, text: str, origin: str) -> M:
    try:
        text_messages.parse(text, message)
    except ValueError as error:
        raise invalid(f"{origin}, {error}") from None
    return message
