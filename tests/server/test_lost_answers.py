"""A call whose answer is lost with its connection does not run again behind the later calls of its thread."""

import numpy as np

import fnmesh
from fnmesh import op
from tests.faults.proxy import Proxy
from tests.server.functions import register
from tests.server.support import eventually, refused


def test_a_large_read_and_a_failure_stay_ahead_of_a_write(server, mesh):
    values, index = mesh.variable("values", np.zeros(1 << 16, np.int32)), mesh.variable("index", np.int32(7))

    def write(values, index):
        values.assign(values.read() + 1)
        index.assign(np.int32(0))

    read = register(mesh, lambda values: values.read(), values)
    look_up = register(mesh, lambda index: op.GatherV2(np.int32([5]), index.read(), 0), index)
    write = register(mesh, write, values, index)
    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address, namespace=mesh.namespace) as client:
        client.call(read, values)
        with proxy.holding("answer", read.name.encode()):
            calls = (
                client.submit(read, values),
                client.submit(look_up, index),
                client.submit(write, values, index),
            )
            eventually(lambda: index.read() == 0)
            proxy.cut()
        assert not calls[0].result()[0].any()
        with refused("INVALID_ARGUMENT"):
            calls[1].result()
        assert calls[2].result() == [] and (values.read() == 1).all()
