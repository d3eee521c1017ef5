"""Where a function's nodes run, and what travels between them."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fnmesh import pictures
from fnmesh_protos.v1 import mesh_pb2

if TYPE_CHECKING:
    from rich.console import Group


class PlannedNode(NamedTuple):
    name: str
    op: str
    device: str  # empty for a loop or a branch that spans devices
    reason: str
    inputs: tuple[str, ...]


class Transfer(NamedTuple):
    tensor: str
    source: str
    destination: str


@dataclass(frozen=True, repr=False)
class Plan:
    """Prints as a table, and shows as a picture in a notebook."""

    function: str
    nodes: tuple[PlannedNode, ...]
    transfers: tuple[Transfer, ...]

    @classmethod
    def from_proto(cls, plan: mesh_pb2.Plan) -> "Plan":
        nodes = (
            PlannedNode(node.name, node.op, node.device, node.reason, tuple(node.inputs))
            for node in plan.nodes
        )
        return cls(
            plan.function,
            tuple(nodes),
            tuple(Transfer(item.tensor, item.source, item.destination) for item in plan.transfers),
        )

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """The plan as an SVG picture, which is also written to `path` if there is one."""
        devices = sorted(
            {node.device for node in self.nodes if node.device}, key=lambda name: (len(name), name)
        )
        svg = pictures.draw(self, {device: short_device(device) for device in devices})
        if path is not None:
            Path(path).write_text(svg, "utf-8")
        return svg

    def _repr_svg_(self) -> str:
        return self.draw()

    def __rich__(self) -> "Group":
        from rich.console import Group

        from fnmesh.tables import table

        # A constant is copied to each device that uses it.
        nodes = [
            (node.name, node.op, short_device(node.device), node.reason)
            for node in self.nodes
            if node.op != "Const"
        ]
        transfers = [
            (item.tensor, short_device(item.source), short_device(item.destination))
            for item in self.transfers
        ]
        tables = [table(f"Plan of {self.function}", ["node", "op", "device", "why there"], nodes)]
        return Group(
            *tables, *([table("Transfers", ["tensor", "from", "to"], transfers)] if transfers else [])
        )

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=400, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def short_device(device: str) -> str:
    """Such as `task:1 CPU:0`."""
    return device.removeprefix("/job:worker/replica:0/").replace("/device:", " ") or "several"
