"""One function across two workers, with no TensorFlow: `python examples/two_workers.py`."""

import numpy as np

import fnmesh


@fnmesh.trace
def step(x, total):
    with fnmesh.device("/task:1"):
        total.assign_add(x)
        doubled = total * 2.0
    with fnmesh.device("/task:0"):
        return fnmesh.op.Tanh(doubled)


if __name__ == "__main__":
    with fnmesh.local(workers=2) as mesh:
        total = mesh.variable("total", np.float32(0), device="/task:1")
        for _ in range(3):
            result = step(0.25, total)
            print(f"total {total.read():.2f}, result {result:.4f}")
