"""The service as a client in another language meets it: by reflection, in JSON, with unary calls."""

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.functions import unary


@pytest.fixture
def channel(mesh):
    with grpc.insecure_channel(mesh.address) as channel:
        yield channel


def test_health_checks(channel):
    for service in ("", "fnmesh.v1.Mesh"):
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_client_that_knows_only_what_reflection_tells_it(mesh, channel):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName("fnmesh.v1.Mesh").methods_by_name["Call"]
    request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    stub = channel.unary_unary("/fnmesh.v1.Mesh/Call", request.SerializeToString, response.FromString)

    def call(**fields):
        return json_format.MessageToDict(
            stub(json_format.ParseDict({"namespace": mesh.namespace, **fields}, request()))
        )

    mesh.register(unary("negate"))
    assert call(function="negate", args=[{"json": [1, 2.5]}])["results"][0]["tensor"]["floatVal"] == [
        -1,
        -2.5,
    ]
    with pytest.raises(grpc.RpcError) as raised:
        call(function="negate", args=[{"json": "text"}])
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "must be float32" in raised.value.details()
