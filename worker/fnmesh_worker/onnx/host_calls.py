"""Tensors that a kernel computes just before a session runs, such as the random numbers of dropout.

Running such an op between two pieces would make the second forget all that the first knew of its shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fnmesh_protos.dtypes import BFLOAT16, DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx.arrays import MOST_ELEMENTS, fixed
from fnmesh_worker.onnx.builder import BUILDER, NoFormError
from fnmesh_worker.onnx.values import Dim, Size, Stated, Value, as_vector, placeholder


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


def ensure_positive(x: Value, sizes: Sequence[Dim]) -> bool:
    """Has the sizes checked before an op runs on `x`, if that takes no copy. Returns whether it could.

    The caller has required them to be positive, but a check within the session may come after the op.
    """
    builder = BUILDER.get()
    scope, unsure = builder.home(x.scope.depth), [size.value for size in sizes if isinstance(size, Size)]
    if scope is builder.root:
        if early := [size for size in unsure if size not in builder.positive and is_known_early(size)]:
            builder.host_calls.append(HostCall(_require_positive, early, []))
            builder.positive.update(early)
        for size in builder.positive.intersection(unsure):
            scope.conditions.pop(size >= as_vector(1), None)  # the session need not check it again
        unsure = [size for size in unsure if size not in builder.positive]
    elif not scope.is_branch:  # a loop starts only if the checks that are the same at every step hold
        unsure = [size for size in unsure if size.scope.depth >= scope.depth]
    return not unsure


def _require_positive(*sizes: Tensor) -> Sequence[Tensor]:
    if min(size.item() for size in sizes) < 1:
        raise invalid("a window does not fit its input")
    return ()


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
