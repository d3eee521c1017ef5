"""Where a function's nodes run, what travels between them, and which engines run them."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fnmesh_graph.pictures.labels import short_device as short_device
from fnmesh_protos.v1 import mesh_pb2

if TYPE_CHECKING:
    from rich.console import Group


class PlannedNode(NamedTuple):
    name: str
    op: str
    device: str  # empty for a loop or a branch that spans devices
    reason: str
    inputs: tuple[str, ...]
    # For each input. A count of bytes is None if it depends on values, or on shapes that were not given.
    input_bytes: tuple[int | None, ...] = ()
    input_outputs: tuple[int, ...] = ()  # which output of its node each input is


class Transfer(NamedTuple):
    tensor: str
    source: str
    destination: str
    bytes: int | None = None


class Piece(NamedTuple):
    """Nodes of one device that one engine runs together."""

    device: str
    engine: str  # "NumPy", "XLA" or "ONNX Runtime"
    reason: str
    nodes: tuple[str, ...]  # a loop or a branch stands for all that it holds


@dataclass(frozen=True, repr=False)
class Plan:
    """Prints as a table, and shows as a picture in a notebook. Both group a large plan's nodes by scope."""

    function: str
    nodes: tuple[PlannedNode, ...]
    transfers: tuple[Transfer, ...]
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def from_proto(cls, plan: mesh_pb2.Plan) -> "Plan":
        nodes = (
            PlannedNode(
                node.name,
                node.op,
                node.device,
                node.reason,
                tuple(node.inputs),
                tuple(map(_from_wire, node.input_bytes)) or (None,) * len(node.inputs),
                tuple(node.input_outputs) or (0,) * len(node.inputs),
            )
            for node in plan.nodes
        )
        transfers = (
            Transfer(item.tensor, item.source, item.destination, _from_wire(item.bytes))
            for item in plan.transfers
        )
        pieces = (Piece(item.device, item.engine, item.reason, tuple(item.nodes)) for item in plan.pieces)
        return cls(plan.function, tuple(nodes), tuple(transfers), tuple(pieces))

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns the plan as an SVG picture, which is also written to `path` if there is one."""
        from fnmesh_graph.pictures import svg

        picture = svg.draw(self._to_proto())
        if path is not None:
            Path(path).write_text(picture, "utf-8")
        return picture

    def _repr_svg_(self) -> str:
        return self.draw()

    def __rich__(self) -> "Group":
        from fnmesh.reports import plan_tables

        return plan_tables.tables(self._to_proto())

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=400, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _to_proto(self) -> mesh_pb2.Plan:
        plan = mesh_pb2.Plan(function=self.function)
        for node in self.nodes:
            plan.nodes.add(**{**node._asdict(), "input_bytes": map(_to_wire, node.input_bytes)})
        for transfer in self.transfers:
            plan.transfers.add(**{**transfer._asdict(), "bytes": _to_wire(transfer.bytes)})
        for piece in self.pieces:
            plan.pieces.add(**piece._asdict())
        return plan


def _from_wire(size: int) -> int | None:
    return None if size < 0 else size


def _to_wire(size: int | None) -> int:
    return -1 if size is None else size
