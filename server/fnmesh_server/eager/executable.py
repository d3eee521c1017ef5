"""Turns an op, a function or a segment into calls of the core.

Every resource becomes an argument of the call: those that the graph opens, those that it is given, and one
for each result, in which the result stays if it is large.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from fnmesh_graph import library, ops
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes import remote
from fnmesh_graph.passes.packed import unpack_args
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.resources import PASSED
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import RESOURCE, VARIANT
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.tensor_pb2 import ResourceHandleProto
from fnmesh_server import limits
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.eager.cluster import Cluster, foreign_device
from fnmesh_server.eager.values import Handle, OnClient, Packed, Resources, Stored, Value, dtype_of, shape_of
from fnmesh_server.planning.sources import GraphSource
from fnmesh_server.state.resources import Reference, ResourceKey
from fnmesh_server.transactions.arguments import Argument
from fnmesh_server.transactions.operations import FillScope, Request

_HANDLE_OPS = ops.PLAIN_HANDLES | ops.TABLE_HANDLES
# A graph of only these has nothing for a worker to do, unless it has a result to compute.
_IDLE_OPS = ops.PLAIN_HANDLES | {"Identity", "NoOp", "Const"}


class _Opened(NamedTuple):
    """A resource that the graph opens. One with no name is new at every call."""

    handle: ResourceHandleProto
    is_anonymous: bool


class Executable:
    """An inlined graph, as one device of a client's cluster runs it. It may be made on any thread."""

    def __init__(
        self, graph: Graph, cluster: Cluster, label: str, owner: Hashable, is_function: bool
    ) -> None:
        """`owner` identifies its plans in the cache."""
        self._cluster, self.label, self._args = cluster, label, graph.args
        origins, self.labels, checks = self._trace_results(graph)
        # A model whose layers are on other tasks leaves its backward pass unplaced. That goes to the weights.
        products = (node for node in graph.walk() if node.op in ops.CONTRACTIONS)
        self._is_spread = any(cluster.label(node.device, label) != label for node in products)
        self._returned = {ref.name for ref in origins}
        self._opened: dict[Hashable, _Opened] = {}
        graph = self._pinned(replace(graph, effects=graph.effects + checks))
        nodes = {node.name: node for node in graph.nodes}
        positions = {arg.name: position for position, arg in enumerate(graph.args, len(self._opened))}
        positions |= {node.name: node.attrs[PASSED] for node in graph.nodes if PASSED in node.attrs}
        self._constants = {
            ref: tensors.from_proto(node.attrs["value"])
            for ref in origins
            if (node := nodes.get(ref.name)) and _is_small_constant(node)
        }
        computed = {
            ref: label
            for ref, label in zip(origins, self.labels)
            if ref.name not in positions and ref not in self._constants
        }
        self._homes = [cluster.devices[label] for label in computed.values()]
        # Each result's position among the opened handles, the inputs, the constants and what is computed.
        first = len(self._opened) + len(graph.args)
        slots = {ref: slot for slot, ref in enumerate([*self._constants, *computed], first)}
        self._results = [slots[ref] if ref in slots else positions[ref.name] for ref in origins]
        graph = prune(_with_tables_stored(replace(graph, results=tuple(computed)), origins))
        self._dtypes = graph.result_dtypes()
        self.is_idle = not computed and all(node.op in _IDLE_OPS for node in graph.nodes)
        self._has_seeds = any(node.attrs.get("seed") or node.attrs.get("seed2") for node in graph.walk())
        self._learns_shapes = False
        self._source = GraphSource("", owner, self, lambda _: graph, is_registered=is_function)

    def expect_steady_shapes(self) -> Self:
        """Takes the shapes of the first inputs for declared, as a segment's are unknown but seldom vary.

        Other shapes get a second plan. A node with seeds would start its sequence anew there.
        """
        self._learns_shapes = not self._has_seeds
        return self

    async def __call__(self, inputs: Sequence[Value], resources: Resources, core: Coordinator) -> list[Value]:
        self._check(inputs)
        if self._learns_shapes:
            self._learns_shapes = False
            self._args = tuple(replace(arg, shape=shape_of(value)) for arg, value in zip(self._args, inputs))
        values: list[Value] = [self._open(opened, resources) for opened in self._opened.values()]
        values += inputs
        computed = [] if self.is_idle else await self._compute(values, resources, core)
        values += (*self._constants.values(), *computed)
        return [values[position] for position in self._results]

    async def _compute(self, values: Sequence[Value], resources: Resources, core: Coordinator) -> list[Value]:
        arguments: list[Argument] = []
        for value in values:
            if isinstance(value, np.ndarray):
                arguments.append(value)
            elif isinstance(value, Stored):
                arguments.append(Reference(value.key))
            else:
                assert not isinstance(value, OnClient)
                handles = value.parts if isinstance(value, Packed) else [value]
                arguments += [Reference(resources.key_of(handle)) for handle in handles]
        kinds = tuple(map(_kind, values[len(self._opened) :], self._args))
        source = self._source._replace(adapter=kinds, adapt=functools.partial(self._adapt, kinds))
        keys = [resources.new_key() for _ in self._dtypes]
        call = FillScope(source, [*arguments, *map(Reference, keys)], resources.scope, home="")
        try:
            reply = await core.run(Request(call))
        finally:  # a call may commit just as it is cancelled
            kept = [_stored(key, resources) for key in keys]
        small = iter(reply.results)
        results: list[Value] = []
        for stored, dtype in zip(kept, self._dtypes):
            array = None if dtype == VARIANT else next(small)
            # A copy, since the results share the memory of one message.
            results.append(stored or np.array(array))
        return results

    def _check(self, inputs: Sequence[Value]) -> None:
        wanted, given = [arg.dtype for arg in self._args], list(map(dtype_of, inputs))
        if wanted != given:
            wanted_text, given_text = (", ".join(map(dtypes.name, types)) for types in (wanted, given))
            raise invalid(f"the inputs must be ({wanted_text}), but are ({given_text})")

    def _open(self, opened: _Opened, resources: Resources) -> Handle:
        if not opened.is_anonymous:
            return Handle(opened.handle)
        handle = Handle(ResourceHandleProto(name=resources.new_name()))
        handle.proto.MergeFrom(opened.handle)
        return resources.owning(handle, resources.key_of(handle))

    def _trace_results(self, graph: Graph) -> tuple[list[Ref], list[str], tuple[str, ...]]:
        """Follows each result through Identity nodes.

        Returns where the results come from, their devices, and the nodes on the way that wait for a check.
        """
        nodes = {node.name: node for node in graph.nodes}
        origins, labels, checks = [], [], []
        for ref in graph.results:
            request = ""
            while (node := nodes.get(ref.name)) is not None:
                request = request or node.device
                if node.after:
                    checks.append(node.name)
                if node.op != "Identity":
                    break
                (ref,) = node.inputs
            origins.append(ref)
            labels.append(self._cluster.label(request, self.label))
        return origins, labels, tuple(checks)

    def _pinned(self, graph: Graph, is_body: bool = False) -> Graph:
        """Gives every node a device of the mesh, and makes arguments of the resources that outlive a call."""
        nodes = []
        for node in graph.nodes:
            try:
                label = self._cluster.label(node.device, self.label)
            except Error as error:
                raise node.origin.blame(error) from None
            if node.op in _HANDLE_OPS:
                node = self._as_argument(node, label, not is_body and node.name in self._returned)
            # The placer decides for a node that asks only to be beside another, such as an update.
            is_free = not node.device and node.op not in _HANDLE_OPS and (node.beside or self._is_spread)
            device = "" if is_free else self._cluster.devices[label]
            bodies = tuple(self._pinned(body, is_body=True) for body in node.bodies)
            nodes.append(replace(node, device=device, bodies=bodies))
        return replace(graph, nodes=tuple(nodes))

    def _as_argument(self, node: Node, label: str, is_returned: bool) -> Node:
        name = library.shared_name(node.op, {**node.attrs, "container": ""}, node.origin)
        if name is None and not is_returned:
            return node
        container = node.attrs.get("container", "")
        key = node.name if name is None else (label, container, name)
        if key not in self._opened:
            handle = ResourceHandleProto(device=label, container=container, name=name)
            if node.op == ops.VARIABLE_HANDLE:
                shape = tensors.shape_to_proto(node.attrs["shape"])
                handle.dtypes_and_shapes.add(dtype=dtypes.to_enum(node.attrs["dtype"]), shape=shape)
            self._opened[key] = _Opened(handle, is_anonymous=name is None)
        return replace(node, attrs={**node.attrs, PASSED: list(self._opened).index(key)})

    def _adapt(self, kinds: Sequence[Hashable], graph: Graph) -> Graph:
        """Returns the graph for inputs of some kinds: see `_kind`."""
        args = [replace(arg, shape=None) if k in _MISFITS else arg for arg, k in zip(self._args, kinds)]
        stored = [position for position, kind in enumerate(kinds) if kind in (_STORED, _STORED_MISFIT)]
        graph = remote.read_args(replace(graph, args=tuple(args)), stored)
        homes = [self._device_of(kind) for kind in kinds]
        packed = {i: list(map(self._device_of, k)) for i, k in enumerate(kinds) if isinstance(k, tuple)}
        graph = unpack_args(graph, packed) if packed else graph
        homes = [home for position, own in enumerate(homes) for home in packed.get(position, [own])]
        opened = [Arg(f"opened:{position}", RESOURCE) for position in range(len(self._opened))]
        graph = _with_results_kept(replace(graph, args=(*opened, *graph.args)))
        return _with_homes(graph, dict(enumerate([*homes, *self._homes], len(opened))))

    def _device_of(self, kind: Hashable) -> str:
        if not isinstance(kind, str):
            return ""
        if kind not in self._cluster.devices:
            raise foreign_device(kind)
        return self._cluster.devices[kind]


