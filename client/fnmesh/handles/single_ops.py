"""Wraps one op in a function, so that it can be called like one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnmesh.transport.arguments import Packed, Remote
from fnmesh_graph import building, signatures
from fnmesh_protos import dtypes, literals
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, not_found
from fnmesh_protos.tf.graph_pb2 import FunctionDef, OpDef


def wrap(
    op: str, args: Sequence[Any], attrs: Mapping[str, Any], device: str
) -> tuple[FunctionDef, list[Any]]:
    """Returns the function, and its arguments with the lists among them spread out."""
    if not signatures.is_op(op):
        raise not_found(f"no op is named {op!r}; `fnmesh ops` lists them")
    signature = signatures.signature(op)
    if len(args) != len(signature.input_arg):
        raise invalid(
            f"{op} takes {[arg.name for arg in signature.input_arg]}, but the call gives {len(args)} values"
        )
    groups = [
        list(given) if signatures.is_list(arg) else [given] for arg, given in zip(signature.input_arg, args)
    ]
    pairs = [(arg, item) for arg, group in zip(signature.input_arg, groups) for item in group]
    # Python numbers take the dtype of an array that shares their type attribute, or of a variable.
    shared = {
        arg.type_attr: dtype
        for arg, item in pairs
        if arg.type_attr and (dtype := own_dtype(item)) is not None
    }
    held = next((item.dtype for _, item in pairs if own_dtype(item) is dtypes.RESOURCE), None)
    if held is not None and any(attr.name == "dtype" for attr in signature.attr):
        attrs, shared = {"dtype": held, **attrs}, {"dtype": held, **shared}
    types = [[_dtype(arg, item, shared) for item in group] for arg, group in zip(signature.input_arg, groups)]
    definition = building.op_function(
        op,
        [group if signatures.is_list(arg) else group[0] for arg, group in zip(signature.input_arg, types)],
        attrs,
    )
    for node in definition.node_def:
        node.device = device
    return definition, [item for _, item in pairs]


def own_dtype(item: Any) -> DType | None:
    """Returns an argument's dtype, or None for Python numbers and lists, which can take any."""
    if isinstance(item, Packed):
        return own_dtype(item.components[0])
    if isinstance(item, Remote):
        return dtypes.RESOURCE if item.is_variable else item.dtype
    if hasattr(item, "__array__"):
        dtype: DType = literals.to_array(item).dtype
        return dtype
    return np.from_dlpack(item).dtype if hasattr(item, "__dlpack__") else None


def _dtype(arg: OpDef.ArgDef, item: Any, shared: dict[str, DType]) -> DType:
    if (own := own_dtype(item)) is not None:
        return own
    if arg.type:
        return dtypes.from_enum(arg.type)
    default = literals.with_default_dtype(literals.to_array(item)).dtype
    return shared.setdefault(arg.type_attr, default) if arg.type_attr else default
