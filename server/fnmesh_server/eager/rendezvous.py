"""The table in which a value that was sent waits for its receiver, or a receiver for its value."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fnmesh_protos.errors import invalid
from fnmesh_protos.murmur import MASK64
from fnmesh_protos.tf.graph_pb2 import AttrValue
from fnmesh_server.eager.values import Value


class Edge(NamedTuple):
    """The two ends of a Send and its Recv."""

    source: str
    incarnation: int  # of the source device
    destination: str
    name: str

    @classmethod
    def of(cls, attrs: Mapping[str, AttrValue]) -> "Edge":
        source, destination, name = (
            attrs.get(name, AttrValue()).s.decode(errors="replace")
            for name in ("send_device", "recv_device", "tensor_name")
        )
        return cls(source, attrs.get("send_device_incarnation", AttrValue()).i & MASK64, destination, name)

    def key(self, frame: int = 0, iteration: int = 0) -> str:
        """Returns the name of the value that crosses in one iteration of one run of a loop."""
        return f"{self.source};{self.incarnation:016x};{self.destination};{self.name};{frame}:{iteration}"


def incarnation_in(key: str) -> int:
    try:
        return int(key.split(";")[1], 16)
    except (IndexError, ValueError):
        raise invalid(f"{key[:200]!r} is not a rendezvous key") from None


class Sent(NamedTuple):
    value: Value | None  # None comes from a branch that was not taken
    dtype: int = 0  # as the client declared it, since a quantized tensor is held as plain integers


class Rendezvous:
    def __init__(self) -> None:
        self._steps: dict[int, dict[str, asyncio.Future[Sent]]] = defaultdict(dict)

    def send(self, step: int, key: str, sent: Sent) -> None:
        slot = self._slot(step, key)
        if slot.done() and not slot.cancelled():
            raise invalid(f"a tensor is sent twice as {key!r}")
        if not slot.cancelled():
            slot.set_result(sent)

    async def receive(self, step: int, key: str) -> Sent:
        try:
            return await self._slot(step, key)
        finally:
            self._steps[step].pop(key, None)
            if not self._steps[step]:
                del self._steps[step]

    def clean_up(self, step: int) -> None:
        """Drops what was sent in a step and never received."""
        slots = self._steps.pop(step, {})
        if awaited := {key: slot for key, slot in slots.items() if not slot.done()}:
            self._steps[step] = awaited

    def _slot(self, step: int, key: str) -> "asyncio.Future[Sent]":
        slots = self._steps[step]
        if key not in slots:
            slots[key] = asyncio.get_running_loop().create_future()
        return slots[key]
