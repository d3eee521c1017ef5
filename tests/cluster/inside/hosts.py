"""Machines made of namespaces, each with its own address, processes and mounts, joined by a bridge."""

import contextlib
import itertools
import os
import shutil
import subprocess

import psutil

import fnmesh
from fnmesh_protos.settings import READY_PREFIX
from tests.cluster.isolation import OWN_PROCESSES
from tests.server.support import command, environment, eventually, is_gone

TOKEN = "for-this-test"
GATEWAY = "10.0.0.1"  # the test's own address


class Network:
    def __init__(self):
        self._numbers = itertools.count(2)
        _ip("link add name hub type bridge")
        _ip(f"address add {GATEWAY}/24 dev hub")
        # A bridge would otherwise borrow a port's address, and change it when that host goes.
        _ip("link set hub address 02:00:00:00:00:01 up")

    def host(self):
        return Host(next(self._numbers))


class Host:
    def __init__(self, number):
        self.address, self._port = f"10.0.0.{number}", f"port{number}"
        self._processes = []
        self._keeper = subprocess.Popen(
            ["unshare", "--net", *OWN_PROCESSES, "sh", "-c", "echo; sleep infinity & wait"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it complains when its child is killed
        )
        with self._keeper.stdout as ready:
            ready.readline()
        (self._init,) = psutil.Process(self._keeper.pid).children()
        self.pid = self._init.pid
        self._namespace = os.readlink(f"/proc/{self._init.pid}/ns/net")
        _ip(f"link add name {self._port} type veth peer name eth0 netns {self._init.pid}")
        _ip(f"link set {self._port} master hub up")
        for step in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            self.run("ip", *step.split())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def run(self, *args, **options):
        return subprocess.run(self._entering(args), **{"check": True, "env": environment(TOKEN), **options})

    def start(self, *args, **options):
        process = subprocess.Popen(self._entering(args), **{"env": environment(TOKEN), **options})
        self._processes.append(process)
        return process

    def serve(self, *args, **options):
        """Starts a coordinator, and returns it, once it is ready, with the port that it took."""
        started = self.start(*command("serve", *args), stdout=subprocess.PIPE, text=True, **options)
        with started.stdout as output:
            line = output.readline()
        assert line.startswith(READY_PREFIX)
        (coordinator,) = psutil.Process(started.pid).children()
        return started, coordinator, f"{self.address}:{line.rpartition(':')[2].strip()}"

    def hide(self, folder):
        """Gives the host an empty folder of its own in place of this one."""
        os.makedirs(folder, exist_ok=True)
        self.run("mount", "-t", "tmpfs", "none", folder)

    def learn_names(self, hosts_file):
        self.run("mount", "--bind", hosts_file, "/etc/hosts")

    def workers(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_here = os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace
                if is_here and "fnmesh_worker" in process.cmdline():
                    found.append(process)
        return found

    @contextlib.contextmanager
    def cut_off_from(self, other):
        """Packets between the two vanish without a word to either, as with a broken cable."""
        for host, peer in ((self, other), (other, self)):
            host.run("ip", "neighbour", "replace", peer.address, "lladdr", "02:00:00:00:00:ff", "dev", "eth0")
        try:
            yield
        finally:
            for host, peer in ((self, other), (other, self)):
                host.run("ip", "neighbour", "delete", peer.address, "dev", "eth0")

    def unplug(self):
        _ip(f"link set {self._port} down")

    def kill(self):
        """The kernel ends all of a namespace's processes with its first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        for process in (*self._processes, self._keeper):
            process.wait()
        eventually(lambda: is_gone(self._init))

    def _entering(self, args):
        namespaces = ("--net", "--pid", "--mount", f"--wd={os.getcwd()}")
        return ["nsenter", "--target", str(self._init.pid), *namespaces, *map(str, args)]


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def certify(folder, *names):
    """Makes the files of a Kubernetes TLS secret: one certificate, which is its own authority."""
    folder.mkdir(exist_ok=True)
    tls = fnmesh.TLS(folder / "ca.crt", folder / "tls.crt", folder / "tls.key")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=fnmesh"
    files = ["-addext", f"subjectAltName={','.join(names)}", "-keyout", tls.key, "-out", tls.cert]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    shutil.copy(tls.cert, tls.ca)
    return tls
