"""Reads a FunctionDef into a graph, checking it on the way."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fnmesh_graph import devices, limits, ops, ordering, signatures
from fnmesh_graph.attrs import Attrs, Callee, functions_in
from fnmesh_graph.graph import Arg, Graph, Node, Origin, Ref
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import Error, exhausted, invalid, not_found
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef, OpDef
from fnmesh_protos.tf.tensor_pb2 import TensorShapeProto

# Finds a function by name, or raises NOT_FOUND.
Lookup: TypeAlias = Callable[[str], FunctionDef]
Bindings: TypeAlias = Mapping[str, AttrValue]


def source_name(text: str) -> str:
    """Returns the node or argument in an input such as `^a` or `a:out:0`."""
    return text.removeprefix("^").partition(":")[0]


def live_nodes(definition: FunctionDef) -> list[NodeDef]:
    """Returns the nodes that the results and control results need, each after its inputs."""
    try:
        return _live_nodes(definition)
    except Error as error:
        raise error.at(function=definition.signature.name) from None


def _live_nodes(definition: FunctionDef) -> list[NodeDef]:
    if (count := len(definition.node_def)) > limits.MAX_NODES:
        raise exhausted(f"the function has {count} nodes; the limit is {limits.MAX_NODES}")
    nodes = list(definition.node_def)
    names = [node.name for node in nodes]
    args = [arg.name for arg in definition.signature.input_arg]
    positions: dict[str, int] = {}  # negative for the arguments
    for position, name in enumerate([*args, *names], -len(args)):
        if positions.setdefault(name, position) != position:
            raise invalid(f"the name {name!r} is used twice; give each node its own")

    def locate(text: str, user: str | None) -> int:
        if (position := positions.get(source_name(text))) is None:
            raise invalid(f"{text!r} names no node or argument of the function").at(node=user)
        return position

    sources = [
        [position for text in node.input[:] if (position := locate(text, name)) >= 0]
        for name, node in zip(names, nodes)
    ]
    try:
        order = ordering.topological(sources)
    except ordering.Cycle as cycle:
        cause = f"the nodes form a cycle, {cycle.describe(names)}; write a loop with the While op"
        raise invalid(cause).at(node=names[cycle.positions[0]]) from None
    live = {locate(text, None) for text in (*_result_texts(definition), *definition.control_ret.values())}
    for position in reversed(order):
        if position in live:
            live.update(sources[position])
    return [nodes[position] for position in order if position in live]


def _result_texts(definition: FunctionDef) -> Iterator[str]:
    for output in definition.signature.output_arg:
        if output.name not in definition.ret:
            raise invalid(f"output {output.name!r} has no entry in `ret`")
        yield definition.ret[output.name]


def bind_attrs(signature: OpDef, given: Bindings) -> Bindings:
    """Values for a function's own attributes: those given, and defaults for the rest."""
    defaults = {attr.name: attr.default_value for attr in signature.attr if attr.HasField("default_value")}
    bound = {**defaults, **given}
    for attr in signature.attr:
        if attr.name not in bound:
            raise invalid(f"the call gives no value for the attribute {attr.name!r}").at(
                function=signature.name
            )
    return bound


def read(definition: FunctionDef, given: Bindings, lookup: Lookup) -> Graph:
    """Returns the graph of a function, for given values of its attributes.

    A node whose op is a function becomes a StatefulPartitionedCall with the attribute `direct`.
    """
    reader = _Reader(definition, bind_attrs(definition.signature, given), lookup)
    try:
        return reader.read()
    except Error as error:
        raise error.at(function=definition.signature.name) from None


class _Kind(NamedTuple):
    """What follows from a node's op and attributes. A large function has many nodes of each kind."""

    op: str
    attrs: Attrs
    input_dtypes: tuple[DType, ...]
    output_dtypes: tuple[DType, ...]
    outputs: Mapping[str, range]
    beside: tuple[str, ...]
    shapes: tuple[tensors.Shape, ...]


