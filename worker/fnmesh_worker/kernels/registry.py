"""How a kernel is declared, and how it is bound to the attributes of one node.

A kernel is a pure function. Its positional parameters are the op's inputs in order, a list argument
being a Python list, and its keyword-only parameters are attributes. It returns a value for each output
argument, as a tuple if there are several; arrays are cast to the declared dtypes.

    @kernel("Sum")
    def reduce_sum(xp: Xp, x: Array, axes: Static, *, keep_dims: bool) -> Array: ...

An attribute that the kernel neither takes nor `ignores` must have its default, or the node is refused.
Attributes that only give the types or the number of inputs and outputs need no mention.

A `costly` kernel takes NumPy many passes over its data, so smaller tensors than usual go to XLA.

A resource input arrives as the resource's value. A kernel that `writes` resources returns their new
values after the op's own outputs. The kernel of an op that makes a handle gets the resource's state as
an extra input, and returns the state to use.

An op may also have an ONNX form, which runs it where shapes vary. It takes and returns symbolic tensors,
in the same order and with no `xp`. It must `require` whatever the kernel checks and ONNX does not.

    @onnx_form("Softmax")
    def softmax_form(logits: Value) -> Value: ...

A form that cannot serve some inputs raises `NoFormError`, and that node then runs between pieces.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

import fnmesh_worker.xla  # noqa: F401
from fnmesh_graph import signatures, support
from fnmesh_graph.attrs import Attrs
from fnmesh_graph.ops import SHAPE_READERS
from fnmesh_graph.passes.remote import KEEP_IF_LARGE
from fnmesh_graph.passes.varying import ShapeRule
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, DType
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import devices
from fnmesh_worker.kernels import checks
from fnmesh_worker.memory import budget
from fnmesh_worker.values.opaque import Opaque, variable_value

Xp: TypeAlias = Any  # numpy or jax.numpy
Array: TypeAlias = Any  # an array of either, or a tracer
# An input that decides a shape. It is always a NumPy array, and each new value costs a compilation.
Static: TypeAlias = Annotated[Tensor, "static"]
# Static, except that inside a compiled loop it may be a `checks.PartlyKnown`, such as `[step, 0]`.
StaticUnlessLooping: TypeAlias = Annotated[Any, "static unless looping"]
# A resource as it is stored: an array, an `Editable` or `MISSING`. Annotated `Array`, it is a plain array.
State: TypeAlias = Annotated[Any, "state"]
# An array that the kernel only stores, as in a list. On a GPU it stays there, even if `xp` is NumPy.
Stored: TypeAlias = Annotated[Any, "stored"]

# The attribute that holds a seeded random node's state. Only NumPy can run a node that has it.
SEQUENCE = "sequence"

Function = TypeVar("Function", bound=Callable[..., Any])


class Backend(enum.Enum):
    EITHER = "NumPy or XLA"
    HOST = "NumPy"
    XLA = "XLA"
    # For ops on part of a large value, which XLA would copy whole on its way in or out.
    HOST_OUTSIDE_LOOPS = "NumPy, or XLA inside a loop"


@dataclass(frozen=True)
class Kernel:
    op: str
    function: Callable[..., Any]
    backend: Backend
    takes_xp: bool
    inputs: tuple[inspect.Parameter, ...]
    static: tuple[int, ...]  # positions among the inputs
    attrs: tuple[str, ...]
    ignores: tuple[str, ...]
    writes: tuple[str, ...]
    costly: bool


# They never look at the elements of their inputs, which may therefore stay on their device.
METADATA_ONLY_OPS = SHAPE_READERS | {
    "Const", "Identity", "IdentityN", "NoOp", "StopGradient", "ReadVariableOp", "AssignVariableOp",
    "VarIsInitializedOp", "DisableCopyOnRead", "DestroyResourceOp", KEEP_IF_LARGE,
}  # fmt: skip

_STRING_OVERHEAD = 64  # bytes, for the object and the references to it
_NOT_ARRAYS = (np.generic, bytes, bool, int, float, complex, list, tuple)

KERNELS: dict[str, Kernel] = {}
FORMS: dict[str, Callable[..., Any]] = {}
# For a kernel that wraps another: its static slots, given its attributes.
STATIC_RULES: dict[str, Callable[[Attrs], list[int]]] = {}


def _decorator(backend: Backend) -> Callable[..., Callable[[Function], Function]]:
    def declare(
        *ops: str, writes: Sequence[str] = (), ignores: Sequence[str] = (), costly: bool = False
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for op in ops:
                _register(op, function, backend, tuple(writes), tuple(ignores), costly)
            return function

        return register

    return declare


# Written over `xp`, its first parameter. With string inputs it only ever gets NumPy.
kernel = _decorator(Backend.EITHER)
# NumPy only: strings, and shapes that depend on the data.
host_kernel = _decorator(Backend.HOST)
# JAX only: work that NumPy does badly, such as convolutions.
xla_kernel = _decorator(Backend.XLA)
# Written over `xp`, and compiled only as part of a loop.
loop_kernel = _decorator(Backend.HOST_OUTSIDE_LOOPS)


def onnx_form(*ops: str) -> Callable[[Function], Function]:
    """Declares how ops are written in ONNX."""

    def register(function: Function) -> Function:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def _register(
    op: str,
    function: Callable[..., Any],
    backend: Backend,
    writes: tuple[str, ...],
    ignores: tuple[str, ...],
    costly: bool,
) -> None:
    if op in KERNELS or not signatures.is_op(op):
        raise ValueError(f"{op} already has a kernel" if op in KERNELS else f"{op} has no signature")
    parameters = inspect.signature(function).parameters.values()
    takes_xp = backend in (Backend.EITHER, Backend.HOST_OUTSIDE_LOOPS)
    inputs = tuple(p for p in parameters if p.kind is not p.KEYWORD_ONLY)[takes_xp:]
    attrs = _attr_names(function)
    static = tuple(
        i for i, p in enumerate(inputs) if p.annotation in (Static, list[Static], StaticUnlessLooping)
    )
    KERNELS[op] = Kernel(op, function, backend, takes_xp, inputs, static, attrs, ignores, writes, costly)


def shape_rule(op: str) -> ShapeRule:
    kernel, args = KERNELS[op], signatures.signature(op).input_arg
    return ShapeRule(
        [arg.name for i, arg in enumerate(args) if i in kernel.static], kernel.backend is Backend.HOST
    )


@functools.cache
def fixed_attrs(op: str) -> tuple[str, ...]:
    """Returns the attributes that an op's kernel does not honour, and that must keep their defaults."""
    kernel, signature = KERNELS[op], signatures.signature(op)
    covered = {*kernel.attrs, *kernel.ignores}
    for arg in (*signature.input_arg, *signature.output_arg):
        covered |= {arg.type_attr, arg.number_attr, arg.type_list_attr}
    return tuple(attr.name for attr in signature.attr if attr.name not in covered)


