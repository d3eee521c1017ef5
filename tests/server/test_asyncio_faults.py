"""The asyncio client keeps the promises when its connection breaks, or is refused."""

import asyncio

import fnmesh
from tests.faults.proxy import Proxy
from tests.server.functions import move_through_gate, register
from tests.server.support import Server, free_port, refused


def test_a_call_goes_on_across_a_broken_connection(server, mesh, accounts, gate):
    name = register(mesh, move_through_gate, accounts.a, accounts.b, b"").name

    async def call(proxy):
        async with fnmesh.aio.connect(proxy.address, namespace=mesh.namespace) as client:
            running = client.submit(name, accounts.a, accounts.b, gate.path)
            await asyncio.to_thread(gate.await_arrivals)
            proxy.cut()
            assert len(await client.workers()) == 2
            gate.open()
            return await running

    with Proxy(server.port) as proxy:
        assert asyncio.run(call(proxy)) == [1]
    assert accounts.read() == (99, 1)


def test_a_wrong_address_or_token_is_explained():
    async def connect(address, **options):
        async with fnmesh.aio.connect(address, **options) as client:
            return await client.run_op("Neg", 1)

    with refused("UNAVAILABLE", "nothing listens there"):
        asyncio.run(connect(f"127.0.0.1:{free_port()}"))
    with Server(workers=1, token="secret") as server:
        with refused("UNAUTHENTICATED", "the token is wrong"):
            asyncio.run(connect(server.address, token="guess"))
        assert asyncio.run(connect(server.address, token="secret")) == [-1]
