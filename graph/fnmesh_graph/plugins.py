"""What an operator's plugin modules can add. `docs/plugins.md` has an example of each.

The coordinator and every worker import the same modules. Clients cannot send any.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any, TypeAlias, TypeVar

from grpc import StatusCode

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import signatures
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.grouping import rewire
from fnmesh_graph.passes.verify import verify
from fnmesh_graph.signatures import declare as declare_op
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, failed_precondition

__all__ = ["declare_op", "expansion", "make_node", "on_worker", "optimizer"]

ENTRY_POINT_GROUP = "fnmesh.plugins"

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Expansion: TypeAlias = Callable[[Node], Sequence[Node]]


@dataclass
class _Optimizer:
    optimize: Callable[..., Graph]
    create: Callable[[], Any] | None
    destroy: Callable[..., None] | None
    state: list[Any] = field(default_factory=list)  # what `create` returned, once it has run


_optimizers: list[_Optimizer] = []
_worker_steps: list[Callable[[], None]] = []
EXPANSIONS: dict[str, Expansion] = {}


def optimizer(
    *, create: Callable[[], Any] | None = None, destroy: Callable[..., None] | None = None
) -> Callable[[F], F]:
    """Declares a function from Graph to Graph, which sees each called function once, whole and unplaced.

    `create` runs when the coordinator starts. Its result is passed after the graph, and to `destroy`
    when the coordinator stops.
    """

    def register(optimize: F) -> F:
        _optimizers.append(_Optimizer(optimize, create, destroy))
        return optimize

    return register


def expansion(op: str) -> Callable[[F], F]:
    """Declares a function that turns a node of `op` into several. The last one gives the outputs."""

    def register(expand: F) -> F:
        if EXPANSIONS.setdefault(op, expand) is not expand:
            raise ValueError(f"{op} already has an expansion")
        return expand

    return register


def on_worker(step: Callable[[], None]) -> Callable[[], None]:
    """Declares a function for each worker to run as it starts: the place to import JAX and define kernels."""
    _worker_steps.append(step)
    return step


def make_node(name: str, op: str, *inputs: Ref, **attrs: Any) -> Node:
    """Returns a node with its op's defaults for the attributes that are not given."""
    signature = signatures.signature(op)
    kinds = {attr.name: attr.type for attr in signature.attr}
    if unknown := attrs.keys() - kinds.keys():
        raise TypeError(f"{op} has no attribute {min(unknown)!r}; it has {', '.join(kinds) or 'none'}")
    given = {attr: attr_values.encode(value, kinds[attr]) for attr, value in attrs.items()}
    resolved = signatures.resolve_attrs(signature, given)
    return Node(name, op, inputs, signatures.flat_dtypes(signature.output_arg, resolved), resolved)


def load(modules: Iterable[str]) -> list[str]:
    """Imports the named modules and those that installed packages announce, and returns all their names."""
    names = list(
        dict.fromkeys([*modules, *sorted(point.module for point in entry_points(group=ENTRY_POINT_GROUP))])
    )
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise failed_precondition(
                f"cannot load the plugin {name!r}: {error!r}; install it, or put it on PYTHONPATH"
            ) from None
    return names


def start_worker() -> None:
    for step in _worker_steps:
        _guarded(step, step)


def start_coordinator() -> None:
    for plugin in _optimizers:
        if plugin.create is not None:
            plugin.state = [_guarded(plugin.create, plugin.create)]


def stop_coordinator() -> None:
    for plugin in reversed(_optimizers):
        if plugin.destroy is not None and (plugin.state or plugin.create is None):
            _guarded(plugin.destroy, functools.partial(plugin.destroy, *plugin.state))


def apply(graph: Graph) -> Graph:
    """Runs the expansions and then the optimizers."""
    graph = _expand(graph) if EXPANSIONS else graph
    for plugin in _optimizers:
        graph = _guarded(plugin.optimize, functools.partial(_optimize, plugin, graph))
    return graph


def _optimize(plugin: _Optimizer, graph: Graph) -> Graph:
    optimized = plugin.optimize(graph, *plugin.state)
    if not isinstance(optimized, Graph):
        raise TypeError("it must return a Graph")
    verify(optimized)
    if optimized.args != graph.args or optimized.result_dtypes() != graph.result_dtypes():
        raise ValueError("it changed the function's arguments or results")
    return optimized


def _expand(graph: Graph) -> Graph:
    nodes: list[Node] = []
    types = graph.dtypes()
    for node in graph.nodes:
        if node.op in EXPANSIONS:
            nodes += _guarded(EXPANSIONS[node.op], functools.partial(_expand_node, node, types))
        else:
            nodes.append(replace(node, bodies=tuple(map(_expand, node.bodies))) if node.bodies else node)
    return replace(graph, nodes=tuple(nodes))


def _expand_node(node: Node, types: dict[Ref, DType]) -> list[Node]:
    """Replaces a node by its expansion.

    The new nodes run where the old one would have, and their errors name it.
    """
    args = tuple(Arg(f"input:{i}", types[ref]) for i, ref in enumerate(node.inputs))
    parts = list(EXPANSIONS[node.op](replace(node, inputs=tuple(Ref(arg.name) for arg in args))))
    verify(Graph(args, tuple(parts), ()))
    if not parts or parts[-1].dtypes != node.dtypes:
        raise ValueError(f"its last node must have the outputs of {node.op}")
    names = {part.name: f"{node.name}:{part.name}" for part in parts} | {parts[-1].name: node.name}
    moved = {ref: Ref(names[ref.name], ref.output) for part in parts for ref in part.outputs}
    moved.update((Ref(arg.name), ref) for arg, ref in zip(args, node.inputs))
    return [
        replace(
            rewire(part, moved),
            name=names[part.name],
            origin=node.origin,
            device=node.device,
            beside=node.beside,
            must_compile=node.must_compile,
            after=(*node.after, *map(names.__getitem__, part.after)),
        )
        for part in parts
    ]


def _guarded(plugin: Callable[..., Any], run: Callable[[], T]) -> T:
    try:
        return run()
    except Error:
        raise
    except BaseException as error:  # even a plugin that exits must give its caller an answer
        name = f"{plugin.__module__}.{getattr(plugin, '__qualname__', plugin)}"
        raise Error(
            StatusCode.INTERNAL, f"the plugin {name} failed: {type(error).__name__}: {error}"
        ) from None
