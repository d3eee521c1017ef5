"""Replicas: how calls are spread over them, and what happens when their workers die or leave."""

import http.client
import json
import os
import random
import shutil
import signal
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf

from fnmesh_server import limits
from tests.models.conftest import doubler  # noqa: F401
from tests.models.support import memory_used
from tests.server.support import (
    PATIENCE,
    Command,
    Server,
    await_workers,
    eventually,
    free_port,
    long_test,
    refused,
)
from tests.serving import exports
from tests.serving.support import Client, ModelServer, failure_of, predict_request, under_load

COUNTED = 'fnmesh_call_phase_seconds_count{phase="run"}', 'fnmesh_call_bytes_total{direction="results"}'


def workers_used(mesh, call, trace):
    with mesh.profile(trace):
        call()
    return {
        event["pid"] for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "run"
    }


def test_each_call_goes_to_the_least_busy_replica(mesh, assorted, tmp_path):
    one = mesh.load(assorted, name="one")
    model = mesh.load(assorted, name="two", replicas=2)
    assert (model.replicas, model.info.size) == (2, 2 * one.info.size)

    def look_up():
        for _ in range(4):
            assert model.signatures["pair"](text=["b"], count=[3])["id"].tolist() == [6]

    assert len(workers_used(mesh, look_up, tmp_path / "trace.json")) == 2
    endless = model.signatures["spin"].submit(steps=1 << 50)
    model.signatures["spin"].submit(steps=1).result()  # on the same stream, so the first has arrived
    assert len(workers_used(mesh, look_up, tmp_path / "trace.json")) == 1
    assert endless.cancel()
    with refused("DEADLINE_EXCEEDED"):
        model.signatures["spin"](steps=1 << 50, timeout=0.1)
    for own in (one, model):
        own.unload()


def test_replicas_that_cannot_be_are_refused(mesh, assorted, doubler):  # noqa: F811
    with refused("FAILED_PRECONDITION", "writes to a variable"):
        mesh.load(doubler, replicas=2)
    with refused("FAILED_PRECONDITION", "3 replicas need as many workers"):
        mesh.load(assorted, replicas=3)
    with refused("INVALID_ARGUMENT", "at least one replica"):
        mesh.load(assorted, replicas=0)
    assert not mesh.models


def test_a_death_or_a_drain_fails_no_request(assorted, tmp_path):
    module = tf.Module()
    triple = tf.function(lambda x: {"y": x * 3}, input_signature=[tf.TensorSpec([None], name="x")])
    tf.saved_model.save(module, str(tmp_path / "constant"), triple)
    ports = free_port(), free_port()
    serving, rest = (f"127.0.0.1:{port}" for port in ports)
    with (
        Server(token="secret") as server,
        server.connect() as mesh,
        Command(
            "front-end", "--join", server.address, "--serving", serving, "--rest", rest, token="secret"
        ) as front,
    ):
        pair = mesh.load(assorted, name="m", replicas=2).signatures["pair"]
        mesh.load(tmp_path / "constant", replicas=2)
        assert front.process.stdout.readline() == f"listening on {serving} and {rest}\n"
        client, token = Client(serving, ports[1]), {"authorization": "Bearer secret"}
        assert failure_of(client.stub.Predict, predict_request("m"))[0] == "UNAUTHENTICATED"
        assert client.rest("m")[0] == 401
        body = {"signature_name": "pair", "inputs": {"text": ["b"], "count": [3]}}
        with under_load(
            lambda: pair(text=["b"], count=[3])["id"].item(),
            lambda: client.rest("m:predict", body, token)[1]["outputs"]["id"][0],
            lambda: (
                client.stub.Predict(predict_request("constant"), metadata=[*token.items()])
                .outputs["y"]
                .float_val[0]
            ),
        ) as answers:
            eventually(lambda: len(answers) > 10)
            await_workers(mesh, 2, replacing=server.signal_worker(mesh, 0))
            eventually(lambda: mesh.models["m"].replicas == 2)
            mesh.drain("/task:1")
            count = len(answers)
            eventually(lambda: len(answers) > count + 10)
        assert set(answers) == {6}
        assert (mesh.models["m"].replicas, len(mesh.models["m"].info.devices)) == (1, 1)


def test_the_coordinators_own_requests_pass_its_core_by_unless_they_are_profiled(plus, tmp_path):
    with Server("--http=127.0.0.1:0", workers=1) as server, server.connect() as mesh:
        page = server.process.stdout.readline().split()[-1]
        mesh.load(plus[2], name="m")
        client = Client(server.address)

        def counts_after_a_request():
            assert client.predict("m")[1] == {"y": [3]}
            with urllib.request.urlopen(f"{page.rstrip('/')}/metrics") as response:
                samples = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines())
            return np.float64([samples[name] for name in COUNTED])

        def passes_the_core_by():
            return (-counts_after_a_request() + counts_after_a_request()).tolist() == [0, 4]

        eventually(passes_the_core_by)
        assert len(workers_used(mesh, lambda: client.predict("m"), tmp_path / "trace.json")) == 1


def start_endless_request(client, namespace="default"):
    def spin(steps):
        request = predict_request("m", {"steps": np.int64(steps)}, signature_name="spin")
        return client.stub.Predict.future(request, metadata=[("fnmesh-namespace", namespace)])

    for _ in range(20):  # the first ones pass through the core
        spin(1).result()
    endless = spin(1 << 50)
    spin(1).result()
    return endless


