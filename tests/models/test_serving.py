"""Replacing a model that is in use, and TensorFlow Serving's own client."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from tests.models import exports
from tests.models.support import X, memory_used, scale_of, wait_until
from tests.storage.support import fails


@pytest.fixture
def stub(mesh):
    with grpc.insecure_channel(mesh.address) as channel:
        yield prediction_service_pb2_grpc.PredictionServiceStub(channel)


@pytest.fixture
def headers(mesh):
    return [("fnmesh-namespace", mesh.namespace)]


def request(name="m", output_filter=(), inputs=None, **spec):
    protos = {key: tf.make_tensor_proto(value) for key, value in (inputs or {"x": X}).items()}
    return predict_pb2.PredictRequest(
        model_spec={"name": name, **spec}, inputs=protos, output_filter=output_filter
    )


def test_predict_and_metadata(mesh, doubler, stub, headers):
    mesh.load(doubler, name="m")
    response = stub.Predict(request(version={"value": 1}), metadata=headers)
    assert tf.make_ndarray(response.outputs["y"]).tolist() == [[3, 5, 7]]
    assert list(response.outputs["total"].float_val) == [6]
    assert (response.model_spec.signature_name, response.model_spec.version.value) == ("serving_default", 1)
    narrow = stub.Predict(request(output_filter=["y"], inputs={"x": X[:, :1]}), metadata=headers)
    assert {key: list(value.float_val) for key, value in narrow.outputs.items()} == {"y": [3, 3, 3]}

    asked = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "m"}, metadata_field=["signature_def"]
    )
    described = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(asked, metadata=headers).metadata["signature_def"].Unpack(described)
    assert [dim.size for dim in described.signature_def["serving_default"].inputs["x"].tensor_shape.dim] == [
        -1,
        3,
    ]

    for bad, code in (
        (request("absent"), "NOT_FOUND"),
        (request(version={"value": 2}), "NOT_FOUND"),
        (request(signature_name="absent"), "FAILED_PRECONDITION"),
        (request(""), "INVALID_ARGUMENT"),
        (request(version_label="stable"), "INVALID_ARGUMENT"),
        (request(output_filter=["absent"]), "INVALID_ARGUMENT"),
        (request(inputs={"absent": X}), "INVALID_ARGUMENT"),
        (request(inputs={"x": X[:, :2]}), "INVALID_ARGUMENT"),
    ):
        assert stub.Predict.future(bad, metadata=headers).code().name == code


def test_no_request_fails_during_a_replace(mesh, doubler, tripler, stub, headers):
    mesh.load(doubler, name="m")
    before, asked = memory_used(mesh), request()
    futures = [stub.Predict.future(asked, metadata=headers)]
    futures[0].result()

    def flood(done, total):
        if not done:
            futures.extend(stub.Predict.future(asked, metadata=headers) for _ in range(3000))

    mesh.load(tripler, name="m", replace=True, progress=flood)
    futures += [stub.Predict.future(asked, metadata=headers) for _ in range(100)]
    responses = [future.result() for future in futures]
    assert len(responses) > 3000
    assert {(r.model_spec.version.value, r.outputs["y"].float_val[0]) for r in responses} == {(1, 3), (2, 4)}
    wait_until(lambda: memory_used(mesh) == before)


def test_a_running_call_keeps_the_model_that_it_started_with(mesh, doubler, tripler):
    model = mesh.load(doubler, name="m")
    one_model = memory_used(mesh)
    endless = model.signatures["spin"].submit(steps=1 << 50)
    finite = model.signatures["spin"].submit(steps=10_000_000)
    assert scale_of(model) == 2  # on the same stream, so both calls have arrived
    mesh.load(tripler, name="m", replace=True)
    assert (scale_of(model), finite.result()["scale"]) == (3, 2)
    assert memory_used(mesh) > one_model
    assert endless.cancel()
    wait_until(lambda: memory_used(mesh) == one_model)


def test_the_old_model_stays_if_the_new_one_fails(mesh, doubler, tripler, copy, tmp_path):
    model = mesh.load(doubler, name="m")
    before, warmup = memory_used(mesh), {"serving_default": {"x": [[1, 2, 3]]}}
    (copy / "variables/variables.index").unlink()
    with fails("NOT_FOUND"):
        mesh.load(copy, name="m", replace=True)
    with fails("INVALID_ARGUMENT", "the warm-up failed.*not finite"):
        mesh.load(exports.affine(tmp_path / "diverged", np.nan), name="m", replace=True, warmup=warmup)
    assert (scale_of(model), memory_used(mesh)) == (2, before)
    assert scale_of(mesh.load(tripler, name="m", replace=True, warmup=warmup)) == 3
