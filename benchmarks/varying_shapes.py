"""Sends a transformer 2,000 requests of distinct shapes, and prints the worker's memory along the way.

Usage: python -m benchmarks.varying_shapes
"""

import itertools
import tempfile

import numpy as np
import psutil

import fnmesh
from benchmarks.traffic import synthetic

SHAPES = list(itertools.product(range(1, 17), range(4, 129)))
REPORT_EVERY = 250


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, fnmesh.local(workers=1) as mesh:
        synthetic.export("encoder", folder, 0)
        serve = mesh.load(folder, name="encoder").signatures["serving_default"]
        worker = psutil.Process(mesh.workers()[0].pid)
        for count, shape in enumerate(rng.permutation(SHAPES), 1):
            serve(ids=rng.integers(1, synthetic.WORDS, shape, np.int32))
            if count % REPORT_EVERY == 0:
                print(f"{count:5} shapes: {worker.memory_info().rss / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
