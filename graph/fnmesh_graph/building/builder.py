"""Builds a graph op by op, checking each against its signature."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fnmesh_graph import definitions, devices, library, signatures
from fnmesh_graph.attrs import Callee
from fnmesh_graph.building import constants, inference, stacks
from fnmesh_graph.building.attributes import Placeholder
from fnmesh_graph.building.conversion import graph_to_function
from fnmesh_graph.building.inference import Operation, Output, outputs_in
from fnmesh_graph.building.names import UniqueNames
from fnmesh_graph.building.slots import EdgeType, find_signature, slots
from fnmesh_graph.building.stacks import LineReader, Stack
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.graph_pb2 import FunctionDef, FunctionDefLibrary, GraphDebugInfo, GraphDef, NodeDef

_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./>-]*")


@dataclass(frozen=True)
class BuiltFunction:
    """A function, the functions that it needs, and the Python stacks of all their nodes."""

    definition: FunctionDef
    callees: tuple[FunctionDef, ...] = ()
    node_stacks: Mapping[str, Stack] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.definition.signature.name

    @property
    def library(self) -> FunctionDefLibrary:
        """The callees, and then the function itself."""
        return FunctionDefLibrary(function=[*self.callees, self.definition])

    @property
    def debug_info(self) -> GraphDebugInfo:
        return stacks.to_debug_info(self.node_stacks)


class GraphBuilder:
    """A graph that grows. It reads no files: pass `linecache.getline` to have source text in its stacks."""

    def __init__(self, read_line: LineReader | None = None) -> None:
        self._read_line = read_line
        self._nodes: dict[str, NodeDef] = {}
        self._names = UniqueNames()
        self._inputs: list[Output] = []
        self._stacks: dict[str, Stack] = {}
        self._functions: dict[str, FunctionDef] = {}
        self._callee_stacks: dict[str, Stack] = {}

    def input(self, name: str, dtype: Any, shape: Sequence[int | None] | None = None, **attrs: Any) -> Output:
        """Adds a Placeholder node. Unless told otherwise, `function` makes these its arguments."""
        (output,) = self.add("Placeholder", [], {"dtype": dtype, "shape": shape, **attrs}, name=name).outputs
        self._inputs.append(output)
        return output

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None, device: str = "") -> Output:
        if isinstance(dtype, Placeholder):
            return self.add("Cast", [value], {"DstT": dtype}, name=name, device=device).outputs[0]
        return self.add("Const", [], {"value": value, "dtype": dtype}, name=name, device=device).outputs[0]

    def op(
        self,
        op: str | FunctionDef | BuiltFunction,
        /,
        *inputs: Any,
        name: str | None = None,
        device: str = "",
        after: Iterable[Operation | Output] = (),
        **attrs: Any,
    ) -> Any:
        """Adds a node as `add` does, and returns its one result, a tuple of several, or the Operation if it
        has none.
        """
        node = self.add(op, inputs, attrs, name=name, device=device, after=after)
        return node.results[0] if len(node.results) == 1 else node.results or node

    def add(
        self,
        op: str | FunctionDef | BuiltFunction,
        inputs: Sequence[Any] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        device: str = "",
        after: Iterable[Operation | Output] = (),
    ) -> Operation:
        """Adds a node that runs an op or calls a function, given one input for each of its arguments."""
        op = op if isinstance(op, str) else self.include(op)
        signature = find_signature(op, self._functions)
        devices.parse(device)
        self._check_name(name)
        controls = dict.fromkeys("^" + self._own(source).node for source in after)
        given = {key: self._include_within(value) for key, value in (attrs or {}).items()}
        matched, encoded = inference.match(signature, inputs, _typed(given) if op == "Const" else given)
        produced = slots(signature, signature.output_arg, encoded)
        data = [self._tensor(value, dtype, device).name for value, dtype in matched]
        name = self._names.claim(name or (op if _NODE_NAME.fullmatch(op) else "call"))
        self._nodes[name] = NodeDef(name=name, op=op, input=[*data, *controls], device=device, attr=encoded)
        self._stacks[name] = stacks.current_stack(self._read_line)
        groups: dict[str, list[Output]] = {arg.name: [] for arg in signature.output_arg}
        for index, slot in enumerate(produced):
            groups[slot.arg].append(Output(name, index, slot.dtype, self))
        results = (
            g if signatures.is_list(a) else g[0] for a, g in zip(signature.output_arg, groups.values())
        )
        return Operation(name, tuple(results), self)

    def call(
        self,
        function: FunctionDef | BuiltFunction,
        /,
        *inputs: Any,
        name: str | None = None,
        device: str = "",
        after: Iterable[Operation | Output] = (),
        **attrs: Any,
    ) -> Operation:
        """Calls a function through a PartitionedCall, so that its nodes keep their own devices."""
        signature = self._functions[self.include(function)].signature
        if signature.attr:
            # TensorFlow loses the callee's attributes when it inlines a PartitionedCall.
            return self.add(signature.name, inputs, attrs, name=name, device=device, after=after)
        matched, encoded = inference.match(signature, inputs, attrs)
        results = [slot.dtype for slot in slots(signature, signature.output_arg, encoded)]
        return self.add(
            "StatefulPartitionedCall" if signature.is_stateful else "PartitionedCall",
            [[self._tensor(value, dtype, device) for value, dtype in matched]],
            {"f": Callee(signature.name, encoded), "Tout": results},
            name=name,
            device=device,
            after=after,
        )

    def include(self, function: FunctionDef | BuiltFunction) -> str:
        """Puts a function in the graph's library, after which its name serves as an op."""
        built = function if isinstance(function, BuiltFunction) else BuiltFunction(function)
        for definition in (*built.callees, built.definition):
            name = definition.signature.name
            if signatures.is_op(name):
                raise invalid(f"{name!r} is the name of an op; give the function another")
            if not library.equivalent(self._functions.setdefault(name, definition), definition):
                raise invalid(f"the graph already has another function named {name!r}; rename one")
        for key, stack in built.node_stacks.items():
            self._callee_stacks.setdefault(key, stack)
        return built.name

    def graph_def(self) -> GraphDef:
        """Returns the graph so far, with its library and its stacks."""
        graph = self._bare_graph()
        own = {stacks.key("", name): stack for name, stack in self._stacks.items()}
        graph.debug_info.CopyFrom(stacks.to_debug_info({**self._callee_stacks, **own}))
        return graph

    def function(
        self,
        name: str,
        outputs: Sequence[Output] = (),
        *,
        inputs: Sequence[Output] | None = None,
        body: Sequence[Operation | Output] | None = None,
        output_names: Sequence[str] | None = None,
        control_outputs: Sequence[Operation | Output] = (),
        control_output_names: Sequence[str] | None = None,
        append_hash: bool = False,
        description: str = "",
    ) -> BuiltFunction:
        """Returns the graph, or a part of it, as a function: see `graph_to_function`."""
        definition, renamed = graph_to_function(
            self._bare_graph(),
            name,
            inputs=self._tensor_names(self._inputs if inputs is None else inputs),
            outputs=self._tensor_names(outputs),
            body=None if body is None else [self._own(item).node for item in body],
            output_names=output_names,
            control_outputs=[self._own(item).node for item in control_outputs],
            control_output_names=control_output_names,
            append_hash=append_hash,
            description=description,
        )
        needed = self._needed_by(definition)
        found = {key: stack for key, stack in self._callee_stacks.items() if key.partition("@")[2] in needed}
        found |= {
            stacks.key(definition.signature.name, new): self._stacks[old] for old, new in renamed.items()
        }
        return BuiltFunction(definition, tuple(f for n, f in self._functions.items() if n in needed), found)

    def _bare_graph(self) -> GraphDef:
        functions = FunctionDefLibrary(function=self._functions.values())
        return GraphDef(node=self._nodes.values(), library=functions)

    def _needed_by(self, definition: FunctionDef) -> set[str]:
        needed: set[str] = set()
        waiting = [definition]
        while waiting:
            named = {name for node in waiting.pop().node_def for name in definitions.callees(node)}
            waiting += [self._functions[name] for name in named - needed if name in self._functions]
            needed |= named
        return needed

    def _check_name(self, name: str | None) -> None:
        if name is not None and not _NODE_NAME.fullmatch(name):
            raise invalid(
                f"{name!r} is not a node name; start with a letter, then use letters, digits or _./-"
            )
        if name is not None and name in self._names:
            raise invalid(f"the graph already has a node named {name!r}; give each node its own name")

    def _own(self, item: Operation | Output) -> Operation | Output:
        if not isinstance(item, Operation | Output):
            raise invalid(f"a {type(item).__name__} is no node or tensor; pass what the builder returned")
        if item.graph is not self:
            raise invalid(f"{item.node!r} belongs to another graph; pass it in as an input")
        return item

    def _tensor_names(self, items: Sequence[Output]) -> list[str]:
        for item in items:
            if isinstance(self._own(item), Operation):
                raise invalid(f"{item.node!r} is a node, not a tensor; use its outputs, or a control output")
        return [item.name for item in items]

    def _include_within(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._include_within(item) for item in value]
        return Callee(self.include(value)) if isinstance(value, FunctionDef | BuiltFunction) else value

    def _tensor(self, value: Any, dtype: EdgeType, device: str) -> Output:
        if isinstance(value, Output):
            self._own(value)
            return value
        if any(outputs_in(value)):
            return self.add("Pack", [value], {"T": dtype}, device=device).outputs[0]
        return self.constant(value, dtype, device=device)


def _typed(attrs: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes of a Const, with the value and the dtype made to agree."""
    if "value" not in attrs:
        return attrs
    dtype = None if attrs.get("dtype") is None else constants.as_dtype(attrs["dtype"])
    array = constants.as_array(attrs["value"], dtype)
    return {**attrs, "value": array, "dtype": array.dtype}


def op_function(
    op: str, input_dtypes: Sequence[Any] = (), attrs: Mapping[str, Any] | None = None
) -> FunctionDef:
    """Returns a function of one node, named by its content. A list argument takes a list of dtypes."""
    graph = GraphBuilder()
    names = UniqueNames()

    def argument(dtype: Any) -> Output:
        return graph.input(names.claim("input"), dtype)

    inputs = [list(map(argument, d)) if isinstance(d, list | tuple) else argument(d) for d in input_dtypes]
    node = graph.add(op, inputs, attrs)
    return graph.function(op, node.outputs, control_outputs=[node], append_hash=True).definition
