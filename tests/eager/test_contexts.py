"""The life of a context, its bounds, and bad requests."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import fnmesh
from fnmesh_protos import tensors
from fnmesh_protos.tf import eager_pb2 as pb
from tests.eager.raw_client import CLIENT, FLOAT, RawClient, device, fails
from tests.monitoring.support import Watched
from tests.server.support import await_workers, eventually, free_port, refused, run_to_end

LARGE = np.ones(100_000, np.float32)
ONE = np.array(1, np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    with Watched(folder, "--tensorflow", "127.0.0.1:0", "--state", folder / "state") as running:
        yield running


@pytest.fixture
def mesh(server):
    with server.connect() as mesh:
        yield mesh
        eventually(lambda: held(mesh) == 0)


@pytest.fixture
def tasks(mesh):
    return mesh.cluster_spec()["worker"]


@pytest.fixture
def client(tasks):
    with RawClient(tasks) as client:
        yield client
        client.leave()


def held(mesh):
    return sum(worker.memory_used for worker in mesh.workers())


def test_a_stream_of_small_ops_compiles_nothing(server, client):
    def made(kind):
        return server.metrics()(f"fnmesh_worker_{kind}_total")

    compiles = made("compiles")
    for size in range(1, 20):
        x = client.run(0, "Tanh", np.ones((size, size), np.float32), T=FLOAT)
        total = client.run(0, "Sum", client.run(0, "MatMul", x, x, T=FLOAT), np.int32([0, 1]), T=FLOAT)
        assert client.fetch(0, total) == pytest.approx(size**3 * np.tanh(1) ** 2, rel=1e-5)
    # A worker's counters come with its heartbeats, so one that has sent a tensor since is up to date.
    sent = made("sent_bytes")
    client.run(1, "Neg", client.run(0, "Neg", LARGE, T=FLOAT), T=FLOAT)
    eventually(lambda: made("sent_bytes") > sent)
    assert made("compiles") == compiles


def test_a_tensor_is_freed_with_its_last_handle(mesh, client):
    first = client.run(1, "Neg", LARGE, T=FLOAT)
    second = client.run(1, "Identity", first, T=FLOAT)
    client.enqueue(1, handle_to_decref={"op_id": first})
    assert client.fetch(1, second)[0] == -1 and held(mesh) == LARGE.nbytes
    client.enqueue(1, handle_to_decref={"op_id": second})
    eventually(lambda: held(mesh) == 0)


def test_clients_reach_only_their_own_resources(mesh, tasks, client):
    with RawClient(tasks) as other:
        mine, theirs = client.variable(0, ONE), other.variable(0, ONE * 2)
        kept = [client.run(0, "Neg", LARGE, T=FLOAT) for _ in range(9)]
        assert (client.read(0, mine), other.read(0, theirs), list(mesh.variables)) == (1, 2, [])
        with fails("INVALID_ARGUMENT", "is not on the task"):
            other.fetch(0, kept[-1])
        other.leave()
    assert client.read(0, mine) == 1


def test_a_context_ends_when_its_keep_alive_lapses(mesh, tasks):
    with RawClient(tasks, keep_alive=2) as client:
        handle = client.variable(1, LARGE)
        eventually(lambda: held(mesh) == 0)
        with fails("ABORTED", "keep-alive lapsed"):
            client.read(1, handle)


def test_a_context_ends_when_its_clients_port_closes(mesh, tasks):
    with socket.create_server(("127.0.0.1", port := free_port())):
        client = RawClient(tasks, own_address=f"localhost:{port}")
        client.variable(1, LARGE)
    with client:
        eventually(lambda: held(mesh) == 0)


def test_closing_a_context_ends_what_waits_in_it(tasks):
    with RawClient(tasks) as client, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.call, 0, client.receive(0, device(1)))
        client.variable(0, ONE)
        client.leave()
        with fails("ABORTED"):
            waiting.result()


def test_only_the_clients_own_host_is_dialled(tasks):
    answer = pb.RecvTensorResponse(tensor=tensors.to_proto(ONE * 5)).SerializeToString()
    handlers = {"RecvTensor": grpc.unary_unary_rpc_method_handler(lambda request, call: answer)}
    service = grpc.method_handlers_generic_handler("tensorflow.WorkerService", handlers)
    own = grpc.server(ThreadPoolExecutor(1), [service])
    port = own.add_insecure_port(f"127.0.0.1:{free_port()}")
    own.start()
    elsewhere = f"127.0.0.2:{port}"
    with (
        socket.create_server(("127.0.0.2", port)) as bystander,
        RawClient(tasks, own_address=elsewhere, others={"other": [elsewhere]}) as client,
    ):
        client.call(0, request := client.receive(0, CLIENT))
        assert client.fetch(0, request.queue[0].operation.id) == 5
        with fails("INVALID_ARGUMENT", "can have no other servers"):
            client.call(0, client.receive(0, "/job:other/replica:0/task:0/device:CPU:0"))
        client.leave()
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    own.stop(0)


def test_bad_requests_are_refused(client):
    with fails("NOT_FOUND", "neither an op nor a function"):
        client.run(0, "absent")
    with fails("NOT_FOUND"):
        client.run(0, "_Adopt")
    with fails("UNIMPLEMENTED", "no kernel for PyFunc"):
        client.run(0, "PyFunc", token="pyfunc_0", Tin=[], Tout=[])
    with fails("INVALID_ARGUMENT", "must be .float32., but are .int32"):
        client.run(0, "Neg", np.array(1, np.int32), T=FLOAT)
    with fails("INVALID_ARGUMENT", "each update must add one"):
        client.call(0, pb.UpdateContextRequest(context_id=client.id, context_view_id=5))
    with fails("INVALID_ARGUMENT", "not a rendezvous key"):
        client.call(0, pb.RecvTensorRequest(rendezvous_key="key"))
    with fails("RESOURCE_EXHAUSTED", "repeats one value"):
        repeating = {"dtype": "DT_FLOAT", "tensor_shape": tensors.shape_to_proto([1 << 27]), "float_val": [1]}
        client.enqueue(0, send_tensor={"tensors": [repeating], "device_name": device(0)})


def test_damaged_requests_are_never_an_internal_error(client):
    handle, generator = client.variable(0, ONE), random.Random(0)
    operations = [
        client.operation(0, "AssignAddVariableOp", handle, ONE, dtype=FLOAT),
        client.operation(1, "ConcatV2", ONE[None], ONE[None], np.array(0, np.int32), T=FLOAT, N=2),
        client.operation(0, "VarHandleOp", dtype=FLOAT, shape=(), shared_name="w"),
    ]
    header, codes = pb.EnqueueRequest(context_id=client.id).SerializeToString(), set()
    for operation in operations * 100:
        raw = bytearray(pb.EnqueueRequest(queue=[{"operation": operation}]).SerializeToString())
        raw[generator.randrange(len(raw))] = generator.choice([0, 1, 2, 7, 20, 21, 127, 255])
        try:
            client.method(0, "Enqueue")(header + raw, timeout=60)
        except grpc.RpcError as error:
            codes.add(error.code().name)
            assert error.code().name not in ("INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED"), error
    assert "INVALID_ARGUMENT" in codes


def test_a_lost_worker_is_data_loss_even_with_state(server, mesh, client):
    safe, lost = client.variable(0, ONE), client.variable(1, ONE)
    await_workers(mesh, 2, replacing=server.signal_worker(mesh, 1))
    with fails("DATA_LOSS", "lost with its task's worker"):
        client.read(1, lost)
    assert client.read(0, safe) == client.read(1, client.variable(1, ONE, "new")) == 1


@pytest.mark.long
def test_the_ports_count_upward_and_need_a_flag_beyond_loopback():
    exposed = run_to_end("serve", "--listen", "127.0.0.1:0", "--tensorflow", "0.0.0.0:0", token="secret")
    assert exposed.returncode and "pass --allow-anonymous" in exposed.stderr
    with socket.create_server(("127.0.0.1", port := free_port())):
        second = run_to_end("serve", "--listen", "127.0.0.1:0", "--tensorflow", f"127.0.0.1:{port - 1}")
    assert second.returncode and f"cannot listen on 127.0.0.1:{port}" in second.stderr


@pytest.mark.parametrize("jobs", [{"ps": 3}, {"worker": 0}, {"a b": 1}, {"localhost": 1}])
def test_bad_jobs_are_refused(jobs):
    with refused("INVALID_ARGUMENT", "jobs"):
        fnmesh.local(workers=2, tensorflow=jobs)


def test_it_is_off_by_default(shared_mesh):
    with refused("FAILED_PRECONDITION", "tensorflow=True"):
        shared_mesh.cluster_spec()