def backend_of(op: str, attrs: Attrs) -> Backend:
    return Backend.HOST if SEQUENCE in attrs else KERNELS[op].backend


def static_slots(op: str, attrs: Attrs) -> list[int]:
    """Returns the positions of the inputs that decide shapes."""
    if op in STATIC_RULES:
        return STATIC_RULES[op](attrs)
    kernel = KERNELS[op]
    if not kernel.static:
        return []
    ranges = signatures.arg_ranges(signatures.signature(op).input_arg, attrs).values()
    return [slot for position, slots in enumerate(ranges) if position in kernel.static for slot in slots]


class BoundKernel:
    """A kernel with a node's attributes, called with a flat list of inputs for a flat list of outputs."""

    def __init__(self, op: str, attrs: Attrs) -> None:
        kernel = KERNELS[op]
        signature = signatures.signature(op)
        support.check_attrs(op, attrs, fixed_attrs(op))
        self.backend = backend_of(op, attrs)
        self._kernel = kernel
        self._all_attrs = attrs
        # One function may serve versions of an op with different attributes, through its own defaults.
        self._attrs = {name: attrs[name] for name in kernel.attrs if name in attrs}
        self._groups: list[int | slice] = []
        self.static = static_slots(op, attrs)
        self.static_unless_looping: list[int] = []
        self._variables: list[int] = []
        self._left_on_gpu: list[int] = []
        self._reads_only_metadata = op in METADATA_ONLY_OPS
        ranges = signatures.arg_ranges(signature.input_arg, attrs)
        for arg, parameter in zip(signature.input_arg, kernel.inputs):
            slots = ranges[arg.name]
            self._groups.append(slice(slots.start, slots.stop) if signatures.is_list(arg) else slots.start)
            if parameter.annotation == StaticUnlessLooping:
                self.static_unless_looping += slots
            elif parameter.annotation in (State, list[State], Stored):
                self._left_on_gpu += slots
            elif RESOURCE in signatures.arg_dtypes(arg, attrs):
                self._variables += slots
        if len(kernel.inputs) > len(signature.input_arg):
            self._groups.append(-1)
        self._grouped = any(isinstance(group, slice) for group in self._groups)
        self._lists = [*map(signatures.is_list, signature.output_arg), *[False] * len(kernel.writes)]
        self.dtypes = [
            *signatures.flat_dtypes(signature.output_arg, attrs),
            *[RESOURCE] * len(kernel.writes),
        ]
        # NumPy does not allocate the strings in its arrays. Most ops that it shares with XLA only move them.
        self._makes_strings = dtypes.STRING in self.dtypes and (kernel.backend is Backend.HOST or op == "Add")

    def __call__(self, xp: Xp, inputs: list[Any]) -> list[Any]:
        for slot in self._variables:
            inputs[slot] = variable_value(inputs[slot])
        if self.backend is Backend.XLA:
            xp = jnp
        for slot in self.static_unless_looping:
            if checks.is_traced(inputs[slot]):
                inputs[slot] = checks.partly_known(inputs[slot])
        if xp is not np:
            inputs = [_for_xla(value, slot in self.static) for slot, value in enumerate(inputs)]
        elif not self._reads_only_metadata:
            for slot, value in enumerate(inputs):
                if type(value) is not np.ndarray:
                    inputs[slot] = _for_numpy(value, slot in self._left_on_gpu)
        if self._makes_strings and (claimed := budget.current()) and claimed.is_bounded:
            budget.reserve(_text_bytes(inputs))
        outputs = self.untyped(xp, inputs)
        if len(outputs) == len(self.dtypes) == 1:
            return [_typed(outputs[0], self.dtypes[0])]
        return [_typed(value, dtype) for value, dtype in zip(outputs, self.dtypes, strict=True)]

    def untyped(self, xp: Xp, inputs: list[Any]) -> list[Any]:
        """Calls the kernel with its inputs as they are, and leaves its outputs as they come."""
        args, function = self._arguments(inputs), self._kernel.function
        return self._flat(
            function(xp, *args, **self._attrs) if self._kernel.takes_xp else function(*args, **self._attrs)
        )

    def form(self, inputs: list[Any]) -> list[Any]:
        """Calls the op's ONNX form."""
        form = FORMS[self._kernel.op]
        attrs = {name: self._all_attrs[name] for name in _attr_names(form) if name in self._all_attrs}
        return self._flat(form(*self._arguments(inputs), **attrs))

    def _arguments(self, inputs: list[Any]) -> list[Any]:
        return [inputs[group] for group in self._groups] if self._grouped else inputs

    def _flat(self, result: Any) -> list[Any]:
        if self._lists == [False]:
            return [result]
        results = [result] if len(self._lists) == 1 else result or ()
        return [
            item
            for value, many in zip(results, self._lists, strict=True)
            for item in (value if many else [value])
        ]


