"""Starts what the files in `deploy/` start, with a host for each container or pod, and temporary volumes."""

import contextlib
import os
import re
import shutil
import socket
import ssl
import sys
import tempfile
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import numpy as np
import pytest
import yaml

import fnmesh
from tests.cluster import manifests
from tests.cluster.inside.hosts import TOKEN, certify
from tests.server.functions import Accounts, move
from tests.server.support import PATIENCE, await_workers, environment, eventually, long_test

SECRETS = {
    ("fnmesh-token", "token"): TOKEN,
    ("fnmesh-database", "password"): "secret",
    ("ray-token", "token"): "0123456789abcdef",
}


class Platform:
    """What Docker or Kubernetes would do. The first host bears the service's name."""

    def __init__(self, stack, network, folder):
        self._stack, self._network, self.folder = stack, network, folder
        self.front = stack.enter_context(network.host())
        self._names = folder / "hosts"
        self._names.write_text(f"127.0.0.1 localhost\n{self.front.address} fnmesh coordinator\n")
        self.tls = certify(folder / "fnmesh-tls", "DNS:fnmesh", f"IP:{self.front.address}")

    def host(self):
        host = self._stack.enter_context(self._network.host())
        host.learn_names(self._names)
        return host

    def start(self, host, command, variables, volumes):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        if volumes:
            mounted = re.compile(f"(?<==)({'|'.join(volumes)})(?=/)")
            command = [mounted.sub(lambda found: str(volumes[found[0]]), word) for word in command]
        return host.start(*command, env=environment() | {"PATH": path} | variables)

    def start_container(self, host, pod, container, index=0, command=None):
        fields = {"status.podIP": host.address, "metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
        variables = {entry["name"]: _value_of(entry, fields) for entry in container["env"]}
        secrets = {
            item["name"]: item["secret"]["secretName"] for item in pod.get("volumes", []) if "secret" in item
        }
        volumes = {
            mount["mountPath"]: self.folder / secrets[mount["name"]]
            if mount["name"] in secrets
            else tempfile.mkdtemp(dir=self.folder)
            for mount in container.get("volumeMounts", [])
        }
        command = command or manifests.image_command(container["args"])
        words = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in command]
        return self.start(host, words, variables, volumes)

    def use_mesh(self, tls=None):
        def connect():
            with contextlib.suppress(fnmesh.Error):
                return fnmesh.connect(f"{self.front.address}:7420", token=TOKEN, tls=tls)

        with eventually(connect) as mesh:
            await_workers(mesh, 2)
            accounts = Accounts(mesh)
            accounts.bind(move, np.int64(0))(30).result()
            assert accounts.read() == (70, 30)


def _value_of(entry, fields):
    match entry:
        case {"valueFrom": {"secretKeyRef": secret}}:
            return SECRETS[secret["name"], secret["key"]]
        case {"valueFrom": {"fieldRef": field}}:
            return fields[field["fieldPath"]]
    return entry["value"]


def await_probes(host, container):
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}

    def passes(probe):
        action = probe.get("httpGet") or probe["tcpSocket"]
        address = (host.address, ports.get(action["port"], action["port"]))
        with contextlib.suppress(OSError):
            if "tcpSocket" in probe:
                return socket.create_connection(address).close() is None
            assert action["scheme"] == "HTTPS"
            # The kubelet checks no certificate either.
            connection = HTTPSConnection(*address, context=ssl._create_unverified_context())
            with contextlib.closing(connection):
                connection.request("GET", action["path"])
                return connection.getresponse().status == 200

    probes = [probe for name, probe in container.items() if name.endswith("Probe")]
    eventually(lambda: probes and all(map(passes, probes)))


def assert_service_reaches(service, template, container):
    assert {port["port"] for port in service["spec"]["ports"]} <= {
        port["containerPort"] for port in container["ports"]
    }
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()


@pytest.fixture
def platform(network, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Platform(stack, network, tmp_path)


def test_the_images_own_command(platform):
    volumes = {"/var/lib/fnmesh": platform.folder}
    assert platform.start(platform.front, manifests.image_command(), {}, volumes).wait(PATIENCE) == 1
    platform.start(platform.front, manifests.image_command(), {"FNMESH_TOKEN": TOKEN}, volumes)
    platform.use_mesh()
    assert (platform.folder / "state" / "journal.db").exists()


@pytest.fixture
def services(platform):
    """Compose's, with those of the default profile started."""
    services = yaml.safe_load(manifests.compose_config(TOKEN).stdout)["services"]
    for name, service in services.items():
        if "profiles" in service:
            continue
        host = platform.front if name == "coordinator" else platform.host()
        command = manifests.image_command(service["command"])
        platform.start(host, command, service["environment"], {"/var/lib/fnmesh": platform.folder})
    return services


def test_compose(platform, services):
    platform.use_mesh()
    _, *check = services["coordinator"]["healthcheck"]["test"]
    assert platform.start(platform.front, check, {}, {}).wait(PATIENCE) == 0


@long_test
@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
def test_the_prometheus_of_compose_scrapes_the_mesh(platform, services):
    host, service = platform.host(), services["prometheus"]
    host.hide("/run")
    host.run("mkdir", "/run/secrets")
    volumes = {"/prometheus": platform.folder, "/etc/prometheus": manifests.DEPLOY / "prometheus"}
    platform.start(host, service["entrypoint"], service["environment"], volumes)

    def health():
        with (
            contextlib.suppress(OSError),
            contextlib.closing(HTTPConnection(host.address, 9090)) as connection,
        ):
            connection.request("GET", "/api/v1/targets")
            return connection.getresponse().read()

    eventually(lambda: b'"health":"up"' in (health() or b""))


def test_kubernetes(platform):
    found, started = manifests.objects("kubernetes"), []
    for name in ("fnmesh-worker", "fnmesh-coordinator"):
        spec = found["StatefulSet", name]["spec"]
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        assert_service_reaches(found["Service", spec["serviceName"]], spec["template"], container)
        for index in range(spec["replicas"]):
            host = platform.front if container["name"] == "coordinator" else platform.host()
            platform.start_container(host, pod, container, index)
            started.append((host, container))
    for host, container in started:
        await_probes(host, container)
    platform.use_mesh(platform.tls)


@long_test
def test_kuberay(platform):
    pytest.importorskip("ray")

    def start_node(host, group, role):
        pod = group["template"]["spec"]
        options = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        # The operator writes the command, and adds the pod's memory.
        command = ["ray", "start", role, f"--node-ip-address={host.address}", *options]
        sizes = ["--memory=8589934592", "--object-store-memory=80000000"]
        host.hide(f"{os.environ['RAY_TMPDIR']}/ray")
        return platform.start_container(host, pod, pod["containers"][0], command=command + sizes)

    head, group = manifests.ray_groups()
    pod = head["template"]["spec"]
    node, coordinator = pod["containers"]
    assert start_node(platform.front, head, "--head").wait() == 0
    hosts = [platform.host() for _ in range(group["replicas"])]
    joining = [start_node(host, group, f"--address={platform.front.address}:6379") for host in hosts]
    assert not any(process.wait() for process in joining)
    platform.start_container(platform.front, pod, coordinator)
    for container in (node, coordinator):
        await_probes(platform.front, container)
    platform.use_mesh(platform.tls)
    for host in hosts:
        await_probes(host, group["template"]["spec"]["containers"][0])
        assert len(host.workers()) == 1
    head["template"]["metadata"]["labels"]["ray.io/cluster"] = "fnmesh"  # as the operator does
    assert_service_reaches(manifests.objects("kuberay")["Service", "fnmesh"], head["template"], coordinator)
