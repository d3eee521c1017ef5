"""Times a few models on a worker's GPU and on its CPU, in turns, and checks that they agree.

    python benchmarks/gpu.py

It needs no TensorFlow. With FNMESH_VIRTUAL_GPUS=1 and CUDA_VISIBLE_DEVICES=0, it runs with no GPU.
"""

import time

import numpy as np
from turns import spread

import fnmesh
from fnmesh import op

ROUNDS, CALLS = 5, 5
RNG = np.random.default_rng(0)


def normal(*shape):
    """Scaled so that a product with it keeps the size of its other operand."""
    return (RNG.standard_normal(shape) / np.prod(shape[:-1]) ** 0.5).astype(np.float32)


def dense(x, weights):
    for _ in range(8):
        x = op.Tanh(x @ weights.read())
    return op.Mean(x * x, 1)


def convolutions(x, filters):
    for _ in range(4):
        x = op.Relu(op.Conv2D(x, filters.read(), strides=[1, 1, 1, 1], padding="SAME"))
    return op.Mean(x, [1, 2, 3])


def recurrent(ids, table, weights):
    rows, held = table.gather(ids), weights.read()

    def step(i, state):
        return i + 1, op.Tanh(state @ held + 100 * op.GatherV2(rows, i, 1))

    _, state = fnmesh.while_loop(lambda i, _: i < 64, step, (0, np.zeros((32, 256), np.float32)))
    return op.Mean(state * state, 1)


MODELS = {
    dense: (20 * normal(256, 1024), [normal(1024, 1024)]),
    convolutions: (100 * normal(8, 56, 56, 64), [normal(3, 3, 64, 64)]),
    recurrent: (RNG.integers(0, 50_000, (32, 64)), [normal(50_000, 256), normal(256, 256)]),
}


def on(mesh, kind, model):
    """Returns a call of a model on one kind of device."""
    (argument, values), device = MODELS[model], f"/device:{kind}:0"
    variables = [mesh.variable(f"{model.__name__}/{kind}/{i}", x, device) for i, x in enumerate(values)]

    @fnmesh.trace
    def placed(*args):
        with fnmesh.device(device):
            return model(*args)

    return lambda: placed(argument, *variables)


def seconds(call):
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS


def main():
    print("| A call, ms | CPU | GPU | Ratio |\n|---|--:|--:|--:|")
    with fnmesh.local(workers=1, gpus=1) as mesh:
        for model in MODELS:
            calls = [on(mesh, kind, model) for kind in ("CPU", "GPU")]
            np.testing.assert_allclose(calls[1](), calls[0](), rtol=2e-2)
            times = np.array([[*map(seconds, calls)] for _ in range(ROUNDS)])
            cpu, gpu = 1e3 * np.median(times, axis=0)
            print(f"| {model.__name__} | {cpu:.1f} | {gpu:.1f} | {spread(times[:, 0] / times[:, 1])} |")


if __name__ == "__main__":
    main()