@functools.cache
def _attr_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY)


def _text_bytes(inputs: list[Any]) -> float:
    """Estimates what an op needs to make a new string for each element of its broadcast inputs."""
    arrays = [value for value in inputs if type(value) is np.ndarray and value.size]
    count = max((array.size for array in arrays), default=0)
    lengths = (sum(map(len, array.flat)) / array.size for array in arrays if array.dtype == dtypes.STRING)
    return count * (_STRING_OVERHEAD + sum(lengths))


def _for_numpy(value: Any, may_stay: bool) -> Any:
    """Converts an input for a NumPy kernel.

    A kernel that wants only some rows of a variable, or only stores an array, leaves it on its GPU.
    """
    return value if isinstance(value, Opaque) or (may_stay and devices.on_gpu(value)) else np.asarray(value)


def _for_xla(value: Any, static: bool) -> Any:
    if isinstance(value, Opaque | checks.PartlyKnown):
        return value
    if static:
        return np.asarray(value)
    return jnp.asarray(value) if type(value) is np.ndarray and value.dtype != dtypes.STRING else value


def _typed(value: Any, dtype: DType) -> Any:
    if type(value) is np.ndarray and value.dtype == dtype:
        return value
    if isinstance(value, _NOT_ARRAYS):
        return np.asarray(value) if dtype is RESOURCE else np.asarray(value, dtype)
    if isinstance(value, Opaque) or dtype is RESOURCE:
        return value
    # A weakly typed JAX value would change dtype with whatever it meets next.
    return value if value.dtype == dtype and not getattr(value, "weak_type", False) else value.astype(dtype)
