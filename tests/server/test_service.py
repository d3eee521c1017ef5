"""The service as a client in another language meets it: by reflection, in JSON, with unary calls."""

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from fnmesh_protos.v1.mesh_pb2 import CallRequest
from tests.functions import unary
from tests.server.support import Server, free_port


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


def test_a_long_error_fits_the_trailers_of_a_stock_client(mesh, channel):
    call = channel.unary_unary("/fnmesh.v1.Mesh/Call", CallRequest.SerializeToString)
    for _ in range(20):  # past its limit, gRPC refuses at random
        with pytest.raises(grpc.RpcError) as raised:
            call(CallRequest(read_variable={"name": "語" * 5000}))
        assert raised.value.code() is grpc.StatusCode.NOT_FOUND


def test_a_health_watch_ends_with_the_server_and_a_proxy_is_ignored(monkeypatch):
    with Server(workers=0) as server, grpc.insecure_channel(server.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
        monkeypatch.setenv("no_proxy", "")
        with server.connect() as mesh:
            assert mesh.workers() == []
        server.process.terminate()
        list(watch)  # a watch that the server had to cut off would raise
