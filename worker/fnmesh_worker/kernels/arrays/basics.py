"""Constants, identities, the shapes of tensors, and assertions."""

import math
import sys
import time

import numpy as np

from fnmesh_graph import ops
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Shape, describe_shape
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.layout import blank
from fnmesh_worker.kernels.registry import Array, Xp, host_kernel, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.lists import require_fit
from fnmesh_worker.onnx.values import BOOL, Value
from fnmesh_worker.values.opaque import MISSING, Opaque


@kernel("Const")
def constant(xp: Xp, *, value: TensorProto, dtype: DType) -> Array:
    array = tensors.from_proto(value)
    require(array.dtype == dtype, lambda: f"the constant holds {array.dtype}, but is declared as {dtype}")
    return array


@kernel(
    "Identity", "IdentityN", "Snapshot", "StopGradient", "GuaranteeConst", "DeepCopy", "DebugGradientIdentity"
)
@kernel("PreventGradient", ignores=["message"])
@kernel("PlaceholderWithDefault", ignores=["shape"])
def identity(xp: Xp, x: Array) -> Array:
    return x


@onnx_form("Snapshot", "StopGradient", "GuaranteeConst", "DeepCopy", "DebugGradientIdentity")
@onnx_form("PreventGradient", "PlaceholderWithDefault")
def identity_form(x: Value) -> Value:
    return x


@kernel(ops.TRUTH, "ToBool")
def truth(xp: Xp, x: Array) -> Array:
    """Returns a tensor's truth value.

    A scalar is true unless it is zero or empty; any other tensor is true if it has elements.
    """
    return x != (b"" if x.dtype == object else 0) if x.ndim == 0 else x.size > 0


@onnx_form(ops.TRUTH, "ToBool")
def truth_form(x: Value) -> Value:
    return ox.cast(ox.from_elements(x.size) if x.ndim else x, BOOL)


@host_kernel(ops.MISSING)
def missing() -> Opaque:
    return MISSING


@kernel("FakeParam")
def fake_param(xp: Xp, *, dtype: DType, shape: Shape) -> Array:
    """Fills the place of a value that only the other branch of a compiled If has."""
    if dtype == dtypes.VARIANT:
        return MISSING
    return blank(xp, [max(size, 0) for size in shape or ()], dtype)


@kernel("DeviceIndex")
def device_index(xp: Xp, *, device_names: tuple[str, ...]) -> int:
    """Selects the branch written for the CPU, whose ops have kernels on every device, or else the default."""
    return (*device_names, "CPU").index("CPU")


@kernel("NoOp", "ControlTrigger")
def nothing(xp: Xp) -> None:
    pass


@onnx_form("NoOp", "ControlTrigger")
def nothing_form() -> None:
    pass


def _shape(x: Array) -> tuple[int, ...]:
    # A variant is a scalar, unless it is a vector of them.
    return tuple(getattr(x, "shape", ()))


@kernel("Shape")
def shape_of(xp: Xp, x: Array) -> tuple[int, ...]:
    return _shape(x)


@kernel("ShapeN")
def shapes_of(xp: Xp, xs: list[Array]) -> list[tuple[int, ...]]:
    return [_shape(x) for x in xs]


@kernel("Size")
def size_of(xp: Xp, x: Array) -> int:
    return math.prod(_shape(x))


@kernel("Rank")
def rank_of(xp: Xp, x: Array) -> int:
    return len(_shape(x))


@onnx_form("Shape", "VariableShape")
def shape_form(x: Value) -> Value:
    return ox.shape_of(x)


@onnx_form("ShapeN")
def shapes_form(xs: list[Value]) -> list[Value]:
    return [*map(ox.shape_of, xs)]


@onnx_form("Size")
def size_form(x: Value) -> Value:
    return ox.from_elements(x.size)


@onnx_form("Rank")
def rank_form(x: Value) -> int:
    return x.ndim


@kernel("EnsureShape")
def ensure_shape(xp: Xp, x: Array, *, shape: Shape) -> Array:
    if not tensors.fits(_shape(x), shape):
        raise invalid(
            f"a tensor of shape {describe_shape(_shape(x))} does not fit the shape {describe_shape(shape)}"
        )
    return x


@onnx_form("EnsureShape")
def ensure_shape_form(x: Value, *, shape: Shape) -> Value:
    require_fit(x.shape, shape)
    return x


def _summary(value: Array, limit: int) -> str:
    flat = np.asarray(value).ravel()
    shown = flat if limit < 0 else flat[:limit]
    items = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in shown]
    return f"[{' '.join(items)}{'...' if len(shown) < len(flat) else ''}]"


@kernel("Assert")
def assert_true(xp: Xp, condition: Array, data: list[Array], *, summarize: int) -> None:
    require(
        condition.ndim == 0, lambda: f"the condition must be a scalar, not {describe_shape(condition.shape)}"
    )
    require(condition, lambda: "assertion failed: " + " ".join(_summary(value, summarize) for value in data))


@onnx_form("Assert")
def assert_form(condition: Value, data: list[Value]) -> None:
    values.require(condition.ndim == 0)
    values.require(condition)


@host_kernel("PrintV2", ignores=["output_stream"])
def print_line(text: Array, *, end: str) -> None:
    """Prints to the worker's log, whichever stream is named: standard output belongs to the server."""
    require(text.ndim == 0, lambda: f"the text must be a scalar, not {describe_shape(text.shape)}")
    print(text.item().decode(errors="replace"), end=end, file=sys.stderr, flush=True)


@host_kernel("Print")
def print_values(x: Array, data: list[Array], *, message: str, summarize: int) -> Array:
    print(message + "".join(_summary(value, summarize) for value in data), file=sys.stderr, flush=True)
    return x


@host_kernel("Timestamp")
def timestamp() -> float:
    return time.time()
