"""Resolves every resource handle, which leaves a graph without side effects.

Afterwards an edge of dtype resource carries a resource's *state*. The graph takes the state of each
resource that it uses and returns the new state of each that it writes, and a node that writes one has
the new state as an extra output. To commit a call is to keep those results; to abort it is to drop them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fnmesh_graph import ops, signatures
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.library import check_name, shared_name
from fnmesh_protos.dtypes import RESOURCE
from fnmesh_protos.errors import Error, unimplemented
from fnmesh_protos.tensors import is_open

# For each op, the names of the resource inputs that it writes.
Writes: TypeAlias = Mapping[str, Sequence[str]]

# An attribute with which a handle op opens the resource argument at a position, in place of one by name.
PASSED = "_passed"

_ALIASES = frozenset({"Identity", "IdentityN", "StopGradient", "Snapshot"})


class Passed(NamedTuple):
    """A resource that the caller passes, by the first argument that holds it."""

    position: int


class Named(NamedTuple):
    """A resource that the function finds by name."""

    name: str


@dataclass(frozen=True)
class KeptResult:
    """A new resource that keeps one of the call's results on its worker."""

    position: int


class _Anonymous(NamedTuple):
    """A resource that lives as long as the call."""

    serial: int
    node: str


Identity: TypeAlias = Passed | Named | KeptResult
_Key: TypeAlias = Identity | _Anonymous


@dataclass(frozen=True)
class ResourceUse:
    """The way in which a graph uses one resource."""

    key: Identity
    written: bool
    device: str  # where a named resource asks to be made
    handles: tuple[str, ...]  # the arguments and nodes that stood for it


@dataclass(frozen=True)
class Resolved:
    """The graph takes the tensor arguments and then a state for each resource.

    It returns the function's results and then a state for each written resource.
    """

    graph: Graph
    resources: tuple[ResourceUse, ...]


def resolve(graph: Graph, aliases: Mapping[int, int], writes: Writes) -> Resolved:
    """Resolves the handles of a graph.

    `aliases` maps the position of a resource argument to that of an earlier one with the same resource.
    """
    handles: dict[int, _Key] = {
        i: Passed(aliases.get(i, i)) for i, arg in enumerate(graph.args) if arg.dtype == RESOURCE
    }
    shared = _Shared(writes, {}, {}, {key for i, key in handles.items() if graph.args[i].resizes})
    body = _Body(graph, handles, shared)
    if body.result_handles:
        raise unimplemented("a function cannot return a resource handle; return the value that it holds")
    keys = [key for key in body.states if not isinstance(key, _Anonymous)]
    resources = [
        ResourceUse(key, key in body.written, shared.devices.get(key, ""), tuple(shared.handles.get(key, ())))
        for key in keys
    ]
    return Resolved(body.finish(keys, [key for key in keys if key in body.written]), tuple(resources))


@dataclass
class _Shared:
    writes: Writes
    devices: dict[_Key, str]
    handles: dict[_Key, list[str]]
    resizing: set[_Key]  # those that are declared with an open size
    anonymous: int = 0


def _state_name(key: _Key) -> str:
    return f"state:{key!r}"