def test_a_running_request_outlasts_the_unloading_of_its_model(mesh, assorted):
    model, client = mesh.load(assorted, name="m"), Client(mesh.address)
    endless = start_endless_request(client, mesh.namespace)
    model.unload()
    with pytest.raises(grpc.FutureTimeoutError):
        endless.result(2 * limits.HEARTBEAT_SECONDS)
    endless.cancel()


def test_a_drain_waits_for_the_requests_that_run_on_a_model_that_has_gone(assorted):
    serving = f"127.0.0.1:{free_port()}"
    with Server(f"--serving={serving}") as server, server.connect() as mesh, ThreadPoolExecutor(1) as thread:
        model = mesh.load(assorted, name="m")
        worker, clients = model.info.devices[0], [Client(server.address), Client(serving)]
        endless = [start_endless_request(client) for client in clients]
        model.unload()
        draining = thread.submit(mesh.drain, worker)
        for request in endless:
            with pytest.raises(grpc.FutureTimeoutError):
                request.result(0.5)
            assert not draining.done()
            request.cancel()
        assert worker.startswith(draining.result(PATIENCE).worker)


@long_test
def test_a_request_leaves_a_frozen_replica_for_another(plus):
    with Server() as server, server.connect() as mesh:
        mesh.load(plus[2], name="m", replicas=2)
        client = Client(server.address)
        with under_load(lambda: client.predict("m")[1]["y"][0]) as answers:
            eventually(lambda: len(answers) > 100)
            await_workers(mesh, 2, replacing=server.signal_worker(mesh, 0, signal.SIGSTOP))
            count = len(answers)
            eventually(lambda: len(answers) > count + 100)
        assert set(answers) == {3}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@long_test
def test_a_lone_worker_and_a_front_end_come_back_and_a_stop_lets_a_body_arrive(tmp_path, plus):
    exports.publish(plus[2], tmp_path / "base/1")
    with ModelServer(f"--model_base_path={tmp_path}/base", "--file_system_poll_wait_seconds=0") as server:
        (front_end,) = server.children("fnmesh_server.front_end")
        server.children("fnmesh_worker")[0].kill()
        assert server.predict("default") == (1, {"y": [3]})
        front_end.kill()
        psutil.wait_procs([front_end], 1)
        eventually(lambda: is_listening(server.rest_port))  # or gRPC's pauses between tries would grow
        answer = server.stub.Predict(predict_request("default"), 60, wait_for_ready=True)
        assert answer.outputs["y"].float_val == [3]

        body, upload = b'{"instances": [2]}', http.client.HTTPConnection("127.0.0.1", server.rest_port)
        headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
        upload.request("POST", "/v1/models/default:predict", headers=headers)
        assert b" 100 " in upload.sock.recv(100)
        server.process.terminate()
        eventually(lambda: not is_listening(server.rest_port))
        upload.send(body)
        response = upload.getresponse()
        assert (json.load(response), response.will_close) == ({"predictions": [3]}, True)
        assert server.process.wait(PATIENCE) == 0


@long_test
@pytest.mark.timeout(1200)
def test_rollouts_and_deaths_under_load(tmp_path):
    """FNMESH_ROLLOUTS=50 also kills 20 replicas."""
    rollouts = int(os.environ.get("FNMESH_ROLLOUTS", 5))
    models = [exports.weighty(tmp_path / f"model{value}", value, rows=8 << 10) for value in (0, 1)]
    exports.publish(models[0], tmp_path / "base/0")
    flags = ("--workers=2", "--file_system_poll_wait_seconds=0.1", "--enable_batching")
    with ModelServer(f"--model_base_path={tmp_path}/base", *flags) as server, server.mesh() as mesh:

        def over_grpc():
            version, outputs = server.predict("default", {"x": np.float32([1])})
            assert outputs == {"y": [version % 2]}

        def over_rest():
            assert server.rest("default:predict", {"inputs": [0]}) == (200, {"outputs": [0]})

        def resident():
            whole = psutil.Process(server.process.pid)
            return sum(process.memory_info().rss for process in (whole, *whole.children())) >> 20

        for _ in range(20):
            over_grpc(), over_rest()
        held, before, chance = memory_used(mesh), resident(), random.Random(0)
        kills = set(chance.sample(range(1, rollouts + 1), rollouts * 2 // 5))
        with under_load(over_grpc, over_grpc, over_rest) as answers:
            for version in range(1, rollouts + 1):
                exports.publish(models[version % 2], tmp_path / f"base/{version}")
                if version in kills:
                    time.sleep(chance.random())  # before, during or after the load
                    (victim := chance.choice(server.children("fnmesh_worker"))).kill()
                    await_workers(mesh, 2, replacing=victim.pid)
                eventually(
                    lambda v=version: (model := mesh.models["default"]).version == v and model.replicas == 2
                )
                shutil.rmtree(tmp_path / f"base/{version - 1}")
        eventually(lambda: memory_used(mesh) == held)
        try:
            eventually(lambda: resident() < before + 64, 20)
        finally:
            print(
                f"{len(answers):,} requests, {len(kills)} deaths; {before} MiB before, and {resident()} after"
            )
