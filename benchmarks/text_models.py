"""Times SavedModels that take a vector of strings, on a mesh and in TensorFlow with tensorflow-text.

Usage: python -m benchmarks.text_models FOLDER ...

It needs `make build/tf221/ready build/text-corpus/ready`. `tests/models/text_exports.py` exports such models.
"""

import json
import statistics
import subprocess
import sys
import time

import numpy as np

from tests import tf221
from tests.kernels.tokenizers import texts

BATCH_SIZES = (1, 32)
CALLS = 15


def median_milliseconds(call):
    """Every call gets lines that no other has had, so a cache helps only as it would in service."""
    lines, medians = iter(texts.real_lines(per_language=32)[::4]), []
    for size in BATCH_SIZES:
        seconds = []
        for _ in range(CALLS):
            batch = np.array([next(lines) for _ in range(size)], object)
            began = time.perf_counter()
            call(batch)
            seconds.append(time.perf_counter() - began)
        medians.append(round(1000 * statistics.median(seconds), 1))
    return medians


def in_tensorflow(folder):
    import tensorflow as tf
    import tensorflow_text  # noqa: F401 (registers its ops)

    model = tf.saved_model.load(folder)
    serve = model.signatures["serving_default"]
    (name,) = serve.structured_input_signature[1]
    return median_milliseconds(lambda batch: serve(**{name: tf.constant(batch, tf.string)}))


def on_mesh(mesh, folder):
    serve = mesh.load(folder).signatures["serving_default"]
    (name,) = serve.inputs
    return median_milliseconds(lambda batch: serve({name: batch}))


def main(folders):
    import fnmesh

    command = [tf221.PYTHON, "-m", "benchmarks.text_models", "--in-tensorflow", *folders]
    theirs = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    print(f"milliseconds for batches of {BATCH_SIZES}")
    with fnmesh.local(workers=1) as mesh:
        for folder, times in zip(folders, theirs):
            print(f"{folder}: fnmesh {on_mesh(mesh, folder)}, TensorFlow {times}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-tensorflow"]:
        print(json.dumps([in_tensorflow(folder) for folder in sys.argv[2:]]))
    else:
        main(sys.argv[1:])
