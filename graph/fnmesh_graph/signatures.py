"""Op signatures: argument names, attribute defaults and type rules.

TensorFlow's are in `signatures.txt`, tensorflow-text's in `text_signatures.txt`, and those of decision
forests in `forest_signatures.txt`. `scripts/generate_signatures.py` writes them.
"""

import functools
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

import numpy as np
from google.protobuf import text_format

from fnmesh_graph import attrs as attr_values
from fnmesh_graph.attrs import Attrs
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid, not_found
from fnmesh_protos.tf.graph_pb2 import AttrValue, OpDef

MAX_LIST_LENGTH = 100_000
SENTENCEPIECE_READERS = frozenset({
    "SentencepieceTokenizeOp", "SentencepieceTokenizeWithOffsetsOp", "SentencepieceDetokenizeOp",
    "SentencepieceVocabSizeOp", "SentencepieceIdToStringOp", "SentencepieceStringToIdOp",
})  # fmt: skip
FOREST_READERS = frozenset({"SimpleMLInferenceOpWithHandle", "SimpleMLInferenceLeafIndexOpWithHandle"})
# Their signatures call them stateful, but they leave their resource as it is.
RESOURCE_READERS = frozenset({
    "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp",
    "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2", "WordpieceTokenizeWithOffsets",
    *SENTENCEPIECE_READERS, *FOREST_READERS,
})  # fmt: skip
# Most models have these, to restore their variables and for their dense layers.
_COMMON = (
    "AddV2", "AssignVariableOp", "BiasAdd", "Cast", "ConcatV2", "Const", "GatherV2", "Identity", "MatMul",
    "Mul", "NoOp", "Pack", "Placeholder", "ReadVariableOp", "Relu", "Reshape", "RestoreV2", "Rsqrt", "Shape",
    "StatefulPartitionedCall", "StridedSlice", "Sub", "VarHandleOp",
)  # fmt: skip


@functools.cache
def _table() -> dict[str, str]:
    tables = (
        files("fnmesh_graph") / name
        for name in ("signatures.txt", "text_signatures.txt", "forest_signatures.txt")
    )
    lines = [line for table in tables for line in table.read_text().splitlines()]
    return {name: text for name, _, text in (line.partition(" ") for line in lines)}


def is_op(name: str) -> bool:
    return name in _table()


@functools.cache
def signature(op: str) -> OpDef:
    found = text_format.Parse(_table()[op], OpDef(name=op))
    if op.startswith("CudnnRNN"):
        found.is_stateful = False  # their only state is that of dropout, which is refused
    return found


def parse_common() -> None:
    """Parses the signatures of common ops in advance, so that a server's first load need not."""
    for op in _COMMON:
        signature(op)


def declare(op: str, text: str) -> None:
    """Adds an op that TensorFlow lacks, given its OpDef as text."""
    if _table().setdefault(op, text) != text:
        raise ValueError(f"op {op} already has another signature")


def resolve_attrs(op: OpDef, given: Mapping[str, AttrValue]) -> dict[str, Any]:
    """Returns every attribute of the signature, decoded and checked, with defaults filled in."""
    resolved = {}
    for attr in op.attr:
        if attr.name in given:
            value = given[attr.name]
        elif attr.HasField("default_value"):
            value = attr.default_value
        else:
            raise not_found(f"{op.name} needs the attribute {attr.name!r}; types are never inferred")
        try:
            resolved[attr.name] = attr_values.decode(value, attr.type)
            _check_allowed(attr, value)
        except Error as error:
            raise Error(error.code, f"attribute {attr.name!r} of {op.name}: {error.message}") from None
    return resolved


def _check_allowed(attr: OpDef.AttrDef, value: AttrValue) -> None:
    is_list = attr.type.startswith("list(")
    if attr.has_minimum:
        size = sum(len(items) for _, items in value.list.ListFields()) if is_list else value.i
        if size < attr.minimum:
            raise invalid(
                f"{'its length' if is_list else 'it'} is {size}, and must be at least {attr.minimum}"
            )
    if types := attr.allowed_values.list.type:
        for number in value.list.type if is_list else [value.type]:
            if number not in types and number not in map(dtypes.QUANTIZED.get, types):
                raise invalid(
                    f"{dtypes.name(dtypes.from_enum(number))} is not an allowed dtype; cast the input"
                )
    if texts := attr.allowed_values.list.s:
        for text in value.list.s if is_list else [value.s]:
            if text not in texts:
                raise invalid(f"{text!r} is not one of {b', '.join(texts).decode(errors='replace')}")


def is_list(arg: OpDef.ArgDef) -> bool:
    return bool(arg.number_attr or arg.type_list_attr)


def arg_dtypes(arg: OpDef.ArgDef, attrs: Attrs) -> tuple[DType, ...]:
    """Returns the dtype of each tensor that one argument stands for."""
    for name, kind in ((arg.type_list_attr, tuple), (arg.type_attr, np.dtype), (arg.number_attr, int)):
        if name and not isinstance(attrs.get(name), kind):
            raise invalid(f"argument {arg.name!r} needs the attribute {name!r}; declare it in the signature")
    if arg.type_list_attr:
        return tuple(attrs[arg.type_list_attr])
    dtype = attrs[arg.type_attr] if arg.type_attr else dtypes.from_enum(arg.type)
    count = attrs[arg.number_attr] if arg.number_attr else 1
    if count > MAX_LIST_LENGTH:
        raise invalid(f"argument {arg.name!r} is a list of {count} tensors; the limit is {MAX_LIST_LENGTH}")
    return (dtype,) * count


def flat_dtypes(args: Iterable[OpDef.ArgDef], attrs: Attrs) -> tuple[DType, ...]:
    return tuple(dtype for arg in args for dtype in arg_dtypes(arg, attrs))


def arg_ranges(args: Iterable[OpDef.ArgDef], attrs: Attrs) -> dict[str, range]:
    """Returns where each argument's tensors lie among all the inputs, or all the outputs."""
    ranges, start = {}, 0
    for arg in args:
        ranges[arg.name] = range(start, start + len(arg_dtypes(arg, attrs)))
        start = ranges[arg.name].stop
    return ranges
