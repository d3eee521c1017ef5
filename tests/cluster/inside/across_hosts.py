"""A coordinator and two joined workers on three hosts, with TLS, and links that can be cut."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import fnmesh
from fnmesh.transport.socket_stream import SocketStream
from tests.cluster.inside.hosts import GATEWAY, TOKEN, certify
from tests.cluster.inside.load import Load
from tests.server.certificates import flags
from tests.server.functions import add, register
from tests.server.support import (
    FIRST,
    SECOND,
    await_workers,
    command,
    eventually,
    long_test,
    refused,
)
from tests.server.test_staging import watching


class Site:
    def __init__(self, stack, network, folder, *args):
        self.center, *self.hosts = (stack.enter_context(network.host()) for _ in range(3))
        tls = certify(folder / "tls", f"IP:{self.center.address}")
        self._security = (*flags(tls), "--mutual-tls")
        *_, self.address = self.center.serve("--workers", 0, "--listen", "0.0.0.0:0", *self._security, *args)
        for task, host in enumerate(self.hosts):
            host.hide(folder / "state")
            host.start(*self.worker_command(host, task))
        self.mesh = stack.enter_context(fnmesh.connect(self.address, token=TOKEN, tls=tls))
        await_workers(self.mesh, 2)

    def worker_command(self, host, task):
        addresses = ("--listen", "0.0.0.0:7422", "--advertise", f"{host.address}:7422")
        return command("worker", "--join", self.address, "--task", task, *addresses, *self._security)


@pytest.fixture(scope="module")
def shared_site(network, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(stack, network, tmp_path_factory.mktemp("site"))


@pytest.fixture
def site(shared_site):
    """Without `--state`."""
    await_workers(shared_site.mesh, 2)
    for variable in list(shared_site.mesh.variables.values()):
        variable.delete()
    return shared_site


@pytest.fixture
def durable_site(network, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(stack, network, tmp_path, "--state", tmp_path / "state")


def test_large_tensors_cross_without_shared_memory(site):
    value = np.arange(1 << 21, dtype=np.int64)
    first, second = (site.mesh.variable(device, value, device=device) for device in (FIRST, SECOND))
    function = register(site.mesh, lambda a, b: add(b, a.read()), first, second)
    np.testing.assert_array_equal(function(first, second)[0], 2 * value)
    for host in site.hosts:
        assert "memfd:fnmesh" not in Path(f"/proc/{host.workers()[0].pid}/maps").read_text()


@pytest.mark.parametrize("is_in_reach", [True, False])
def test_large_tensors_are_staged_over_tls(site, is_in_reach):
    value, transport = np.arange(1 << 21, dtype=np.int64), site.mesh.transport
    assert not eventually(transport.endpoints.current).is_local
    with contextlib.ExitStack() as stack, watching("upload") as uploads, watching("fetch") as fetches:
        if not is_in_reach:
            site.hosts[0].run("ip", "route", "add", "blackhole", GATEWAY)
            stack.callback(site.hosts[0].run, "ip", "route", "delete", "blackhole", GATEWAY)
        np.testing.assert_array_equal(site.mesh.run_op("Neg", value)[0], -value)
    assert len(uploads) == len(fetches) == 1
    assert bool(transport._sockets._ports._out_of_reach) != is_in_reach
    total = site.mesh.variable("total", np.int64(0))
    assert register(site.mesh, add, total, np.int64(1)).submit(total, np.int64(1)).result() == [1]
    assert isinstance(transport._small._newest, SocketStream)


@pytest.mark.parametrize(
    ("kind", "timeout", "code"),
    [
        ("site", 3, "DEADLINE_EXCEEDED"),
        pytest.param("site", None, "UNAVAILABLE", marks=long_test),
        pytest.param("durable_site", None, "UNAVAILABLE", marks=long_test),
    ],
)
def test_a_cut_between_two_workers_fails_only_the_calls_that_cross_it(request, kind, timeout, code):
    site = request.getfixturevalue(kind)
    alone = site.mesh.variable("alone", np.int64(7), device=SECOND)
    with Load(site.mesh, timeout) as load:
        load.await_progress()
        with site.hosts[0].cut_off_from(site.hosts[1]):
            load.await_error()
            assert alone.read() == 7
        load.await_progress()
    assert {error.code.name for error in load.errors} == {code}
    load.assert_each_acknowledged_call_counted_once()


def test_a_worker_that_was_cut_off_and_replaced_never_owns_its_variables_again(durable_site, network):
    site, old = durable_site, durable_site.hosts[1]
    with network.host() as new, Load(site.mesh, timeout=5) as load:
        load.await_progress()
        with old.cut_off_from(site.center):
            # It is refused until the old one has been given up.
            new.start(*site.worker_command(new, 1))
            load.await_error()
            load.await_progress()
        load.await_progress()
        new.kill()
        load.await_progress()  # on the old one again, which must have been reloaded
    assert {error.code.name for error in load.errors} <= {"DEADLINE_EXCEEDED", "UNAVAILABLE"}
    load.assert_each_acknowledged_call_counted_once()


@long_test
def test_without_state_a_worker_that_was_cut_off_returns_empty(site):
    with Load(site.mesh) as load:
        load.await_progress()
        with site.hosts[1].cut_off_from(site.center):
            load.await_error()
        await_workers(site.mesh, 2)
    assert {error.code.name for error in load.errors} <= {"UNAVAILABLE", "DATA_LOSS"}
    assert load.a.read() == -len(load.balances)
    with refused("DATA_LOSS"):
        load.b.read()
    load.b.delete()
    assert site.mesh.variable("b", np.int64(5), device=SECOND).read() == 5
