"""One function while it is traced: its graph, what it captures, and the order of its effects."""

import contextlib
import enum
import linecache
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from fnmesh_graph import devices, limits, signatures
from fnmesh_graph.building import BuiltFunction, GraphBuilder, Operation, Output
from fnmesh_graph.building.names import UniqueNames, argument_name
from fnmesh_protos import dtypes
from fnmesh_protos.errors import failed_precondition, invalid

_current: ContextVar["Scope | None"] = ContextVar("fnmesh_trace", default=None)

# Stateful ops that change nothing that another op could see.
_READERS = signatures.RESOURCE_READERS | {
    "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle",
}  # fmt: skip


class Access(enum.IntEnum):
    """What a node does to state."""

    NONE = 0
    READS = 1
    WRITES = 2


class Scope:
    def __init__(self, parent: "Scope | None" = None) -> None:
        self.graph = GraphBuilder(linecache.getline)
        self.device: str = parent.device if parent else ""
        self.access = Access.NONE
        self.arguments: list[Output] = []
        # For each tensor of the parent that is used here, the input that stands for it.
        self.captures: dict[Output, Output] = {}
        # The mesh's variables that the outermost function captured, each with its input, by identity.
        self.variables: dict[int, tuple[Any, Output]] = {}
        self._parent = parent
        self._depth: int = parent._depth + 1 if parent else 0
        self._names = UniqueNames()
        self._writes: list[Operation] = []
        self._reads_since_write: list[Operation] = []
        if self._depth > limits.MAX_NESTING:
            raise invalid(
                f"traced functions are nested more than {limits.MAX_NESTING} deep; "
                "replace recursion with fnmesh.while_loop"
            )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def argument(self, name: str, dtype: Any) -> Output:
        self.arguments.append(self._input(name, dtype))
        return self.arguments[-1]

    def _input(self, name: str, dtype: Any) -> Output:
        # Lower case, so it cannot clash with a node that is named after its op.
        return self.graph.input(self._names.claim(argument_name(name)), dtype)

    def localize(self, tensor: Output) -> Output:
        """Returns a tensor of this function or of one around it, as this function sees it."""
        if tensor.graph is self.graph:
            return tensor
        if self._parent is None:
            raise invalid(
                f"the tensor {tensor.name!r} is used outside the function, branch or loop that made it; "
                "return it from there"
            )
        outer = self._parent.localize(tensor)
        if outer not in self.captures:
            self.captures[outer] = self._input("captured", outer.dtype)
        return self.captures[outer]

    def capture_variable(self, variable: Any) -> Output:
        if self._parent is not None:
            return self.localize(self._parent.capture_variable(variable))
        if id(variable) not in self.variables:
            self.variables[id(variable)] = variable, self._input("variable", dtypes.RESOURCE)
        return self.variables[id(variable)][1]

    def add(
        self, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any], access: Access | None = None
    ) -> Operation:
        """Adds a node, after the earlier ones that it conflicts with.

        Any two resource arguments may turn out to be one variable, so all share one order.
        """
        if access is None:
            stateful = signatures.is_op(op) and signatures.signature(op).is_stateful
            access = Access.READS if op in _READERS else Access.WRITES if stateful else Access.NONE
        after = self._writes[-1:] if access else []
        if access is Access.WRITES:
            after = self._reads_since_write or after
        node = self.graph.add(op, inputs, attrs, device=self.device, after=after)
        if access is Access.READS:
            self._reads_since_write.append(node)
        elif access is Access.WRITES:
            self._writes.append(node)
            self._reads_since_write = []
        self.access = max(self.access, access)
        return node

    def finish(self, name: str, results: Sequence[Output], captured: Sequence[Output] = ()) -> BuiltFunction:
        """Returns the function.

        It takes its arguments, then `captured` of the parent, then the mesh's variables.
        """
        inputs = [*self.arguments, *map(self.localize, captured), *(i for _, i in self.variables.values())]
        return self.graph.function(
            name,
            results,
            inputs=inputs,
            output_names=[f"output_{position}" for position in range(len(results))],
            control_outputs=self._writes,
            append_hash=True,
        )


def is_tracing() -> bool:
    return _current.get() is not None


def current(what: str) -> Scope:
    if (scope := _current.get()) is None:
        raise failed_precondition(f"{what} works only inside a function decorated with @fnmesh.trace")
    return scope


@contextlib.contextmanager
def device(name: str) -> Iterator[None]:
    """Asks for a device for the ops in the block. An inner block overrides an outer one, part by part."""
    scope = current("fnmesh.device")
    devices.parse(name)
    outer, scope.device = scope.device, devices.merge(scope.device, name)
    try:
        yield
    finally:
        scope.device = outer
