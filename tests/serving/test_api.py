"""TensorFlow Serving's gRPC and REST APIs, on one server."""

import asyncio
import gzip
import http.client
import json
import re
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    regression_pb2,
)

from fnmesh_protos.settings import ServingSettings
from fnmesh_server import limits
from fnmesh_server.auth.guard import Guard
from fnmesh_server.front_end.rest import RestApi
from tests.server.certificates import Authority
from tests.server.support import PATIENCE, eventually, long_test, run_to_end
from tests.serving.support import Client, ModelServer, failure_of, predict_request

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"


def example(x):
    return {"features": {"feature": {"x": {"float_list": {"value": [x]}}}}}


def examples(*values):
    return {"example_list": {"examples": list(map(example, values))}}


def test_a_request_chooses_its_version(server):
    assert server.predict("half") == (124, {"y": [4]})
    assert (
        server.predict("half", version=123)
        == server.predict("half", version_label="stable")
        == (123, {"y": [3]})
    )
    assert Client(f"unix:{server.folder}/socket").predict("half") == (124, {"y": [4]})
    for choice, y in (("", 4), ("/versions/123", 3), ("/labels/stable", 3)):
        assert server.rest(f"half{choice}:predict", {"instances": [2]}) == (200, {"predictions": [y]})


def test_an_output_filter_leaves_out_a_head_that_would_fail(server):
    beyond = {"inputs": {"ids": np.int32([1, 5])}, "signature_name": "heads"}
    assert failure_of(server.stub.Predict, predict_request("half", **beyond))[0] == "INVALID_ARGUMENT"
    assert server.predict("half", output_filter=["double"], **beyond)[1] == {"double": [2, 10]}


def test_classify_regress_and_both(server):
    spec = {"name": "half", "signature_name": "classify"}
    classified = server.stub.Classify(
        classification_pb2.ClassificationRequest(model_spec=spec, input=examples(2, 4))
    )
    rows = [[(own.label, own.score) for own in row.classes] for row in classified.result.classifications]
    assert rows == [[("only", 4)], [("only", 5)]]
    assert (classified.model_spec.signature_name, classified.model_spec.version.value) == ("classify", 124)

    shared = {"example_list_with_context": {"context": example(6), "examples": [{}, example(2)]}}
    request = regression_pb2.RegressionRequest(model_spec=spec | {"signature_name": "regress"}, input=shared)
    assert [own.value for own in server.stub.Regress(request).result.regressions] == [6, 4]

    tasks = [
        {"model_spec": request.model_spec, "method_name": REGRESS},
        {"model_spec": spec, "method_name": CLASSIFY},
    ]
    first, second = server.stub.MultiInference(
        inference_pb2.MultiInferenceRequest(tasks=tasks, input=examples(2))
    ).results
    assert first.regression_result.regressions[0].value == 4
    assert second.classification_result.classifications[0].classes[0].score == 4

    body = {"signature_name": "classify", "examples": [{"x": 2.0}]}
    assert server.rest("half:classify", body) == (200, {"results": [[["only", 4]]]})
    body = {"signature_name": "regress", "context": {"x": [6.0]}, "examples": [{}, {"x": 2.0}]}
    assert server.rest("half:regress", body) == (200, {"results": [6, 4]})


