"""A component function as messages, for its trip to a worker."""

import functools
from collections.abc import Sequence

from fnmesh_graph import attrs, ops, signatures  # noqa: F401 (ops declares the passes' signatures)
from fnmesh_graph.graph import Arg, Graph, Node, Origin, Ref, Variation
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.v1 import link_pb2

_encode_shape = functools.lru_cache(1024)(tensors.shape_to_proto)


def encode(graph: Graph) -> list[link_pb2.Graph]:
    """Returns the graph's bodies and then itself.

    Protobuf limits how deeply messages nest, so the list is flat.
    """
    encoded: list[link_pb2.Graph] = []

    def add(graph: Graph) -> int:
        message = link_pb2.Graph(args=map(_encode_arg, graph.args))
        numbers = {ref: number for number, ref in enumerate(graph.dtypes())}
        for node in graph.nodes:
            message.nodes.add(
                name=node.name,
                op=node.op,
                inputs=[numbers[ref] for ref in node.inputs],
                dtypes=map(dtypes.to_enum, node.dtypes),
                attrs={
                    attr.name: attrs.encode(node.attrs[attr.name], attr.type)
                    for attr in signatures.signature(node.op).attr
                },
                after=node.after,
                bodies=[add(body) for body in node.bodies],
                function=node.origin.function,
                node=node.origin.node,
                must_compile=node.must_compile,
                shapes=map(_encode_shape, node.shapes),
                varying=node.varying,
            )
        message.results.extend(numbers[ref] for ref in graph.results)
        encoded.append(message)
        return len(encoded) - 1

    add(graph)
    return encoded


def decode(messages: Sequence[link_pb2.Graph]) -> Graph:
    graphs: list[Graph] = []
    for message in messages:
        args = tuple(_decode_arg(f"input:{i}", arg) for i, arg in enumerate(message.args))
        refs = [Ref(arg.name) for arg in args]
        nodes = []
        for node in message.nodes:
            declared = signatures.signature(node.op).attr
            nodes.append(
                Node(
                    name=node.name,
                    op=node.op,
                    inputs=tuple(refs[number] for number in node.inputs),
                    dtypes=tuple(map(dtypes.from_enum, node.dtypes)),
                    attrs={attr.name: attrs.decode(node.attrs[attr.name], attr.type) for attr in declared},
                    after=tuple(node.after),
                    bodies=tuple(graphs[position] for position in node.bodies),
                    origin=Origin(node.function, node.node),
                    must_compile=node.must_compile,
                    shapes=tuple(map(tensors.shape_from_proto, node.shapes)),
                    varying=Variation(node.varying),
                )
            )
            refs += nodes[-1].outputs
        graphs.append(Graph(args, tuple(nodes), tuple(refs[number] for number in message.results)))
    return graphs[-1]


def _encode_arg(arg: Arg) -> link_pb2.Graph.Arg:
    return link_pb2.Graph.Arg(
        dtype=dtypes.to_enum(arg.dtype),
        shape=_encode_shape(arg.shape),
        resizes=arg.resizes,
        is_constant=arg.is_constant,
        may_pack=arg.may_pack,
    )


def _decode_arg(name: str, message: link_pb2.Graph.Arg) -> Arg:
    dtype, shape = dtypes.from_enum(message.dtype), tensors.shape_from_proto(message.shape)
    return Arg(
        name,
        dtype,
        shape,
        resizes=message.resizes,
        is_constant=message.is_constant,
        may_pack=message.may_pack,
    )