class _Reader:
    def __init__(self, definition: FunctionDef, bindings: Bindings, lookup: Lookup) -> None:
        self._definition = definition
        self._bindings = bindings
        self._lookup = lookup
        self._function = definition.signature.name
        self._kinds: dict[Hashable, _Kind] = {}
        self._args: dict[str, list[Ref]] = {}
        self._outputs: dict[str, Mapping[str, range]] = {}
        self._dtypes: dict[str, tuple[DType, ...]] = {}

    def read(self) -> Graph:
        signature = self._definition.signature
        attrs = signatures.resolve_attrs(signature, self._bindings)
        args = [arg for index in range(len(signature.input_arg)) for arg in self._read_arg(index, attrs)]
        nodes = []
        for node_def in _live_nodes(self._definition):
            try:
                nodes.append(self._read_node(node_def))
            except Error as error:
                raise error.at(node=node_def.name) from None
        results = [ref for text in _result_texts(self._definition) for ref in self._refs(text)]
        self._check_dtypes("output", results, signatures.flat_dtypes(signature.output_arg, attrs))
        effects = [
            name
            for text in self._definition.control_ret.values()
            if (name := source_name(text)) in self._outputs
        ]
        return Graph(tuple(args), tuple(nodes), tuple(results), tuple(sorted(effects)))

    def _read_arg(self, index: int, attrs: Attrs) -> list[Arg]:
        arg = self._definition.signature.input_arg[index]
        types = signatures.arg_dtypes(arg, attrs)
        if signatures.is_list(arg):
            args = [Arg(f"{arg.name}:{i}", dtype) for i, dtype in enumerate(types)]
        else:
            held = [tensors.shape_from_proto(item.shape) for item in arg.handle_data]
            resizes = types[0] == dtypes.RESOURCE and any(map(tensors.is_open, held))
            args = [Arg(arg.name, types[0], declared_shape(self._definition, index), resizes=resizes)]
        self._args[arg.name] = [Ref(item.name) for item in args]
        self._dtypes.update((item.name, (item.dtype,)) for item in args)
        return args

    def _read_node(self, node_def: NodeDef) -> Node:
        name, device, kind = node_def.name, node_def.device, self._kind(node_def)
        texts = node_def.input[:]
        data = [text for text in texts if not text.startswith("^")]
        if texts[: len(data)] != data:
            raise invalid("control inputs must follow the data inputs")
        inputs = [ref for text in data for ref in self._refs(text)]
        self._check_dtypes("input", inputs, kind.input_dtypes)
        devices.parse(device)
        after = [source for text in texts[len(data) :] if (source := source_name(text)) in self._outputs]
        self._outputs[name], self._dtypes[name] = kind.outputs, kind.output_dtypes
        return Node(
            name,
            kind.op,
            tuple(inputs),
            kind.output_dtypes,
            kind.attrs,
            after=tuple(after),
            origin=Origin(self._function, name),
            device=device,
            beside=kind.beside,
            shapes=kind.shapes,
        )

    def _kind(self, node_def: NodeDef) -> _Kind:
        if node_def.op == "Const":  # its key would be a copy of its tensor
            return self._read_kind(node_def)
        if (key := Callee(node_def.op, node_def.attr).key) not in self._kinds:
            self._kinds[key] = self._read_kind(node_def)
        return self._kinds[key]

    def _read_kind(self, node_def: NodeDef) -> _Kind:
        op = node_def.op
        given = {name: self._substitute(value) for name, value in node_def.attr.items()}
        is_op = signatures.is_op(op) and op not in ops.INTERNAL
        signature = signatures.signature(op) if is_op else self._lookup(op).signature
        attrs = signatures.resolve_attrs(signature, given)
        groups = given["_class"].list.s if "_class" in given else ()
        # A loop's own attribute also covers the shapes that its values have between steps.
        hints = given.get("output_shapes" if op in ops.WHILES else "_output_shapes", AttrValue()).list.shape
        return _Kind(
            op=op if is_op and op != ops.BATCHED_CALL else "StatefulPartitionedCall",
            attrs=attrs if is_op else {"f": Callee(op, given), "direct": True},
            input_dtypes=signatures.flat_dtypes(signature.input_arg, attrs),
            output_dtypes=signatures.flat_dtypes(signature.output_arg, attrs),
            outputs=signatures.arg_ranges(signature.output_arg, attrs),
            beside=tuple(group.removeprefix(b"loc:@").decode(errors="replace") for group in groups),
            shapes=tuple(map(tensors.shape_from_proto, hints)),
        )

    def _substitute(self, value: AttrValue) -> AttrValue:
        """Replaces placeholders, also in the attributes that are passed on to a callee."""
        if value.HasField("placeholder"):
            if value.placeholder not in self._bindings:
                raise invalid(f"${value.placeholder} has no value; pass that attribute with the call")
            return self._bindings[value.placeholder]
        if not functions_in(value):
            return value
        copy = AttrValue()
        copy.CopyFrom(value)
        for callee in functions_in(copy):
            for name in callee.attr:
                callee.attr[name].CopyFrom(self._substitute(callee.attr[name]))
        return copy

    def _refs(self, text: str) -> list[Ref]:
        """Returns the tensors in `arg`, `arg:index`, `node:output` or `node:output:index`."""
        name, _, index = text.partition(":")
        if name in self._args:
            return [self._args[name][i] for i in _select(range(len(self._args[name])), index, text)]
        output, _, index = index.partition(":")
        outputs = self._outputs.get(name, {})
        if output not in outputs:
            forms = " or ".join(f"'{name}:{known}:0'" for known in outputs) or "a node that has outputs"
            raise invalid(f"{text!r} names no output; write {forms}")
        return [Ref(name, slot) for slot in _select(outputs[output], index, text)]

    def _check_dtypes(self, role: str, refs: Sequence[Ref], wanted: tuple[DType, ...]) -> None:
        if len(refs) != len(wanted):
            raise invalid(f"the signature has {len(wanted)} {role}s, but {len(refs)} are given")
        for index, (ref, dtype) in enumerate(zip(refs, wanted)):
            if (found := self._dtypes[ref.name][ref.output]) != dtype:
                raise invalid(
                    f"{role} {index} must be {dtypes.name(dtype)}, but {ref.name!r} is "
                    f"{dtypes.name(found)}; add a Cast"
                )