def test_grpc_errors_have_servings_codes_and_words(server):
    stub, x = server.stub, np.float32([1])
    classify, several = classification_pb2.ClassificationRequest, inference_pb2.MultiInferenceRequest
    metadata, status = (
        get_model_metadata_pb2.GetModelMetadataRequest,
        get_model_status_pb2.GetModelStatusRequest,
    )
    task = {"model_spec": {"name": "half", "signature_name": "regress"}, "method_name": REGRESS}
    for method, request, code, words in (
        (
            stub.Predict,
            predict_request("absent"),
            "NOT_FOUND",
            "Servable not found for request: Latest(absent)",
        ),
        (stub.Predict, predict_request("half", version=1), "NOT_FOUND", "Specific(half, 1)"),
        (stub.Predict, predict_request(""), "INVALID_ARGUMENT", "Missing ModelSpec"),
        (stub.Predict, predict_request("half", version_label="b"), "INVALID_ARGUMENT", "version label: b"),
        (
            stub.Predict,
            predict_request("half", signature_name="b"),
            "FAILED_PRECONDITION",
            'key "b" not found',
        ),
        (stub.Predict, predict_request("half", {"b": x}), "INVALID_ARGUMENT", "input tensor alias not found"),
        (stub.Predict, predict_request("half", {"x": x, "b": x}), "INVALID_ARGUMENT", "input size does not"),
        (stub.Predict, predict_request("half", {"x": [1]}), "INVALID_ARGUMENT", "to be float but int32 is"),
        (stub.Predict, predict_request("half", output_filter=["b"]), "INVALID_ARGUMENT", "alias not found"),
        (stub.Predict, predict_request("half", output_filter=["y", "y"]), "INVALID_ARGUMENT", "duplicate"),
        (stub.Classify, classify(model_spec={"name": "half"}), "INVALID_ARGUMENT", "Input is empty"),
        (
            stub.Classify,
            classify(model_spec={"name": "half"}, input=examples(1)),
            "FAILED_PRECONDITION",
            "No class",
        ),
        (stub.MultiInference, several(tasks=[task, task]), "INVALID_ARGUMENT", "Duplicate evaluation"),
        (
            stub.MultiInference,
            several(tasks=[task | {"method_name": "b"}], input=examples(1)),
            "UNIMPLEMENTED",
            "b",
        ),
        (stub.GetModelMetadata, metadata(model_spec={"name": "half"}), "INVALID_ARGUMENT", "at least one"),
        (
            server.models.GetModelStatus,
            status(model_spec={"name": "b"}),
            "NOT_FOUND",
            "any versions of model b",
        ),
    ):
        got, details = failure_of(method, request)
        assert (got, words in details) == (code, True), details


def test_status_metadata_and_health(server):
    assert server.states("half") == {124: "AVAILABLE", 123: "AVAILABLE"}
    available = {"version": "123", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.rest("half/labels/stable") == (200, {"model_version_status": [available]})

    _, described = server.rest("half/versions/123/metadata")
    assert described["model_spec"] == {"name": "half", "signature_name": "", "version": "123"}
    shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    heads = described["metadata"]["signature_def"]["signature_def"]["heads"]
    assert heads["inputs"] == {"ids": {"dtype": "DT_INT32", "tensor_shape": shape, "name": "ids:0"}}
    assert (heads.keys(), heads["defaults"]) == ({"inputs", "outputs", "method_name", "defaults"}, {})
    assert (
        "__saved_model_init_op"
        in server.rest("assorted/metadata")[1]["metadata"]["signature_def"]["signature_def"]
    )

    for name in ("", "tensorflow.serving.PredictionService"):
        answer = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=name))
        assert answer.status == answer.SERVING


def test_rows_columns_bytes_and_special_numbers(server):
    rows = [{"text": "a", "count": 5}, {"text": {"b64": "/w=="}, "count": 2}]
    assert server.rest("assorted:predict", {"signature_name": "pair", "instances": rows})[1][
        "predictions"
    ] == [
        {"id": 5, "text": "a", "text_bytes": {"b64": "YQ=="}},
        {"id": -2, "text": {"b64": "/w=="}, "text_bytes": {"b64": "/w=="}},
    ]
    columns = {"signature_name": "pair", "inputs": {"text": ["é"], "count": [3]}}
    assert server.rest("assorted:predict", columns)[1] == {
        "outputs": {"id": [-3], "text": ["é"], "text_bytes": [{"b64": "w6k="}]}
    }
    special = b'{"inputs": [0.1, 2, NaN, Infinity, -Infinity]}'
    expected = 200, '{"outputs":[0.1,2.0,NaN,Infinity,-Infinity]}\n'
    assert server.http("/v1/models/assorted:predict", special) == expected
    assert (
        server.http("/v1/models/assorted:predict", gzip.compress(special), {"Content-Encoding": "gzip"})
        == expected
    )
    assert server.rest("assorted:predict", {"inputs": 7}) == (200, {"outputs": 7})


