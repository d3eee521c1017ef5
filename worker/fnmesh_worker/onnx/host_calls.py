"""Tensors that a kernel computes just before a session runs, such as the random numbers of dropout.

Running such an op between two pieces would make the second forget all that the first knew of its shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_worker.onnx.arrays import MOST_ELEMENTS, fixed
from fnmesh_worker.onnx.builder import BUILDER, NoFormError
from fnmesh_worker.onnx.values import Stated, Value, placeholder


class HostCall(NamedTuple):
    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def call_on_host(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Value], results: Sequence[tuple[DType, Stated]]
) -> list[Value]:
    """Has the host compute values before the session runs.

    Each input must be the output of another such call, or follow from shapes and small inputs alone.
    """
    builder = BUILDER.get()
    from_host = _from_host()
    if builder.scope is not builder.root or any(dtype == BFLOAT16 for dtype, _ in results):
        raise NoFormError("it draws random numbers in a loop or a branch, or in bfloat16")
    if not all(value in from_host or is_known_early(value) for value in inputs):
        raise NoFormError("its seed or its shape depends on a large tensor")
    outputs = [placeholder(dtype, shape) for dtype, shape in results]
    builder.host_calls.append(HostCall(function, inputs, outputs))
    return outputs


def is_known_early(value: Value) -> bool:
    """Returns whether a value follows from the shapes of the inputs, and from small inputs, alone."""
    from_host, pending, seen = _from_host(), [value], {value}
    while pending:
        value = pending.pop()
        is_small = value.dims is not None and all(isinstance(dim, int) for dim in value.dims)
        if value in from_host or not is_small or fixed(value.size) > MOST_ELEMENTS:
            return False
        if (node := value.node) is None:
            continue
        if node.op in ("Loop", "If"):
            return False
        for source in node.inputs:
            if source is None or source in seen:
                continue
            # These take no longer on a large input than on a small one.
            if node.op not in ("Shape", "Slice", "Gather") or source.node is not None or source in from_host:
                seen.add(source)
                pending.append(source)
    return True


def _from_host() -> set[Value]:
    return {value for call in BUILDER.get().host_calls for value in call.outputs}
