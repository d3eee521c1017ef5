"""Collectives over the components of a parallel device: inside a trace, or at once on a packed tensor."""

from typing import Any, Literal

from fnmesh import tracing
from fnmesh.parallel.values import PackedValue, PackedVariable
from fnmesh.steps import Steps, run
from fnmesh_graph import ops
from fnmesh_protos.errors import invalid

_REDUCTIONS = {
    "sum": ("Add", "Id"),
    "mean": ("Add", "Div"),
    "prod": ("Mul", "Id"),
    "min": ("Min", "Id"),
    "max": ("Max", "Id"),
}


def all_reduce(x: Any, reduction: Literal["sum", "mean", "prod", "min", "max"] = "sum") -> Any:
    """Gives every component the elementwise reduction of all their tensors, which must have one shape."""
    if reduction not in _REDUCTIONS:
        raise invalid(f"{reduction!r} is not a reduction; use one of {', '.join(_REDUCTIONS)}")
    merge_op, final_op = _REDUCTIONS[reduction]
    return _run(ops.ALL_REDUCE, x, merge_op=merge_op, final_op=final_op)


def all_gather(x: Any) -> Any:
    """Gives every component all their tensors, joined in order along the first axis."""
    return _run(ops.ALL_GATHER, x)


def broadcast(x: Any, root: int = 0) -> Any:
    """Gives every component the tensor of the one at position `root`."""
    return _run(ops.BROADCAST, x, root=root)


def _run(op: str, x: Any, **attrs: Any) -> Any:
    if tracing.is_tracing():
        return getattr(tracing.op, op)(x, **attrs)
    if not isinstance(x, PackedValue):
        raise invalid(
            f"outside a trace, a collective needs a packed tensor, not a {type(x).__name__}; pack it"
        )

    def steps() -> Steps[Any]:
        (tensor,) = (yield x.device.run_op("ReadVariableOp", x)) if isinstance(x, PackedVariable) else [x]
        return (yield x.device.run_op(op, tensor, **attrs))[0]

    return run(x, steps())
