"""The tensors and variables that a traced function sees, and their operators."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from fnmesh.tracing import indexing, scope
from fnmesh.tracing.scope import Scope
from fnmesh_graph.building import Output, constants
from fnmesh_graph.building.slots import find_signature, type_name
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid

_Binary: TypeAlias = Callable[["Operand", Any], "Symbol"]


def _operator(name: str, **by_kind: str) -> tuple[_Binary, _Binary]:
    """Returns an operator and its reflection. `by_kind` names other ops for some of NumPy's dtype kinds."""

    def run(own: "Operand", *inputs: Any) -> "Symbol":
        result: Symbol = apply(by_kind.get(own.dtype.kind, name), inputs)
        return result

    return (lambda self, other: run(self, self, other)), (lambda self, other: run(self, other, self))


class Operand:
    """The operators that tensors and variables share."""

    __slots__ = ()
    # Makes NumPy leave `array * operand` to the operand.
    __array_ufunc__ = None
    dtype: DType

    __add__, __radd__ = _operator("AddV2", O="Add")
    __sub__, __rsub__ = _operator("Sub")
    __mul__, __rmul__ = _operator("Mul")
    __floordiv__, __rfloordiv__ = _operator("FloorDiv")
    __mod__, __rmod__ = _operator("FloorMod")
    __pow__, __rpow__ = _operator("Pow")
    # Ranks are unknown while tracing, and this op takes any from 2 up.
    __matmul__, __rmatmul__ = _operator("BatchMatMulV2")
    __and__, __rand__ = _operator("BitwiseAnd", b="LogicalAnd")
    __or__, __ror__ = _operator("BitwiseOr", b="LogicalOr")
    __xor__, __rxor__ = _operator("BitwiseXor", b="NotEqual")
    __lshift__, __rlshift__ = _operator("LeftShift")
    __rshift__, __rrshift__ = _operator("RightShift")
    __lt__ = _operator("Less")[0]
    __le__ = _operator("LessEqual")[0]
    __gt__ = _operator("Greater")[0]
    __ge__ = _operator("GreaterEqual")[0]

    # Outside a trace, a variable's handle compares as its other base classes have it.
    def __eq__(self, other: object) -> Any:
        return op.Equal(self, other) if scope.is_tracing() and other is not None else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return op.NotEqual(self, other) if scope.is_tracing() and other is not None else super().__ne__(other)

    def __hash__(self) -> int:
        return super().__hash__()

    def __truediv__(self, other: Any) -> "Symbol":
        return _divide(self.dtype, self, other)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return _divide(self.dtype, other, self)

    def __neg__(self) -> "Symbol":
        return _symbol("Neg", self)

    def __abs__(self) -> "Symbol":
        if self.dtype.kind == "c":
            return _symbol("ComplexAbs", self, Tout=np.finfo(self.dtype).dtype)
        return _symbol("Abs", self)

    def __invert__(self) -> "Symbol":
        return _symbol("LogicalNot" if self.dtype.kind == "b" else "Invert", self)

    def astype(self, dtype: Any) -> "Symbol":
        return _symbol("Cast", self, DstT=dtype)

    def gather(self, indices: Any) -> "Symbol":
        """Returns the rows at some indices, none of which may be negative."""
        return _symbol("GatherV2", self, indices, 0)

    def __getitem__(self, subscript: Any) -> "Symbol":
        if isinstance(subscript, Operand | list | np.ndarray):
            return self.gather(subscript)
        bounds, masks = indexing.strided_slice(subscript, _as_index)
        return _symbol("StridedSlice", self, *bounds, Index=np.int64, **masks)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a traced tensor has no known length to loop over; use fnmesh.while_loop or op.Unpack"
        )

    def __bool__(self) -> bool:
        if isinstance(self, Symbol) or scope.is_tracing():
            raise TypeError(
                "a traced tensor has no value yet, so it cannot be a Python bool; use fnmesh.cond for `if`, "
                "fnmesh.while_loop for `while`, and &, | and ~ for `and`, `or` and `not`"
            )
        return True


