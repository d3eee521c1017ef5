"""Clients behind a real nginx, with its default limits and with the settings that the manual gives."""

import asyncio
import contextlib
import queue
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fnmesh
import fnmesh.aio
from fnmesh import op
from fnmesh.transport import retries
from fnmesh_protos.transport import shared_memory
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_server import limits
from tests.faults.nginx import Nginx, default_location, documented_location, needs_nginx
from tests.faults.proxy import Proxy
from tests.server.functions import ONE, register
from tests.server.support import PATIENCE, Gate, Server, free_port, refused

pytestmark = needs_nginx

LARGE = np.arange(1 << 19, dtype=np.float32)  # 2 MiB
MEDIUM = np.ones(12_500, np.int64)  # 100 kB
TOO_LARGE = r"a proxy at .* limits the size of a request.* `client_max_body_size 0`"
TIMEOUT_SECONDS = 3 * limits.HEARTBEAT_SECONDS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("--allow", tmp_path_factory.getbasetemp(), workers=1) as server:
        yield server


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model of 36 MB."""
    from tests.models import exports

    return exports.tables(tmp_path_factory.mktemp("models") / "tables", count=1, rows=35_000)


@pytest.fixture(autouse=True)
def as_if_distant(monkeypatch):
    """A client on the coordinator's machine would pass a model's files in shared memory."""
    monkeypatch.setattr(shared_memory, "probe", lambda: None)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def behind(server, tmp_path):
    """Starts nginx with a location block, and returns it and a client that connects through it."""
    with contextlib.ExitStack() as stack:

        def start(location):
            nginx = stack.enter_context(Nginx(tmp_path, server.address, location))
            return nginx, stack.enter_context(fnmesh.connect(nginx.address, namespace=uuid.uuid4().hex))

        yield start


def count(counter, padding):
    counter.assign_add(op.Max(padding, 0))
    return counter.read()


def count_after_gate(counter, gate):
    counter.assign_add(op.TestGate(ONE, gate))
    return counter.read()


def submit_gated(mesh, gate):
    counter = mesh.variable("gated", np.int64(0))
    call = register(mesh, count_after_gate, counter, b"").submit(counter, gate.path)
    gate.await_arrivals()
    return call


def check_many_calls(mesh):
    """Sends 8 MB in calls of 100 kB: some one at a time, and then the rest at once."""
    counter = mesh.variable("counter", np.int64(0))
    function = register(mesh, count, counter, MEDIUM)
    counts = [function(counter, MEDIUM) for _ in range(30)]
    counts += [call.result(PATIENCE) for call in [function.submit(counter, MEDIUM) for _ in range(50)]]
    assert counts == [[number] for number in range(1, 81)]


def check_model(model):
    assert model.signatures["serving_default"](ids=[34_999])["sum"] == [34_999]


def test_with_the_manuals_settings_nothing_is_cut(behind, model_path, gate):
    nginx, mesh = behind(documented_location())
    long_call = submit_gated(mesh, gate)
    check_many_calls(mesh)
    np.testing.assert_array_equal(mesh.run_op("Neg", LARGE)[0], -LARGE)
    register(mesh, lambda x: x + LARGE, LARGE)
    check_model(mesh.load(model_path))
    with refused("PERMISSION_DENIED", "ééé"):  # an error that fills the headers
        mesh.restore("memory://bucket/" + "é" * 3000 + "/checkpoint")
    gate.open()
    assert (long_call.result(PATIENCE), gate.arrivals) == ([1], 1)
    assert "[error]" not in nginx.log


def test_many_calls_pass_a_size_limit_in_order_and_cost_a_long_call_one_more_run(behind, gate):
    nginx, mesh = behind(default_location())
    (kept,) = register(mesh, lambda x: -x, ONE)(np.int64(7), keep=True)
    long_call = submit_gated(mesh, gate)
    check_many_calls(mesh)
    gate.open()
    assert long_call.result(PATIENCE) == [1]
    assert (nginx.log.count("too large"), mesh.read(kept)) == (1, -7)
    assert gate.arrivals <= 2


def test_what_is_over_a_size_limit_fails_alone_and_names_the_setting(behind, model_path):
    nginx, mesh = behind(default_location())
    for attempt in (
        lambda: mesh.variable("large", LARGE),
        lambda: register(mesh, lambda x: x + LARGE, LARGE),
        lambda: mesh.load(model_path),
    ):
        with refused("UNAVAILABLE", TOO_LARGE):
            attempt()
    assert nginx.log.count("too large") == 3 * retries.MAX_CUTS
    assert not (mesh.variables or mesh.functions or mesh.models)

    # An argument of exactly 1 MiB shares its stream with small calls.
    counter = mesh.variable("counter", np.int64(0))
    function = register(mesh, count, counter, MEDIUM)
    before, large, after = (function.submit(counter, np.ones(size, np.int64)) for size in (1, 1 << 17, 1))
    with refused("UNAVAILABLE", TOO_LARGE):
        large.result(PATIENCE)
    assert (before.result(PATIENCE), after.result(PATIENCE)) == ([1], [2])
    assert mesh.run_op("Fill", [1 << 21], 1.0)[0].sum() == 1 << 21
    check_model(mesh.load(model_path.as_uri()))


def test_the_asyncio_client_meets_a_size_limit_in_the_same_way(behind, model_path):
    nginx, blocking = behind(default_location())
    name = register(blocking, count, blocking.variable("counter", np.int64(0)), MEDIUM).name

    async def use():
        async with fnmesh.aio.connect(nginx.address, namespace=blocking.namespace) as mesh:
            counter = await mesh.variable("other", np.int64(0))
            counts = await asyncio.gather(*(mesh.submit(name, counter, MEDIUM) for _ in range(50)))
            assert counts == [[number] for number in range(1, 51)]
            with refused("UNAVAILABLE", TOO_LARGE):
                await mesh.variable("large", np.tile(LARGE, 8))
            with refused("UNAVAILABLE", TOO_LARGE):
                await mesh.load(model_path)

    asyncio.run(asyncio.wait_for(use(), PATIENCE))


def test_heartbeats_carry_a_call_and_a_load_past_the_timeouts(server, behind, model_path, gate):
    timeouts = f"grpc_read_timeout {TIMEOUT_SECONDS}s; client_body_timeout {TIMEOUT_SECONDS}s;"
    nginx, mesh = behind(default_location(timeouts))
    long_call = submit_gated(mesh, gate)
    with ThreadPoolExecutor() as threads:
        server.signal_worker(mesh, 0, signal.SIGSTOP)
        try:
            loading = threads.submit(mesh.load, model_path.as_uri())
            time.sleep(TIMEOUT_SECONDS + 1.5)
            assert not loading.done()
        finally:
            server.signal_worker(mesh, 0, signal.SIGCONT)
        check_model(loading.result())
    gate.open()
    assert (long_call.result(PATIENCE), gate.arrivals) == ([1], 1)
    assert "timed out" not in nginx.log


def test_a_request_that_outlasts_a_timeout_names_the_setting(server, behind, gate, tmp_path):
    _, mesh = behind(default_location("grpc_read_timeout 300ms;"))
    with server.connect(namespace=mesh.namespace) as direct:
        submit_gated(direct, gate)  # its lock holds up the others
        for attempt in (lambda: mesh.save(tmp_path / "checkpoint"), mesh.variables["gated"].read):
            with refused("UNAVAILABLE", "limits how long a request may take.*`grpc_read_timeout`"):
                attempt()


def test_a_proxy_without_its_coordinator_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fnmesh.mesh, "FIRST_CONTACT_SECONDS", 0)
    with (
        Nginx(tmp_path, f"127.0.0.1:{free_port()}", default_location()) as nginx,
        refused("UNAVAILABLE", "a proxy answers there"),
    ):
        fnmesh.connect(nginx.address)


def test_a_load_whose_connection_keeps_breaking_has_an_end(server, model_path, monkeypatch):
    monkeypatch.setattr(retries, "RESEND_SECONDS", 0.3)
    with Proxy(server.port) as proxy, fnmesh.connect(proxy.address, namespace=uuid.uuid4().hex) as mesh:
        with refused("UNAVAILABLE"):
            mesh.load(model_path, progress=lambda done, total: proxy.cut())
        assert not mesh.models


def test_a_client_that_asks_for_no_heartbeats_gets_none(server, gate):
    with server.connect(namespace=uuid.uuid4().hex) as mesh:
        long_call = submit_gated(mesh, gate)
        frames = queue.SimpleQueue()
        read = pb.CallRequest(namespace=mesh.namespace, read_variable={"name": "gated"})
        frames.put(pb.ClientFrame(tag=1, call=read, notice={"client_id": "old"}))
        frames.put(None)
        answers = mesh.transport.open("CallStream", iter(frames.get, None))
        time.sleep(1.2 * limits.HEARTBEAT_SECONDS)
        gate.open()
        assert [frame.WhichOneof("content") for frame in answers] == ["response"]
        assert long_call.result(PATIENCE) == [1]
