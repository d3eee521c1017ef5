"""A real model server on loopback, reached with TensorFlow Serving's own client and with plain HTTP."""

import contextlib
import http.client
import json
import threading

import grpc
import numpy as np
import psutil
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

import fnmesh
from fnmesh_protos.settings import READY_PREFIX
from tests.server.support import PATIENCE, Command, free_port

State = get_model_status_pb2.ModelVersionStatus.State


def predict_request(name, inputs=None, output_filter=(), **spec):
    protos = {key: tf.make_tensor_proto(value) for key, value in (inputs or {"x": np.float32([2])}).items()}
    if "version" in spec:
        spec["version"] = {"value": spec["version"]}
    return predict_pb2.PredictRequest(
        model_spec={"name": name, **spec}, inputs=protos, output_filter=output_filter
    )


def failure_of(method, request, **options):
    call = method.future(request, **options)
    return call.code().name, call.details()


class Client:
    def __init__(self, address, rest_port=0, channel=None):
        self.address, self.rest_port = address, rest_port
        self.channel = channel or grpc.insecure_channel(address)
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)

    def predict(self, *args, **options):
        """Returns the version that answered, and its outputs as lists."""
        response = self.stub.Predict(predict_request(*args, **options), PATIENCE)
        outputs = {key: tf.make_ndarray(value).tolist() for key, value in response.outputs.items()}
        return response.model_spec.version.value, outputs

    def statuses(self, name):
        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": name})
        with contextlib.suppress(grpc.RpcError):
            return {own.version: own for own in self.models.GetModelStatus(request).model_version_status}
        return {}

    def states(self, name):
        return {version: State.Name(own.state) for version, own in self.statuses(name).items()}

    def reload(self, *configs):
        request = model_management_pb2.ReloadConfigRequest(config={"model_config_list": {"config": configs}})
        return failure_of(self.models.HandleReloadConfigRequest, request)

    def http(self, path, body=None, headers=None, method=None):
        """Returns the status and the text. A body that is not bytes is sent as JSON."""
        encoded = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.rest_port, PATIENCE)
        ) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, encoded, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def rest(self, path, body=None, headers=None):
        status, text = self.http(f"/v1/models/{path}", body, headers)
        return status, json.loads(text)


class ModelServer(Command, Client):
    def __init__(self, *flags, token=""):
        port, rest_port = free_port(), free_port()
        Command.__init__(
            self, "model-server", f"--port={port}", f"--rest_api_port={rest_port}", *flags, token=token
        )
        Client.__init__(self, f"127.0.0.1:{port}", rest_port)

    def start(self):
        super().start()
        assert self.process.stdout.readline() == f"{READY_PREFIX}{self.address}\n"

    def kill(self):
        self.process.terminate()
        self.process.wait(PATIENCE)
        super().kill()

    def mesh(self, **options):
        return fnmesh.connect(self.address, token=self.token, **options)

    def children(self, module):
        return [child for child in psutil.Process(self.process.pid).children() if module in child.cmdline()]


@contextlib.contextmanager
def under_load(*senders):
    """Calls each function over and over, on a thread of its own.

    Yields their answers, and raises any failure.
    """
    answers, failures, stopping = [], [], threading.Event()

    def repeat(send):
        while not stopping.wait(0.002):
            try:
                answers.append(send())
            except Exception as failure:
                failures.append(failure)

    threads = [threading.Thread(target=repeat, args=[send]) for send in senders]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
    assert not failures, f"{len(failures)} of {len(failures) + len(answers)} requests failed: {failures[0]}"