class Symbol(Operand):
    """A tensor whose dtype is known, and whose shape and value are not."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.dtype = constants.as_dtype(output.dtype)

    def __repr__(self) -> str:
        return f"<traced tensor {self._output.name}: {type_name(self.dtype)}>"

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a traced tensor has no value yet, so NumPy cannot use it; use the ops in fnmesh.op")


class VariableOps(Operand):
    """What a variable can do inside a traced function. One that is no argument is captured on first use."""

    __slots__ = ()

    def _handle_in(self, active: Scope) -> Output:
        return active.capture_variable(self)

    def read(self) -> Any:
        return _symbol("ReadVariableOp", self)

    def gather(self, indices: Any) -> Symbol:
        return _symbol("ResourceGather", self, indices)

    def assign(self, value: Any) -> None:
        op.AssignVariableOp(self, value, validate_shape=True)

    def assign_add(self, value: Any) -> None:
        op.AssignAddVariableOp(self, value)

    def assign_sub(self, value: Any) -> None:
        op.AssignSubVariableOp(self, value)

    def scatter_update(self, indices: Any, rows: Any) -> None:
        op.ResourceScatterUpdate(self, indices, rows)

    def scatter_add(self, indices: Any, rows: Any) -> None:
        op.ResourceScatterAdd(self, indices, rows)

    def scatter_sub(self, indices: Any, rows: Any) -> None:
        op.ResourceScatterSub(self, indices, rows)

    def _refuse_rebinding(self, _: Any) -> NoReturn:
        raise TypeError("`+=` and its like would leave the variable unchanged; use assign_add or assign")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_rebinding


class VariableArgument(VariableOps):
    """Stands for whichever variable of its dtype a call passes."""

    def __init__(self, handle: Output, dtype: DType) -> None:
        self._handle = handle
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"<traced variable {self._handle.name}: {type_name(self.dtype)}>"

    def _handle_in(self, active: Scope) -> Output:
        return active.localize(self._handle)


class Ops:
    """The ops by name. Each takes its inputs in the signature's order, and then attributes by keyword."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *inputs, **attrs: apply(name, inputs, attrs)


op = Ops()


def apply(name: str, inputs: Sequence[Any], attrs: Mapping[str, Any] | None = None) -> Any:
    """Adds an op to the trace. Gives its one result, a tuple of several, or None."""
    active = scope.current(f"the op {name}")
    signature = find_signature(name, {})
    attrs = dict(attrs or {})
    resource = dtypes.to_enum(dtypes.RESOURCE)
    handles = {position for position, arg in enumerate(signature.input_arg) if arg.type == resource}
    lowered = []
    for position, value in enumerate(inputs):
        if isinstance(value, VariableOps) and position in handles:
            lowered.append(value._handle_in(active))
            for attr in signature.attr:
                if attr.name in ("dtype", "T") and attr.type == "type":
                    attrs.setdefault(attr.name, value.dtype)
        else:
            lowered.append(_lower(value, active))
    results = [
        list(map(Symbol, result)) if isinstance(result, list) else Symbol(result)
        for result in active.add(name, lowered, attrs).results
    ]
    return results[0] if len(results) == 1 else tuple(results) or None


def as_output(value: Any, active: Scope, dtype: DType | None = None) -> Output:
    """Returns a value as a tensor of the scope. Only a Python value takes `dtype`."""
    if isinstance(value, Operand):
        with active.entered():
            output: Output = _lower(value, active)
        return output
    return active.graph.constant(value, constants.own_dtype(value) or dtype, device=active.device)


def _lower(value: Any, active: Scope) -> Any:
    if isinstance(value, VariableOps):
        value = VariableOps.read(value)
    if isinstance(value, Symbol):
        return active.localize(value._output)
    return [_lower(item, active) for item in value] if isinstance(value, list | tuple) else value


def _symbol(name: str, *inputs: Any, **attrs: Any) -> Symbol:
    result: Symbol = apply(name, inputs, attrs)
    return result


def _divide(dtype: DType, x: Any, y: Any) -> Symbol:
    """Integers are first made floats wide enough to hold them, as in TensorFlow."""
    if dtype.kind in "iu":
        wide = np.float32 if dtype.itemsize <= 2 else np.float64
        x, y = (
            v.astype(wide) if getattr(v, "dtype", None) is not None and v.dtype == dtype else v
            for v in (x, y)
        )
    return _symbol("RealDiv", x, y)


def _as_index(value: Any) -> Symbol:
    if not isinstance(value, Operand) or value.dtype.kind not in "iu":
        raise invalid(
            f"{reprlib.repr(value)} cannot be part of a subscript; use integers, integer scalars, slices, "
            "None and ..., or index by one array alone"
        )
    return value.astype(np.int64)
