"""Tensors that a kernel computes just before a session runs, such as the random numbers of dropout.

Running such an op between two pieces would make the second forget all that the first knew of its shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_worker.onnx.arrays import MOST_ELEMENTS
from fnmesh_worker.onnx.builder import BUILDER, NoFormError
from fnmesh_worker.onnx.values import Stated, Value, placeholder


class HostCall(NamedTuple):
    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def call_on_host(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Value], results: Sequence[tuple[DType, Stated]]
) -> list[Value]:
    """Each input must be the output of another such call, or follow from shapes and small inputs alone."""
    builder = BUILDER.get()
    from_host = {value for call in builder.host_calls for value in call.outputs}
    if builder.scope is not builder.root or any(dtype == BFLOAT16 for dtype, _ in results):
        raise NoFormError("it draws random numbers in a loop or a branch, or in bfloat16")
    pending = [value for value in inputs if value not in from_host]
    seen = set(pending)
    while pending:
        value = pending.pop()
        is_small = value.dims is not None and isinstance(value.size, int) and value.size <= MOST_ELEMENTS
        if value in from_host or not is_small or (value.node is not None and value.node.op in ("Loop", "If")):
            raise NoFormError("its seed or its shape depends on a large tensor")
        for source in value.node.inputs if value.node is not None else ():
            is_measured = value.node is not None and value.node.op == "Shape" and source.node is None
            if source is not None and source not in seen and not (is_measured and source not in from_host):
                seen.add(source)
                pending.append(source)
    outputs = [placeholder(dtype, shape) for dtype, shape in results]
    builder.host_calls.append(HostCall(function, inputs, outputs))
    return outputs
