"""What every handle has: its owner, and through that a transport."""

from typing import Any

from fnmesh.transport.base import Transport


class Handle:
    def __init__(self, mesh: Any) -> None:
        """`mesh` is a blocking or an asyncio Mesh. The handle's methods block or are awaited to match."""
        self.mesh = self._owner = mesh
        self.is_async: bool = mesh.is_async

    @property
    def _transport(self) -> Transport:
        transport: Transport = self._owner.transport
        return transport
