"""Reads and makes the nodes of a written ONNX graph."""

from collections.abc import MutableSequence

from fnmesh_protos.onnx import model_pb2 as pb


def make_node(op: str, source: str, result: str, **attrs: list[int]) -> pb.Node:
    attributes = [
        pb.Attribute(name=name, type=pb.Attribute.INTS, ints=items) for name, items in attrs.items()
    ]
    return pb.Node(op_type=op, input=[source], output=[result], attribute=attributes)


def ints(node: pb.Node, name: str) -> MutableSequence[int]:
    return next((attribute.ints for attribute in node.attribute if attribute.name == name), [])