def test_large_tensors_come_back_whole(server):
    x = np.random.default_rng(0).normal(size=(600, 1000)).astype(np.float32)
    np.testing.assert_array_equal(server.predict("assorted", {"x": x})[1]["y"], x)
    _, answer = server.rest("assorted:predict", {"instances": x[:300].tolist()})
    np.testing.assert_array_equal(np.float32(answer["predictions"]), x[:300])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("half:predict", b"", 400, "JSON Parse error: The document is empty"),
        ("half:predict", b"instances = [1]", 400, "JSON Parse error: Invalid value"),
        ("half:predict", b'{"instances": ["\xff"]}', 400, "JSON Parse error"),
        ("half:predict", b"[" * 100_000, 400, "exceeds maximum recursion depth"),
        ("half:predict", b'{"inputs": ' + b"[" * 40 + b"]" * 40 + b"}", 400, "at most 32 levels"),
        ("half:predict", [], 400, "Is not object"),
        ("half:predict", {}, 400, "Missing 'inputs' or 'instances' key"),
        ("half:predict", {"inputs": [1], "instances": [1]}, 400, "only one of"),
        ("half:predict", {"instances": []}, 400, "No values in 'instances' array"),
        ("half:predict", {"instances": ["1"]}, 400, "Type: String is not of expected type: float"),
        ("half:predict", {"inputs": [[1], [1, 2]]}, 400, "unexpected size: 2"),
        ("half:predict", {"instances": [[1], [1, 2]]}, 400, "Expecting tensor size: 1 but got: 2 at item 1"),
        ("half:predict", {"instances": [1, 2, [3]]}, 400, "Expecting shape [] but got: [1] at item 2"),
        ("half:predict", {"instances": [[1], {"x": [1]}]}, 400, "Expecting value/list but got object"),
        ("half:predict", {"instances": [{"b": 1}]}, 400, "does not have named input"),
        ("half:predict", {"signature_name": 1}, 400, "'signature_name' key must be a string value."),
        ("half:predict", b'{"signature_name": "\\udc00"}', 400, ""),
        ("half:predict", {"signature_name": "b", "instances": [1]}, 400, "not found in signature def"),
        ("half:predict", {"signature_name": "heads", "instances": [1.5]}, 400, "expected type: int32"),
        ("half:predict", {"signature_name": "heads", "instances": [1 << 31]}, 400, "expected type: int32"),
        ("half:predict", {"signature_name": "heads", "instances": [9]}, 400, "not in [0, 2)"),
        ("half:regress", {"examples": [{"x": [[1]]}]}, 400, "unexpected JSON type: Array"),
        ("half:regress", {"examples": [{"x": [1, 1.0]}]}, 400, "feature: x expecting type: int64"),
        ("half:regress", {"context": []}, 400, "Example must be JSON object"),
        ("half:regress", {"examples": [{"x": 1 << 63}]}, 400, "Only int64"),
        ("half/labels/b:predict", {}, 400, "Unrecognized servable version label"),
        (f"half/versions/{1 << 64}:predict", {}, 400, "Failed to convert version"),
        ("half/version/1:predict", {}, 400, "Malformed request"),
        ("half:predict", None, 400, "Malformed request"),
        ("absent:predict", {}, 404, "Servable not found"),
        ("absent", None, 404, "Could not find any versions"),
        (
            "assorted:predict",
            {"signature_name": "pair", "instances": ["a"]},
            400,
            "expecting list of objects",
        ),
        ("assorted:predict", {"signature_name": "pair", "inputs": {"text": []}}, 400, "Missing named input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rest_errors_have_servings_statuses_and_words(server, path, body, status, words):
    got, answer = server.rest(path, body)
    assert (got, list(answer), words in answer["error"]) == (status, ["error"], True), answer


def test_large_and_slow_requests_are_refused(server):
    path, bomb = "/v1/models/half:predict", gzip.compress(b" " * (limits.MAX_REST_BYTES + 1), 1)
    assert server.http(path, bomb, {"Content-Encoding": "gzip"})[0] == 413
    assert server.http(path, b"not gzip", {"Content-Encoding": "gzip"})[0] == 400
    endless = http.client.HTTPConnection("127.0.0.1", server.rest_port)
    endless.request(
        "POST", "/v1/models/assorted:predict", json.dumps({"signature_name": "spin", "inputs": 1 << 50})
    )
    for length, status in ((1 << 40, b" 413 "), (100, b" 408 ")):
        with socket.create_connection(("127.0.0.1", server.rest_port)) as connection:
            connection.sendall(
                f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n{{".encode()
            )
            assert server.predict("half")[0] == 124
            assert status in connection.recv(4096)
    assert endless.getresponse().status == 504


def test_the_oldest_silent_connection_makes_room_for_a_new_one():
    async def connect_thrice():
        api = RestApi(None, None, ServingSettings(rest="127.0.0.1:0"), Guard(""), "", None, max_unproven=2)
        host, _, port = (await api.listen(None, shares_port=False)).rpartition(":")
        oldest, *others = [await asyncio.open_connection(host, port) for _ in range(3)]
        assert await oldest[0].read() == b""
        for reader, writer in others:
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            assert b" 404 " in await reader.read()
        for _, writer in (oldest, *others):
            writer.close()
        await api.stop(1)

    asyncio.run(asyncio.wait_for(connect_thrice(), PATIENCE))


def test_a_request_that_expires_stops_its_work(server):
    endless = predict_request("assorted", {"steps": np.int64(1 << 50)}, signature_name="spin")
    assert failure_of(server.stub.Predict, endless, timeout=0.5)[0] == "DEADLINE_EXCEEDED"
    eventually(lambda: all(worker.cpu_percent(0.1) < 5 for worker in server.children("fnmesh_worker")))


def test_requests_pass_the_coordinator_by_and_are_counted(server):
    def figures():
        _, text = server.http("/monitoring/prometheus/metrics")
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {(sample.name, *sample.labels.values()): sample.value for sample in samples}

    before = figures()
    for _ in range(20):
        server.predict("half")
    server.rest("named-by-a-client:predict", {})
    for key in (
        ("fnmesh_model_requests_total", "OK", "half", "default"),
        (":tensorflow:serving:request_count", "half", "OK"),
    ):
        eventually(lambda key=key: figures()[key] >= before[key] + 20)
    after, through_core = figures(), ("fnmesh_call_phase_seconds_count", "run")
    assert after[through_core] < before[through_core] + 20
    assert after["fnmesh_model_replicas", "half", "default", "124"] == 2
    assert "named-by-a-client" not in str(after)


def test_pages_of_other_sites_are_let_in_when_asked(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.rest_port)
    connection.request("OPTIONS", "/v1/models/half:predict", headers={"Origin": "http://localhost"})
    assert connection.getresponse().getheader("Access-Control-Allow-Origin") == "*"


def test_the_same_port_serves_the_mesh(server, plus):
    with server.mesh() as mesh:
        assert mesh.models["half"].signatures["serving_default"](x=[[2]])["y"].tolist() == [[4]]
        assert (mesh.models["half"].replicas, list(mesh.models["half"].info.versions)) == (2, [123, 124])
        model = mesh.load(plus[2], name="uploaded")
        assert server.rest("uploaded:predict", {"instances": [2]}) == (200, {"predictions": [3]})
        model.unload()
    with pytest.raises(grpc.RpcError, match="Servable not found"):
        server.predict("uploaded")


def test_a_wrong_command_says_what_is_wrong(server, tmp_path):
    (tmp_path / "models").write_text("improperly formatted")
    base, port = f"--model_base_path={tmp_path}", server.address.rpartition(":")[2]
    for flags, words in (
        (
            [f"--model_config_file={tmp_path}/models"],
            "Error parsing text-format tensorflow.serving.ModelServerConfig",
        ),
        (
            [base, f"--port={port}", "--num_load_threads", "2"],
            "--num_load_threads 2 means nothing here.*--host.*in use",
        ),
        ([], "Both --model_base_path and --model_config_file are empty"),
    ):
        done = run_to_end("model-server", *flags)
        assert done.returncode == 1 and re.search(words, done.stderr, re.DOTALL), done.stderr


@long_test
def test_tls_tags_and_batching_from_their_files(tmp_path, assorted):
    authority = Authority(tmp_path, "authority")
    own, client = authority.issue("server"), authority.issue("client")
    pems = {"server_key": own.key, "server_cert": own.cert, "custom_ca": own.ca}
    fields = (f"{name}: {json.dumps(path.read_text())}" for name, path in pems.items())
    (tmp_path / "ssl").write_text("\n".join([*fields, "client_verify: true"]))
    (tmp_path / "batching").write_text(
        "max_batch_size { value: 4 } allowed_batch_sizes: 4 thread_pool_name { value: 'a' }"
    )
    flags = (
        f"--ssl_config_file={tmp_path}/ssl",
        f"--batching_parameters_file={tmp_path}/batching",
        "--enable_batching",
    )
    with ModelServer(f"--model_base_path={assorted.parent}", "--saved_model_tags=serve", *flags) as server:
        assert failure_of(server.stub.Predict, predict_request("default"))[0] == "UNAVAILABLE"
        secure = Client(
            server.address, channel=grpc.secure_channel(server.address, client.channel_credentials())
        )
        answer = secure.predict("default", {"ids": np.int32([[1]])}, signature_name="batched")
        assert answer == (1, {"weight": [[2]], "rows": [4]})
