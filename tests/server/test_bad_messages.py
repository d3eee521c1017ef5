"""Damaged requests get an answer or a clear refusal, and damaged links are closed. Nothing else happens."""

import contextlib
import os
import random
import socket

import grpc
import numpy as np
import pytest

import fnmesh
from fnmesh import op
from fnmesh_protos import tensors
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_protos.v1.link_pb2 import Done, Hello, Message
from tests.mutation import mutate_bytes, mutate_fields
from tests.protos.frames import frame
from tests.server.functions import ONE, move
from tests.server.support import PATIENCE

ROUNDS = 600 if os.environ.get("FNMESH_LONG_TESTS") else 100
BROKEN = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN, grpc.StatusCode.UNAVAILABLE)


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture(autouse=True)
def unharmed(mesh, accounts):
    pids = [worker.pid for worker in mesh.workers()]
    yield
    assert [worker.pid for worker in mesh.workers() if worker.alive] == pids
    assert accounts.bind(move, ONE)(1).result(PATIENCE) == [1]


def mutate(rng, message):
    if rng.random() < 0.3:
        return mutate_bytes(rng, message.SerializeToString(deterministic=True))
    return mutate_fields(rng, message).SerializeToString()


def sample(variable, x):
    with fnmesh.device("/task:1"):
        y = fnmesh.cond(op.Sum(x, 0) > 0.0, lambda: x * 2.0, lambda: op.Neg(x))
    variable.assign_add(y[0])
    return op.Reshape(y, [-1, 1])


@pytest.fixture
def requests(server, mesh):
    """Good requests for each RPC, in a namespace that may be harmed."""
    space = {"namespace": f"{mesh.namespace}-target"}
    with server.connect(**space) as target:
        variable = target.variable("v", np.float32(0))
        library = fnmesh.trace(sample).build(variable, [1.0]).library
        name = target.register(library).name
    ref = pb.VariableRef(name="v")
    x = pb.Value(tensor=tensors.to_proto(np.float32([1, 2]), listed=True))
    words = pb.Value(tensor=tensors.to_proto(tensors.strings([b"a", b"bc"])))
    number = pb.Value(json={"number_value": 3})
    call = pb.CallRequest(**space, function=name, args=[pb.Value(variable=ref), x])
    return [
        ("Call", call),
        ("Call", pb.CallRequest(**space, create_variable={"name": "w", "device": "/task:1"}, args=[words])),
        ("Call", pb.CallRequest(**space, assign_variable=ref, args=[number])),
        ("Call", pb.CallRequest(**space, read_variable=ref)),
        ("Call", pb.CallRequest(**space, delete_variable={"name": "w"})),
        ("Call", pb.CallRequest(**space, definition=library.function[0], args=[x])),
        ("Explain", call),
        ("Register", pb.RegisterRequest(**space, library=library)),
        ("Differentiate", pb.DifferentiateRequest(**space, function=name, wrt=[1])),
        ("Cancel", pb.CancelRequest(**space, call_id="id")),
        ("GetFunction", pb.GetFunctionRequest(**space, name=name)),
        ("RemoveFunction", pb.RemoveFunctionRequest(**space, name="absent")),
        ("ListVariables", pb.ListRequest(**space)),
    ]


def send(mesh, method, raw):
    """Whether the request was accepted."""
    try:
        mesh.transport.channels._target.channels["small"].unary_unary(f"/fnmesh.v1.Mesh/{method}")(
            raw, timeout=PATIENCE
        )
    except grpc.RpcError as error:
        assert rpc.reported_error(error) and error.code() not in BROKEN, (method, error.details(), raw)
        return False
    return True


def test_mutated_requests(mesh, requests, rng):
    accepted = [
        send(mesh, method, mutate(rng, good)) for _ in range(ROUNDS // 2) for method, good in requests
    ]
    assert 0 < sum(accepted) < len(accepted)


def test_mutated_functions_are_refused_or_run(mesh, requests, rng):
    call, registration = requests[0][1], dict(requests)["Register"]
    ran = 0
    for round in range(3 * ROUNDS):
        call.namespace = registration.namespace = f"{mesh.namespace}-{round}"
        if send(mesh, "Register", mutate(rng, registration)):
            zero = pb.Value(tensor=tensors.to_proto(np.zeros((), np.float32)))
            creation = pb.CallRequest(namespace=call.namespace, create_variable={"name": "v"}, args=[zero])
            assert send(mesh, "Call", creation.SerializeToString())
            ran += send(mesh, "Call", call.SerializeToString())
    assert ran


def test_mutated_streams(mesh, requests, rng):
    call = requests[0][1]
    upload = pb.CallRequest.FromString(call.SerializeToString())
    upload.args[1].chunked.CopyFrom(pb.ChunkedTensor(dtype=1, shape=[4], size=16))
    notice = pb.Notice(client_id="c", settled_call_ids=["id"], dropped_tensors=[1])
    good = [
        pb.ClientFrame(tag=1, call=upload, notice=notice),
        pb.ClientFrame(tag=1, chunk=bytes(8)),
        pb.ClientFrame(tag=2, call=call),
        pb.ClientFrame(tag=1, chunk=bytes(8)),
    ]
    stream = mesh.transport.channels._target.channels["small"].stream_stream("/fnmesh.v1.Mesh/CallStream")
    answered = 0
    for _ in range(ROUNDS):
        frames = [mutate(rng, one) if rng.random() < 0.4 else one.SerializeToString() for one in good]
        try:
            for answer in map(pb.ServerFrame.FromString, stream(iter(frames), timeout=PATIENCE)):
                assert answer.failure.code not in [code.value[0] for code in BROKEN], (answer, frames)
                answered += answer.HasField("response")
        except grpc.RpcError as error:
            assert error.code() is grpc.StatusCode.INVALID_ARGUMENT, (error.details(), frames)
    assert answered


def test_mutated_links(mesh, rng):
    invitation = mesh.transport.request("Join", pb.JoinRequest())
    hello = frame(Message(hello=Hello(secret=invitation.secret)))
    messages = [Message(join={"version": "other", "name": "w"}), Message(done=Done(attempt=1))]
    for _ in range(ROUNDS):
        body = b"".join(frame(mutate_fields(rng, message), [np.arange(3)]) for message in messages)
        raw = rng.choice([mutate_bytes(rng, hello) + body, hello + mutate_bytes(rng, body)])
        with (
            socket.create_connection(("127.0.0.1", invitation.link_port), PATIENCE) as connection,
            contextlib.suppress(ConnectionError),
        ):
            connection.sendall(raw)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):
                pass
    assert len(mesh.workers()) == 2
