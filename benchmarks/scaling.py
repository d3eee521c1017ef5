"""What ten times the nodes, the variables or the bytes costs, in time and in the servers' peak memory.

Usage: python benchmarks/scaling.py
"""

import re
import time
from pathlib import Path

import numpy as np
import psutil

import fnmesh
from fnmesh_protos.tf.graph_pb2 import FunctionDef
from fnmesh_protos.tf.tensor_pb2 import DT_FLOAT

ONE = np.float32(1)


def chain(count):
    """Negations that change worker every 100 nodes."""
    definition = FunctionDef(ret={"y": f"n{count - 1}:y:0"})
    definition.signature.name = "chain"
    definition.signature.input_arg.add(name="x", type=DT_FLOAT)
    definition.signature.output_arg.add(name="y", type=DT_FLOAT)
    for i in range(count):
        source, device = f"n{i - 1}:y:0" if i else "x", f"/task:{i // 100 % 2}"
        node = definition.node_def.add(name=f"n{i}", op="Neg", input=[source], device=device)
        node.attr["T"].type = DT_FLOAT
    return definition


def nodes(mesh, count):
    definition = chain(count)
    yield None
    function = mesh.register(definition)
    yield "register"
    assert function(ONE) == [1]
    yield "plan, compile and call"
    function(ONE)
    yield "call again"


def variables(mesh, count):
    def increment(*each):
        for variable in each:
            variable.assign_add(ONE)

    yield None
    made = [mesh.variable(f"v{i}", np.float32(0), f"/task:{i % 2}") for i in range(count)]
    yield "create"
    function = mesh.register(fnmesh.trace(increment).build(*made).library)
    function(*made)
    yield "trace, plan, compile and call"
    function(*made)
    yield "call again"
    assert made[-1].read() == 2


def megabytes(mesh, count):
    def across(variable):
        with fnmesh.device("/task:0"):
            return fnmesh.op.Max(variable.read(), 0)

    value = np.ones(count << 18, np.float32)
    yield None
    variable = mesh.variable("v", value, "/task:1")
    yield "create"
    assert fnmesh.trace(across)(variable) == 1
    yield "send to another worker"
    variable.read()
    yield "read"


def peak_bytes():
    """Of the coordinator and the workers together."""
    statuses = (Path(f"/proc/{child.pid}/status").read_text() for child in psutil.Process().children(True))
    return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 for status in statuses)


def measure(steps, count):
    """The seconds of each step, and how much the peak memory grew, on a new mesh."""
    with fnmesh.local(workers=2, compile_cache="") as mesh:
        before, figures, began = peak_bytes(), {}, 0
        for step in steps(mesh, count):
            if step:
                figures[f"{step}, s"] = time.perf_counter() - began
            began = time.perf_counter()
        return figures | {"peak memory, MB": (peak_bytes() - before) / 1e6}


def main():
    for steps, count in ((nodes, 10_000), (variables, 500), (megabytes, 100)):
        small, large = measure(steps, count), measure(steps, 10 * count)
        print(f"\n{steps.__name__:40}{count:>10,}{10 * count:>10,}{'ratio':>8}")
        for name in small:
            print(f"  {name:38}{small[name]:10.3f}{large[name]:10.3f}{large[name] / small[name]:8.1f}")


if __name__ == "__main__":
    main()
