"""Replays requests of changing shapes against fnmesh and against TensorFlow, and checks that they agree.

    python -m benchmarks.traffic [MODEL ...] [--runs N]

TensorFlow runs the SavedModel in this process. fnmesh is a new `fnmesh serve` with one worker and an empty
cache, which gets each request by Predict over TCP. The two take turns, ten requests at a time.
`make traffic` first exports the pretrained models to build/pretrained.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

import fnmesh
from benchmarks.traffic import synthetic
from benchmarks.turns import spread

PRETRAINED = ("minilm", "distilbert", "resnet50")
REQUESTS, TURN = 200, 10


def prepared(name, scratch):
    """A model's folder and its requests, of which the first belongs to its load."""
    if name in synthetic.MODELS:
        return scratch / name, synthetic.export(name, scratch / name, REQUESTS + 1)
    folder, requests = Path("build/pretrained", name).absolute(), defaultdict(dict)
    for key, array in np.load(folder / "requests.npz").items():
        number, _, input_name = key.partition("/")
        requests[number][input_name] = array
    return folder / "model", list(requests.values())


@contextlib.contextmanager
def new_server():
    command = [Path(sys.executable).with_name("fnmesh"), "serve", "--workers=1", "--listen=127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "XDG_CACHE_HOME": cache}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                yield next(line.split()[-1] for line in server.stdout if "listening on" in line)
            finally:
                server.terminate()


class OnTensorFlow:
    def load(self, folder):
        self._model = tf.saved_model.load(folder)

    def pack(self, request):
        return {name: tf.constant(array) for name, array in request.items()}

    def answer(self, packed):
        return self._model.signatures["serving_default"](**packed)["output"].numpy()


class OnFnmesh:
    def __init__(self, mesh, channel):
        self._mesh, self._stub = mesh, PredictionServiceStub(channel)

    def load(self, folder):
        self._mesh.load(folder, name="model")

    def pack(self, request):
        inputs = {name: tf.make_tensor_proto(array) for name, array in request.items()}
        return PredictRequest(model_spec={"name": "model"}, inputs=inputs)

    def answer(self, packed):
        return self._stub.Predict(packed).outputs["output"]


def timed(function, *args):
    began = time.perf_counter()
    return function(*args), time.perf_counter() - began


def first_answer_of_new_tensorflow(folder, request):
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **request)
        command = [sys.executable, "-m", "benchmarks.traffic.first_answer", folder, file.name]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def run(folder, requests):
    """For TensorFlow and fnmesh: the mean and 99th percentile in ms, and the seconds to the first answer.

    Those are given twice: for a TensorFlow that is as new as the server, and for this process's.
    """
    afresh = first_answer_of_new_tensorflow(folder, requests[0])
    with new_server() as address, fnmesh.connect(address) as mesh, grpc.insecure_channel(address) as channel:
        systems = OnTensorFlow(), OnFnmesh(mesh, channel)
        starts = [timed(s.load, folder)[1] + timed(s.answer, s.pack(requests[0]))[1] for s in systems]
        seconds = [], []
        for first in range(1, len(requests), TURN):
            answers = [], []
            for system, own_answers, own_seconds in zip(systems, answers, seconds):
                for packed in [*map(system.pack, requests[first : first + TURN])]:
                    answer, taken = timed(system.answer, packed)
                    own_answers.append(answer)
                    own_seconds.append(taken)
            for wanted, given in zip(*answers):
                np.testing.assert_allclose(tf.make_ndarray(given), wanted, atol=1e-3 * abs(wanted).max())
    return [
        [1e3 * np.mean(own), 1e3 * np.percentile(own, 99), *firsts]
        for own, *firsts in zip(seconds, (afresh, starts[1]), starts)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=[*PRETRAINED, *synthetic.MODELS])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - {*PRETRAINED, *synthetic.MODELS}:
        parser.error(f"no model is named {unknown.pop()!r}; choose from {parser.get_default('names')}")
    columns = [
        "Shapes",
        "Mean, ms",
        "99th percentile, ms",
        "Load and first answer, s",
        "The same, TensorFlow warm",
    ]
    print(f"| TensorFlow / fnmesh, ratio | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    speedups = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            folder, requests = prepared(name, Path(scratch))
            runs = np.array([run(folder, requests) for _ in range(options.runs)])
        ratios = (runs[:, 0] / runs[:, 1]).T
        cells = [f"{a:.3g} / {b:.3g}, {spread(r)}" for a, b, r in zip(*np.median(runs, axis=0), ratios)]
        shapes = {tuple(array.shape for array in request.values()) for request in requests[1:]}
        print(f"| {name} | {len(shapes)} | {' | '.join(cells)} |", flush=True)
        speedups.append(np.median(ratios[0]))
    print(f"\nThe geometric mean of the ratios of the means is {statistics.geometric_mean(speedups):.2f}.")


main()
