"""A worker process whose coordinator is the test."""

import asyncio
import contextlib
import os
import subprocess

import numpy as np

from fnmesh_graph import ops, portable
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.plugins import make_node
from fnmesh_protos.settings import SECRET_VARIABLE, WorkerSettings
from fnmesh_protos.transport import link
from fnmesh_protos.v1.link_pb2 import Message

NAME = "/job:worker/replica:0/task:0"
DEVICE = f"{NAME}/device:CPU:0"
FLOAT = np.dtype(np.float32)


class Lone:
    def __init__(self):
        self.heard = []
        self._arrived = asyncio.Event()

    def on_message(self, link, message, values):
        if message.HasField("join"):
            self._link = link
        self.heard.append((message, values))
        self._arrived.set()

    def on_close(self, link):
        pass

    def send(self, *values, **content):
        self._link.send(Message(**content), values)

    async def hear(self, kind):
        """Takes the first message of a kind, and gives its content and its values."""
        async with asyncio.timeout(60):
            while not (found := [i for i, (message, _) in enumerate(self.heard) if message.HasField(kind)]):
                self._arrived.clear()
                await self._arrived.wait()
        message, values = self.heard.pop(found[0])
        return getattr(message, kind), values

    async def counters(self):
        self.heard = [item for item in self.heard if not item[0].HasField("heartbeat")]
        return (await self.hear("heartbeat"))[0]

    def install(self, plan, *, send_to=None):
        """A function that multiplies a matrix by itself, and may also send the product to a device."""
        product = make_node("product", "MatMul", Ref("x"), Ref("x"), T=FLOAT)
        args = (Arg("x", FLOAT),)
        body = Graph(args, (product,), product.outputs)
        nodes = [Node("stage", ops.STAGE, (Ref("x"),), (FLOAT,), bodies=(body,))]
        if send_to:
            nodes.append(Node("send", ops.SEND, nodes[0].outputs, attrs={"channel": 0, "peer": send_to}))
        graphs = portable.encode(Graph(args, tuple(nodes), nodes[0].outputs))
        component = {"device": DEVICE, "graphs": graphs, "args": [0], "results": [0]}
        self.send(install={"plan": plan, "components": [component]})

    async def ended(self):
        """The exit status, and all that the worker logged."""
        _, logged = await asyncio.wait_for(self.process.communicate(), 60)
        return self.process.returncode, logged.decode()


@contextlib.asynccontextmanager
async def lone_worker(environment=None, **settings):
    lone, secret = Lone(), os.urandom(16)
    server, lone.address = await link.listen("127.0.0.1:0", lone, link.Security(secret))
    command = WorkerSettings(coordinator=lone.address, name=NAME, **settings).command()
    inherited = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    lone.process = await asyncio.create_subprocess_exec(
        *command,
        env={**inherited, **(environment or {}), SECRET_VARIABLE: secret.hex()},
        stderr=subprocess.PIPE,
    )
    try:
        yield lone
    finally:
        server.close()
        if lone.process.returncode is None:
            lone.process.kill()
        await lone.process.wait()