def _select(slots: range, index: str, text: str) -> range:
    if not index:
        return slots
    if not (index.isdecimal() and len(index) < 9 and int(index) < len(slots)):
        raise invalid(f"{text!r} names no tensor; the index must be below {len(slots)}")
    return slots[int(index) : int(index) + 1]


def declared_shape(definition: FunctionDef, index: int) -> tensors.Shape:
    """Returns the shape with which an argument was traced, as far as it is known."""
    shapes: Sequence[TensorShapeProto] = ()
    if index in definition.arg_attr and "_output_shapes" in definition.arg_attr[index].attr:
        shapes = definition.arg_attr[index].attr["_output_shapes"].list.shape
    elif "_input_shapes" in definition.attr:
        shapes = definition.attr["_input_shapes"].list.shape[index : index + 1]
    return tensors.shape_from_proto(shapes[0]) if shapes else None


def flag(definition: FunctionDef, name: str) -> bool:
    """Returns a boolean attribute of the function, such as `_noinline`."""
    return name in definition.attr and definition.attr[name].b


def callees(node: NodeDef) -> Iterator[str]:
    """Yields the functions that a node names."""
    if not signatures.is_op(node.op):
        yield node.op
    for name, value in node.attr.items():
        if not name.startswith("_"):
            yield from (callee.name for callee in functions_in(value))


def missing_function(name: str) -> Error:
    return not_found(f"no function is named {name!r}; register it first")
