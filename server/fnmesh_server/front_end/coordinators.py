"""A front end's channels to its coordinators, of which it uses the one that leads."""

import asyncio
import contextlib
from typing import Any

import grpc

from fnmesh_protos.settings import FrontEndSettings
from fnmesh_protos.transport import leaders, link, rpc


class Coordinators:
    def __init__(self, settings: FrontEndSettings) -> None:
        addresses = leaders.split(settings.coordinator)
        self.are_several = len(addresses) > 1
        self.switched = asyncio.Event()  # it is set, and replaced, when another leads
        self._is_local = settings.coordinator.startswith("unix:")
        tls = None if self._is_local else settings.tls
        self._channels = {address: rpc.open_channel(address, tls, grpc.aio) for address in addresses}
        self._choice = leaders.Choice(addresses)
        self._watches = [asyncio.create_task(self._watch(own)) for own in addresses if self.are_several]

    @property
    def channel(self) -> Any:
        return self._channels[self._choice.address]

    @property
    def host(self) -> str:
        return "127.0.0.1" if self._is_local else link.split_address(self._choice.address)[0]

    async def _watch(self, address: str) -> None:
        while True:
            with contextlib.suppress(grpc.RpcError):
                async for response in leaders.watch(self._channels[address]):
                    self._report(address, response)
            self._report(address, None)
            await asyncio.sleep(leaders.RETRY_SECONDS)

    def _report(self, address: str, response: bytes | None) -> None:
        if self._choice.report(address, response):
            self.switched.set()
            self.switched = asyncio.Event()
