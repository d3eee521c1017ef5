"""The tracing decorator, and calls of a traced function on a mesh."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fnmesh.steps import Steps, run
from fnmesh.tracing import control, scope, structures
from fnmesh.tracing.scope import Scope
from fnmesh.tracing.symbols import Symbol, VariableArgument, VariableOps, as_output
from fnmesh_graph.building import constants
from fnmesh_graph.building.names import argument_name
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary, GraphDebugInfo


class Trace(NamedTuple):
    """A traced function. Its inputs are the arguments, in order, and then the captured variables."""

    library: FunctionDefLibrary
    debug_info: GraphDebugInfo
    captured: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.library.function[-1].signature.name


class _Argument(NamedTuple):
    name: str
    value: Any
    dtype: DType | None  # None for the argument None, which is no input
    is_variable: bool


class _Registered(NamedTuple):
    name: str
    captured: tuple[Any, ...]
    outline: Any


class TracedFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = argument_name(getattr(function, "__name__", "function")).rstrip("_")
        self._signature = inspect.signature(function)
        self._lock = threading.RLock()
        self._registered: WeakKeyDictionary[Any, dict[Hashable, _Registered]] = WeakKeyDictionary()

    def build(self, *args: Any, **kwargs: Any) -> Trace:
        """Traces the function for the dtypes of example arguments."""
        return self._trace(self._signature.bind(*args, **kwargs))[0]

    def on(self, mesh: Any) -> Callable[..., Any]:
        """Returns the function on a mesh. It is traced and registered once for each combination of dtypes."""

        @functools.wraps(self._function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if scope.is_tracing():
                return self(*args, **kwargs)
            bound = self._signature.bind(*args, **kwargs)
            return self._call(mesh, bound, _arguments(bound))

        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if scope.is_tracing():
            return control.nested_call(self._name, lambda: self._function(*args, **kwargs))
        bound = self._signature.bind(*args, **kwargs)
        arguments = _arguments(bound)
        for argument in arguments:
            if argument.is_variable:
                return self._call(argument.value.mesh, bound, arguments)
        raise invalid(f"no argument of {self._name} is a variable to tell its mesh; call `.on(mesh)(...)`")

    def _call(self, mesh: Any, bound: inspect.BoundArguments, arguments: list[_Argument]) -> Any:
        def steps() -> Steps[Any]:
            name, values, outline = yield from self._prepare(mesh, bound, arguments)
            return structures.refill(outline, (yield mesh.call(name, *values)))

        return run(mesh, steps())

    def _prepare(
        self, mesh: Any, bound: inspect.BoundArguments, arguments: list[_Argument]
    ) -> Steps[tuple[str, list[Any], Any]]:
        key = tuple(a.name if a.dtype is None else (a.name, a.dtype, a.is_variable) for a in arguments)
        with self._lock:
            known = self._registered.setdefault(mesh, {})
            if key not in known:
                traced, outline = self._trace(bound)
                yield mesh.register(traced.library, debug_info=traced.debug_info)
                known[key] = _Registered(traced.name, traced.captured, outline)
        name, captured, outline = known[key]
        values = [argument.value for argument in arguments if argument.dtype is not None]
        return name, [*values, *captured], outline

    def _trace(self, bound: inspect.BoundArguments) -> tuple[Trace, Any]:
        root = Scope()

        def stand_in(name: str, value: Any) -> Symbol | VariableArgument | None:
            argument = _argument(name, value)
            if argument.dtype is None:
                return None
            if argument.is_variable:
                return VariableArgument(root.argument(name, dtypes.RESOURCE), argument.dtype)
            return Symbol(root.argument(name, argument.dtype))

        symbolic = _map_arguments(bound, stand_in)
        try:
            with root.entered():
                returned = self._function(*symbolic.args, **symbolic.kwargs)
            built = root.finish(self._name, [as_output(leaf, root) for leaf in structures.leaves(returned)])
        except Error as error:
            error.at(function=self._name)
            raise
        captured = tuple(variable for variable, _ in root.variables.values())
        return Trace(built.library, built.debug_info, captured), structures.outline(returned)


def trace(function: Callable[..., Any]) -> TracedFunction:
    """Decorates a function of tensors and variables, so that it runs on a mesh."""
    return TracedFunction(function)


def prepare(function: TracedFunction, mesh: Any, args: Sequence[Any]) -> Steps[tuple[str, list[Any], Any]]:
    """Registers the function. Gives its name, the values to pass, and the outline of its results."""
    bound = function._signature.bind(*args)
    return function._prepare(mesh, bound, _arguments(bound))


def _map_arguments(
    bound: inspect.BoundArguments, convert: Callable[[str, Any], Any]
) -> inspect.BoundArguments:
    bound.apply_defaults()
    converted = bound.signature.bind_partial()
    for name, value in bound.arguments.items():
        match bound.signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                converted.arguments[name] = tuple(convert(name, item) for item in value)
            case inspect.Parameter.VAR_KEYWORD:
                converted.arguments[name] = {key: convert(key, value[key]) for key in sorted(value)}
            case _:
                converted.arguments[name] = convert(name, value)
    return converted


def _arguments(bound: inspect.BoundArguments) -> list[_Argument]:
    found: list[_Argument] = []
    _map_arguments(bound, lambda name, value: found.append(_argument(name, value)))
    return found


def _argument(name: str, value: Any) -> _Argument:
    if value is None:
        return _Argument(name, None, None, False)
    # Arrays of NumPy or JAX, remote tensors and variables are sent as they are.
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        try:
            value = np.from_dlpack(value) if hasattr(value, "__dlpack__") else constants.as_array(value)
        except Error as error:
            raise invalid(f"argument {name!r}: {error.message}") from None
    is_variable = isinstance(value, VariableOps) or (hasattr(value, "assign") and hasattr(value, "mesh"))
    return _Argument(name, value, constants.as_dtype(value.dtype), is_variable)
