"""Times the first call of long chains of ops on each engine, and another model's calls during a load.

Usage: python -m benchmarks.preparing
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import fnmesh
from benchmarks.traffic import synthetic

RUNS = 3
LENGTHS = (1000, 10_000)
SHAPES = {"XLA": [64], "ONNX Runtime": [None]}
LOADER = "import sys, fnmesh; mesh = fnmesh.connect(sys.argv[1]); print(flush=True); mesh.load(sys.argv[2])"


def timed(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - began


def first_call(length, shape):
    def chain(x):
        for _ in range(length // 2):
            x = tf.tanh(x) + 0.1
        return x

    definition = tf.function(chain).get_concrete_function(tf.TensorSpec(shape)).function_def
    seconds = []
    for _ in range(RUNS):
        with fnmesh.local(workers=1, compile_cache="") as mesh:
            seconds.append(timed(mesh.register(definition), np.ones(64, np.float32)))
    return statistics.median(seconds)


def latencies(folder, request):
    """The median and the 99th percentile in ms of a tagger's calls, alone and while ResNet50 loads."""

    def sample(goes_on):
        seconds = []
        while goes_on():
            seconds.append(timed(serve, **request))
            time.sleep(0.005)
        return 1e3 * np.percentile(seconds, [50, 99])

    with fnmesh.local(workers=1) as mesh:
        serve, end = mesh.load(folder / "tagger").signatures["serving_default"], time.monotonic() + 2
        alone = sample(lambda: time.monotonic() < end)
        command = [sys.executable, "-c", LOADER, mesh.address, folder / "resnet"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as loader:
            loader.stdout.readline()
            return alone, sample(lambda: loader.poll() is None)


def main():
    for engine, shape in SHAPES.items():
        times = [f"{length:,} ops in {first_call(length, shape):.2f} s" for length in LENGTHS]
        print(f"{engine}: {', '.join(times)}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (request,) = synthetic.export("tagger", folder / "tagger", 1)
        synthetic.export("resnet", folder / "resnet", 0)
        figures = np.median([latencies(folder, request) for _ in range(RUNS)], axis=0)
    for when, (median, tail) in zip(("alone", "during a load"), figures):
        print(f"{when}: median {median:.1f} ms, 99th percentile {tail:.1f} ms")


if __name__ == "__main__":
    main()
