"""Runs a graph in which some nodes need the client: its input pipelines, its files, its queues and tables.

Those nodes go to the client one at a time. Each run of other nodes between them is a call of the core.
"""

import asyncio
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from fnmesh_graph import attrs, ops, signatures
from fnmesh_graph.components.client_ops import is_client_op
from fnmesh_graph.graph import Graph, Node, Ref
from fnmesh_graph.passes.grouping import group
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_server.eager.executable import Executable
from fnmesh_server.eager.values import Value


class ClientOp(NamedTuple):
    op: str
    attrs: dict[str, AttrValue]
    keeps_outputs: bool  # whether they stay on the client, as datasets and handles must


class Sides(Protocol):
    """The two places where the steps run."""

    async def call(self, executable: Executable, inputs: Sequence[Value]) -> list[Value]: ...

    async def call_client(self, op: ClientOp, inputs: Sequence[Value]) -> list[Value]: ...

    async def fetch(self, value: Value) -> Tensor: ...


class Alternation:
    def __init__(self, graph: Graph, on_client: Collection[int], make: Callable[[Graph], Executable]) -> None:
        """`on_client` are the positions of the arguments that only the client can use."""
        self._graph = graph
        self._make = make
        self._held = {Ref(graph.args[position].name) for position in on_client}
        self._constants = {node.name: node for node in graph.nodes if node.op == "Const" and not node.after}
        self._steps: list[tuple[Node, Sequence[Ref], Executable | ClientOp | list[Alternation]]] = []
        pending: list[Node] = []
        for node in graph.nodes:
            if self._needs_client(node):
                self._add_call(pending, node.inputs)
                self._add_client_step(node)
                pending = []
            elif node.name not in self._constants:
                pending.append(node)
        self._add_call(pending, graph.results)
        self.results_on_client = [i for i, ref in enumerate(graph.results) if ref in self._held]

    async def __call__(self, inputs: Sequence[Value], sides: Sides) -> list[Value]:
        if len(inputs) != len(self._graph.args):
            raise invalid(f"the function takes {len(self._graph.args)} inputs, but is given {len(inputs)}")
        values = {Ref(arg.name): value for arg, value in zip(self._graph.args, inputs)}
        for node, outputs, step in self._steps:
            given = [values[ref] for ref in node.inputs]
            try:
                if isinstance(step, Executable):
                    made = await sides.call(step, given)
                elif isinstance(step, ClientOp):
                    made = await sides.call_client(step, given)
                else:
                    made = await _control_flow(node, step, given, sides)
            except Error as error:
                raise node.origin.blame(error) from None
            values.update(zip(outputs, made))
        return [values[ref] for ref in self._graph.results]

    def _needs_client(self, node: Node) -> bool:
        inner = itertools.chain([node], *(body.walk() for body in node.bodies))
        return not self._held.isdisjoint(node.inputs) or any(is_client_op(own.op) for own in inner)

    def _add_call(self, nodes: Sequence[Node], next_inputs: Sequence[Ref]) -> None:
        """Adds a call for some nodes, with the constants that they or the step after them use."""
        own = {node.name for node in nodes}
        used = dict.fromkeys(ref.name for ref in (*next_inputs, *(ref for n in nodes for ref in n.inputs)))
        constants = [self._constants[name] for name in used if name in self._constants]
        members = [*constants, *(replace(n, after=tuple(filter(own.__contains__, n.after))) for n in nodes)]
        if not members:
            return
        others = (node for node in self._graph.nodes if node.name not in own)
        wanted = {ref for node in others for ref in node.inputs if ref.name in own}
        wanted.update(next_inputs, (ref for ref in self._graph.results if ref.name in own))
        call, outputs = group("", ops.STAGE, members, wanted, self._graph.dtypes(), {})
        body = replace(call.bodies[0], effects=tuple(node.name for node in nodes))
        self._steps.append((call, outputs, self._make(body).expect_steady_shapes()))

    def _add_client_step(self, node: Node) -> None:
        operands = node.inputs[node.op == ops.CASE :]
        held = [position for position, ref in enumerate(operands) if ref in self._held]
        step: ClientOp | list[Alternation]
        if node.bodies:
            step = [Alternation(body, held, self._make) for body in node.bodies]
            held = step[0].results_on_client
        elif node.op == "Identity":
            step = []
        elif node.op in ops.INTERNAL:
            cause = "a recursive function cannot use a dataset, a file or a resource of the client's"
            raise node.origin.blame(unimplemented(cause))
        else:
            declared = signatures.signature(node.op).attr
            encoded = {attr.name: attrs.encode(node.attrs[attr.name], attr.type) for attr in declared}
            is_opaque = any(dtype in (dtypes.RESOURCE, dtypes.VARIANT) for dtype in node.dtypes)
            step = ClientOp(node.op, encoded, is_opaque and not node.op.endswith("AsOptional"))
            held = list(range(len(node.dtypes))) if step.keeps_outputs else []
        self._held.update(node.outputs[position] for position in held)
        self._steps.append((node, node.outputs, step))


async def _control_flow(
    node: Node, bodies: Sequence[Alternation], values: list[Value], sides: Sides
) -> list[Value]:
    if node.op == ops.WHILE:
        while await sides.fetch(values[0]):
            values = await bodies[0](values, sides)
            await asyncio.sleep(0)  # a step need not wait for anything else
        return values
    if node.op == ops.CASE:
        index = int(await sides.fetch(values[0]))
        return await bodies[index if 0 <= index < len(bodies) else -1](values[1:], sides)
    return await bodies[0](values, sides) if bodies else values
