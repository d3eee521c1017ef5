"""Calls a masked sum with 2,000 different input lengths, and prints the time and the workers' growth.

Usage: python benchmarks/varying_shapes.py
"""

import time

import numpy as np
import psutil
import tensorflow as tf

import fnmesh

LENGTHS = range(1, 2001)


@tf.function(input_signature=[tf.TensorSpec([None])])
def masked_sum(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.boolean_mask(x, x > 0))


def resident_bytes(mesh: fnmesh.Mesh) -> int:
    return sum(psutil.Process(worker.pid).memory_info().rss for worker in mesh.workers())


def main() -> None:
    values = np.random.default_rng(0).standard_normal(max(LENGTHS), np.float32)
    with fnmesh.local(workers=2) as mesh:
        function = mesh.register(masked_sum.get_concrete_function().function_def)
        before, began = resident_bytes(mesh), time.perf_counter()
        sums = [function(values[:length])[0] for length in LENGTHS]
        seconds, growth = time.perf_counter() - began, resident_bytes(mesh) - before
    np.testing.assert_allclose(sums, np.cumsum(values.clip(0), dtype=np.float64), rtol=1e-5)
    print(f"{len(LENGTHS)} lengths in {seconds:.1f} s; the workers grew by {growth / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