_INLINE, _INLINE_MISFIT, _STORED, _STORED_MISFIT = range(4)
_MISFITS = (_INLINE_MISFIT, _STORED_MISFIT)


def _kind(value: Value, arg: Arg) -> Hashable:
    """Returns all that a program must know of an input.

    For a handle that is its device. For a tensor it is where the tensor lies, and whether it has the shape
    that was declared, which TensorFlow takes only for a hint.
    """
    if isinstance(value, Handle):
        return value.proto.device
    if isinstance(value, Packed):
        return tuple(part.proto.device for part in value.parts)
    fits = tensors.fits(shape_of(value), arg.shape)
    if isinstance(value, Stored):
        return _STORED if fits else _STORED_MISFIT
    return _INLINE if fits else _INLINE_MISFIT


def _stored(key: ResourceKey, resources: Resources) -> Stored | None:
    if (resource := resources.find(key)) is None:
        return None
    return resources.owning(
        Stored(key, dtypes.from_enum(resource.info.dtype), tuple(resource.info.shape)), key
    )


def is_small(array: Tensor, limit: int = limits.SMALL_TENSOR_BYTES) -> bool:
    text = sum(map(len, array.flat)) if array.dtype == dtypes.STRING and array.nbytes <= limit else 0
    return bool(array.nbytes + text <= limit)


