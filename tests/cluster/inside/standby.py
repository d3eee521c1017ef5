"""Starts what the files in `deploy/standby` start, and takes the leader's host off the network.

A PostgreSQL on the test's own address stands in for the database's container.
"""

import contextlib

import numpy as np
import pytest
import yaml

import fnmesh
from tests.cluster import manifests
from tests.cluster.inside import deployments
from tests.cluster.inside.hosts import GATEWAY, TOKEN, certify
from tests.postgres import Postgres, run
from tests.server.functions import Accounts, move
from tests.server.support import await_workers, eventually


@pytest.fixture
def platform(network, tmp_path):
    with contextlib.ExitStack() as stack:
        run(stack.enter_context(Postgres(GATEWAY, 5432)).url, "CREATE DATABASE fnmesh")
        platform = deployments.Platform(stack, network, tmp_path)
        platform.coordinators = [platform.host(), platform.host()]
        with (tmp_path / "hosts").open("a") as file:
            print(GATEWAY, "database fnmesh-database", file=file)
            for index, host in enumerate(platform.coordinators):
                print(
                    host.address,
                    f"coordinator-{index} fnmesh-coordinator-{index}.fnmesh-coordinator",
                    file=file,
                )
        names = (f"DNS:fnmesh-coordinator-{index}.fnmesh-coordinator" for index in range(2))
        addresses = (f"IP:{host.address}" for host in platform.coordinators)
        platform.tls = certify(tmp_path / "fnmesh-tls", *names, *addresses)
        yield platform


def survive_the_loss_of_the_leader(platform, tls=None):
    def connect():
        with contextlib.suppress(fnmesh.Error):
            addresses = ",".join(f"{host.address}:7420" for host in platform.coordinators)
            return fnmesh.connect(addresses, token=TOKEN, tls=tls)

    with eventually(connect) as mesh:
        await_workers(mesh, 2)
        accounts = Accounts(mesh)
        transfer = accounts.bind(move, np.int64(0))
        transfer(30).result()
        (leader,) = (
            host for host in platform.coordinators if host.address in mesh.transport.channels.address
        )
        leader.unplug()
        assert transfer(10).result() == [40]
        assert accounts.read() == (60, 40)
    (successor,) = set(platform.coordinators) - {leader}
    return successor


def test_compose(platform):
    services = yaml.safe_load(manifests.compose_config(TOKEN, "standby/compose.yaml").stdout)["services"]
    hosts = [*platform.coordinators, platform.host(), platform.host()]
    for host, name in zip(hosts, ("coordinator-0", "coordinator-1", "worker-0", "worker-1")):
        command = manifests.image_command(services[name]["command"])
        platform.start(host, command, services[name]["environment"], {})
    _, *check = services["coordinator-0"]["healthcheck"]["test"]
    for host in platform.coordinators:
        eventually(lambda host=host: platform.start(host, check, {}, {}).wait() == 0)
    survive_the_loss_of_the_leader(platform)


def test_kubernetes(platform):
    found = manifests.objects("standby/kubernetes")
    for name, hosts in (
        ("fnmesh-database", []),
        ("fnmesh-worker", [platform.host(), platform.host()]),
        ("fnmesh-coordinator", platform.coordinators),
    ):
        spec = found["StatefulSet", name]["spec"]
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        deployments.assert_service_reaches(found["Service", spec["serviceName"]], spec["template"], container)
        for index, host in enumerate(hosts):
            platform.start_container(host, pod, container, index)
    deployments.assert_service_reaches(found["Service", "fnmesh"], spec["template"], container)
    deployments.await_probes(survive_the_loss_of_the_leader(platform, platform.tls), container)