class _Body:
    """One graph with its handles resolved. Its caller then decides which states go in and out."""

    def __init__(self, graph: Graph, handles: Mapping[int, _Key], shared: _Shared) -> None:
        self._shared = shared
        self._args = [arg for i, arg in enumerate(graph.args) if i not in handles]
        self._handles = {Ref(graph.args[i].name): key for i, key in handles.items()}
        self._moved: dict[Ref, Ref] = {}
        self._dropped: dict[str, tuple[str, ...]] = {}  # each dropped node's own `after`
        self._nodes: list[Node] = []
        self._own: set[_Key] = set()
        self.states: dict[_Key, Ref] = {}  # the newest state of each resource used so far
        self.written: dict[_Key, None] = {}
        for ref, key in self._handles.items():
            shared.handles.setdefault(key, []).append(ref.name)
        for node in graph.nodes:
            after = tuple(name for source in node.after for name in self._dropped.get(source, (source,)))
            try:
                self._visit(node if after == node.after else replace(node, after=after))
            except Error as error:
                raise node.origin.blame(error) from None
        self.result_handles = {
            i: self._handles[ref] for i, ref in enumerate(graph.results) if ref in self._handles
        }
        self._results = self._tensors(graph.results)
        for key in self._own:
            del self.states[key]
            self.written.pop(key, None)

    def finish(self, taken: Sequence[_Key], returned: Sequence[_Key]) -> Graph:
        states = [Arg(_state_name(key), RESOURCE, resizes=key in self._shared.resizing) for key in taken]
        args = [*self._args, *states]
        return Graph(tuple(args), tuple(self._nodes), (*self._results, *map(self._state, returned)))

    def _state(self, key: _Key) -> Ref:
        return self.states.setdefault(key, Ref(_state_name(key)))

    def _tensors(self, refs: Sequence[Ref]) -> list[Ref]:
        return [self._moved.get(ref, ref) for ref in refs if ref not in self._handles]

    def _visit(self, node: Node) -> None:
        if node.bodies or node.op == ops.RECURSE:
            self._control_flow(node)
        elif node.op in ops.PLAIN_HANDLES | {ops.SENTENCEPIECE_HANDLE} or node.op in ops.TABLE_HANDLES:
            self._open(node)
        elif RESOURCE not in node.dtypes:
            self._use(node)
        elif node.op in _ALIASES:
            self._dropped[node.name] = node.after
            for source, output in zip(node.inputs, node.outputs):
                if source in self._handles:
                    self._handles[output] = self._handles[source]
                else:
                    self._moved[output] = self._moved.get(source, source)
        else:
            raise unimplemented(f"{node.op} cannot give a resource handle; pass each handle as an argument")

    def _open(self, node: Node) -> None:
        key: _Key
        if PASSED in node.attrs:
            key = Passed(node.attrs[PASSED])
        elif isinstance(kept := node.attrs.get("shared_name"), KeptResult):
            key = kept
        elif (name := shared_name(node.op, node.attrs, node.origin)) is not None:
            if name:  # TensorFlow takes the empty name for one shared variable
                check_name("resource", name)
            key = Named(name)
        else:
            self._shared.anonymous += 1
            key = _Anonymous(self._shared.anonymous, node.name)
            self._own.add(key)
            self.states[key] = Ref(_state_name(key))
            self._nodes.append(
                Node(_state_name(key), ops.MISSING, (), (RESOURCE,), origin=node.origin, device=node.device)
            )
        self._shared.devices[key] = self._shared.devices.get(key) or node.device
        self._shared.handles.setdefault(key, []).append(node.name)
        self._handles[Ref(node.name)] = key
        if node.op in ops.PLAIN_HANDLES:
            self._dropped[node.name] = node.after
            if is_open(node.attrs.get("shape", ())):
                self._shared.resizing.add(key)
        else:
            self._nodes.append(replace(node, inputs=(*self._tensors(node.inputs), self._state(key))))
            self.states[key] = Ref(node.name)

    def _use(self, node: Node) -> None:
        inputs = tuple(
            self._state(self._handles[ref]) if ref in self._handles else self._moved.get(ref, ref)
            for ref in node.inputs
        )
        written = []
        if names := self._shared.writes.get(node.op):
            ranges = signatures.arg_ranges(signatures.signature(node.op).input_arg, node.attrs)
            written = [self._handles[node.inputs[slot]] for name in names for slot in ranges[name]]
        self._add(node if inputs == node.inputs else replace(node, inputs=inputs), written)

    def _add(self, node: Node, returned: Sequence[_Key], written: Sequence[_Key] | None = None) -> None:
        for index, key in enumerate(returned, len(node.dtypes)):
            if written is None or key in written:
                self.states[key] = Ref(node.name, index)
                self.written[key] = None
        self._nodes.append(
            replace(node, dtypes=node.dtypes + (RESOURCE,) * len(returned)) if returned else node
        )

    def _control_flow(self, node: Node) -> None:
        operands = node.inputs[1:] if node.op == ops.CASE else node.inputs
        handles = {i: self._handles[ref] for i, ref in enumerate(operands) if ref in self._handles}
        bodies = [_Body(body, handles, self._shared) for body in node.bodies]
        taken = list(dict.fromkeys(key for body in bodies for key in body.states))
        written = list(dict.fromkeys(key for body in bodies for key in body.written))
        if node.op == ops.RECURSE or (node.op == ops.CALL and _recurses(node)):
            # A call cannot know what it does to its resources before it has looked at itself.
            if not set(taken) <= set(handles.values()) or len(set(handles.values())) < len(handles):
                raise unimplemented("a recursive function must take each of its resources as one argument")
            taken = written = list(handles.values())
        passed_on = handles if node.op == ops.WHILE else bodies[0].result_handles if bodies else {}
        if any(body.result_handles != passed_on for body in bodies) or len(passed_on) != node.dtypes.count(
            RESOURCE
        ):
            raise unimplemented("which resource a handle stands for cannot depend on a loop or a branch")
        tensors = [ref for i, ref in enumerate(node.outputs) if i not in passed_on]
        self._handles.update((Ref(node.name, i), key) for i, key in passed_on.items())
        self._moved.update((ref, Ref(node.name, i)) for i, ref in enumerate(tensors))
        returned = taken if node.op == ops.WHILE else written
        resolved = replace(
            node,
            inputs=(*self._tensors(node.inputs), *map(self._state, taken)),
            dtypes=tuple(dtype for dtype in node.dtypes if dtype != RESOURCE),
            shapes=tuple(shape for shape, dtype in zip(node.shapes, node.dtypes) if dtype != RESOURCE),
            bodies=tuple(body.finish(taken, returned) for body in bodies),
        )
        self._add(resolved, returned, written)


def _recurses(call: Node) -> bool:
    return any(node.op == ops.RECURSE for node in call.bodies[0].walk())
