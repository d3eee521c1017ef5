"""Reads and makes the nodes of a written ONNX graph."""

from collections.abc import MutableSequence

from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.onnx import runtime


def make_node(op: str, source: str, result: str, **attrs: list[int]) -> pb.Node:
    attributes = [
        pb.Attribute(name=name, type=pb.Attribute.INTS, ints=items) for name, items in attrs.items()
    ]
    return pb.Node(op_type=op, input=[source], output=[result], attribute=attributes)


def add_vector(graph: pb.Graph, name: str, vector: Tensor) -> None:
    data_type = runtime.type_number(vector.dtype)
    graph.initializer.add(name=name, dims=vector.shape, data_type=data_type, raw_data=vector.tobytes())


def ints(node: pb.Node, name: str) -> MutableSequence[int]:
    return next((attribute.ints for attribute in node.attribute if attribute.name == name), [])