def _is_small_constant(node: Node) -> bool:
    return node.op == "Const" and is_small(tensors.from_proto(node.attrs["value"]))


def _with_tables_stored(graph: Graph, returned: Sequence[Ref]) -> Graph:
    """Writes each table whose handle is returned, since opening one does not store it."""
    tables = [node for node in graph.nodes if node.op in ops.TABLE_HANDLES and Ref(node.name) in returned]
    writes = tuple(Node(f"{table.name}:store", ops.ADOPT, table.outputs * 2) for table in tables)
    return replace(graph, nodes=graph.nodes + writes, effects=(*graph.effects, *(n.name for n in writes)))


def _with_results_kept(graph: Graph) -> Graph:
    """Adds a resource argument for each result. A variant always stays in it, and so is no result."""
    args, nodes = [], []
    for position, (result, dtype) in enumerate(zip(graph.results, graph.result_dtypes())):
        args.append(Arg(f"result:{position}", RESOURCE))
        name, inputs = f"result:{position}:keep", (Ref(args[-1].name), result)
        if dtype == VARIANT:
            nodes.append(
                Node(name, "AssignVariableOp", inputs, (), {"dtype": dtype, "validate_shape": False})
            )
        else:
            attrs = {"T": dtype, "limit": limits.SMALL_TENSOR_BYTES}
            nodes.append(Node(name, remote.KEEP_IF_LARGE, inputs, (dtype,), attrs))
    results = tuple(ref for node in nodes for ref in node.outputs)
    effects = (*graph.effects, *(node.name for node in nodes))
    return Graph((*graph.args, *args), (*graph.nodes, *nodes), results, effects)


def _with_homes(graph: Graph, homes: Mapping[int, str]) -> Graph:
    """Says on which device each resource argument is made, if it does not exist yet."""
    nodes = tuple(
        Node(f"home:{position}", ops.VARIABLE_HANDLE, (), (RESOURCE,), {PASSED: position}, device=home)
        for position, home in homes.items()
        if home
    )
    return replace(graph, nodes=nodes + graph.nodes, effects=(*graph.effects, *(n.name for n in nodes)))
