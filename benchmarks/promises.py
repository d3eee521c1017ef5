"""Measures the promises that are about time: planning a long chain, stopping a loop, and noticing a death.

Usage: python benchmarks/promises.py
"""

import time

import numpy as np
import psutil

import fnmesh
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.tf.tensor_pb2 import DT_FLOAT


def chain(count):
    """Negations that change worker every 1,000 nodes."""
    definition = FunctionDef(ret={"y": f"n{count - 1}:y:0"})
    definition.signature.name = f"chain_{count}"
    definition.signature.input_arg.add(name="x", type=DT_FLOAT)
    definition.signature.output_arg.add(name="y", type=DT_FLOAT)
    for i in range(count):
        source, device = f"n{i - 1}:y:0" if i else "x", f"/task:{i // 1000 % 2}"
        definition.node_def.add(name=f"n{i}", op="Neg", input=[source], device=device).attr[
            "T"
        ].type = DT_FLOAT
    return definition


@fnmesh.trace
def spin(x):
    with fnmesh.device("/task:1"):
        return fnmesh.while_loop(lambda x: x < 2, lambda x: (fnmesh.op.Sin(x),), (x,))


def main():
    with fnmesh.local(workers=2) as mesh:
        for count in (10_000, 100_000):
            definition, began = chain(count), time.perf_counter()
            mesh.register(definition).explain()
            print(f"registering and planning {count:,} nodes: {time.perf_counter() - began:.1f} s")

        worker, x = psutil.Process(mesh.workers()[1].pid), np.float32(1)
        endless = mesh.register(spin.build(x).library)
        running = endless.submit(x)
        time.sleep(2)
        began = time.perf_counter()
        running.cancel()
        while worker.cpu_percent(0.05) > 25:
            pass
        print(f"from cancel() until the worker has left a compiled loop: {time.perf_counter() - began:.2f} s")

        running = endless.submit(x)
        time.sleep(0.5)
        began = time.perf_counter()
        worker.kill()
        error = running.exception()
        print(f"from killing {error.worker} until its error: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
