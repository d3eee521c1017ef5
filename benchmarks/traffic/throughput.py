"""Measures the requests a second of `fnmesh model-server` under 16 clients, beside TensorFlow.

    python -m benchmarks.traffic.throughput [MODEL ...] [--runs N] [--seconds S]

TensorFlow runs the SavedModel on 16 threads of this process, with no network. The servers share the cores
with this process, whose clients send requests that are encoded ahead. All take turns, and their answers must
agree.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import aiohttp
import grpc
import numpy as np
import psutil
import tensorflow as tf
import uvloop
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from benchmarks.traffic import synthetic
from benchmarks.turns import spread

CLIENTS, REQUESTS = 16, 200
BATCHING = "max_batch_size { value: 512 } num_batch_threads { value: 2 } max_enqueued_batches { value: 100 }"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def model_server(folder, *flags, is_pinned=False):
    """Yields the ports for gRPC and for REST. Pinned workers have a core each."""
    ports = free_port(), free_port()
    command = [
        Path(sys.executable).with_name("fnmesh"),
        "model-server",
        f"--model_base_path={folder}",
        *flags,
    ]
    command += [f"--port={ports[0]}", f"--rest_api_port={ports[1]}", "--log-level=error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            workers = [
                own for own in psutil.Process(server.pid).children() if "fnmesh_worker" in own.cmdline()
            ]
            for worker, core in zip(workers, os.sched_getaffinity(0)) if is_pinned else ():
                for thread in worker.threads():
                    os.sched_setaffinity(thread.id, {core})
            yield ports
        finally:
            server.terminate()


def on_tensorflow(signature, requests, seconds):
    packed = itertools.cycle([{name: tf.constant(x) for name, x in request.items()} for request in requests])
    began = time.perf_counter()

    def client(_):
        count = 0
        while time.perf_counter() < began + seconds:
            signature(**next(packed))["output"].numpy()
            count += 1
        return count

    with ThreadPoolExecutor(CLIENTS) as clients:
        return sum(clients.map(client, range(CLIENTS))) / (time.perf_counter() - began), 0


async def over_grpc(port, requests, expected, seconds):
    tensors = ({name: tf.make_tensor_proto(x) for name, x in request.items()} for request in requests)
    bodies = [
        PredictRequest(model_spec={"name": "default"}, inputs=own).SerializeToString() for own in tensors
    ]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        send = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        rate, cost, answers = await drive(send, bodies, seconds)
    for index, raw in answers.items():
        agree(tf.make_ndarray(PredictResponse.FromString(raw).outputs["output"]), expected[index])
    return rate, cost


async def over_rest(port, requests, expected, seconds):
    bodies = [
        json.dumps({"inputs": {name: x.tolist() for name, x in own.items()}}).encode() for own in requests
    ]
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as session:

        async def send(body):
            async with session.post("/v1/models/default:predict", data=body) as response:
                return await response.read()

        rate, cost, answers = await drive(send, bodies, seconds)
    for index, raw in answers.items():
        agree(json.loads(raw)["outputs"], expected[index])
    return rate, cost


async def drive(send, bodies, seconds):
    """Returns the requests a second, this process's share of one core, and each request's last answer."""
    waiting, answers = itertools.cycle(enumerate(bodies)), {}
    began, used = time.perf_counter(), time.process_time()

    async def client():
        count = 0
        while time.perf_counter() < began + seconds:
            index, body = next(waiting)
            answers[index], count = await send(body), count + 1
        return count

    total = sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))
    taken = time.perf_counter() - began
    return total / taken, (time.process_time() - used) / taken, answers


def agree(given, wanted):
    np.testing.assert_allclose(given, wanted, atol=1e-3 * abs(wanted).max())


async def measure(name, scratch, runs, seconds):
    requests = synthetic.export(name, scratch / "1", REQUESTS)
    loaded = tf.saved_model.load(scratch / "1")
    signature = loaded.signatures["serving_default"]
    expected = [signature(**request)["output"].numpy() for request in requests]
    (scratch / "batching").write_text(BATCHING)
    batching = "--enable_batching", f"--batching_parameters_file={scratch}/batching"
    single = "--tensorflow_intra_op_parallelism=1"
    with (
        model_server(scratch) as plain,
        model_server(scratch, *batching) as batched,
        model_server(scratch, single, is_pinned=True) as one,
        model_server(scratch, single, "--workers=2", is_pinned=True) as two,
    ):
        ways = {
            "gRPC": (over_grpc, plain[0]),
            "REST": (over_rest, plain[1]),
            "gRPC, batched": (over_grpc, batched[0]),
            "REST, batched": (over_rest, batched[1]),
            "gRPC, one worker on one core": (over_grpc, one[0]),
            "gRPC, two workers on a core each": (over_grpc, two[0]),
        }
        figures = {way: [] for way in ("TensorFlow", *ways)}
        for _ in range(runs):
            figures["TensorFlow"].append(on_tensorflow(signature, requests, seconds))
            for way, (over, port) in ways.items():
                figures[way].append(await over(port, requests, expected, seconds))
    return figures


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=["encoder", "ranker"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    print("| | Requests a second | Ratio to TensorFlow | The clients' share of a core |\n|---|--:|--:|--:|")
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            figures = await measure(name, Path(scratch), options.runs, options.seconds)
        for way, runs in figures.items():
            rate, cost = np.median(runs, axis=0)
            ratio = spread([own[0] / theirs[0] for own, theirs in zip(runs, figures["TensorFlow"])])
            print(f"| {name}: {way} | {rate:.0f} | {ratio} | {cost:.0%} |", flush=True)


uvloop.run(main())
