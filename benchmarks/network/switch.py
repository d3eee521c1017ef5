"""A switch that delays packets, for kernels that have no netem. Each host is plugged in by a TUN device."""

import fcntl
import multiprocessing
import os
import select
import socket
import struct
import subprocess
import time
from collections import deque

from fnmesh_protos import buffers
from tests.cluster.inside.hosts import GATEWAY

# The devices take TCP's segments 64 KiB at a time, as a network card does. Each has a header of 10 bytes.
_TUNSETIFF, _TUN_WITH_OFFLOAD_HEADER = 0x400454CA, 0x5001
_TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTS = 0x400454D0, 0x3
_HEADER_BYTES, _MAX_BYTES = 10, 1 << 17
_DESTINATION = slice(_HEADER_BYTES + 16, _HEADER_BYTES + 20)  # in an IPv4 header


class Switch:
    """Joins this namespace and some hosts. Their packets take it in place of the bridge while it is on."""

    def __init__(self, hosts):
        self._runners = {GATEWAY: lambda *args: subprocess.run(args, check=True)}
        self._runners |= {host.address: host.run for host in hosts}
        pids = {host.address: host.pid for host in hosts}
        ports = {address: _plug_in(pids.get(address)) for address in reversed(self._runners)}
        for run in self._runners.values():
            run("ip", "link", "set", "wire", "txqueuelen", "1000", "up")
        processes = multiprocessing.get_context("fork")
        self._delay, self._bytes = processes.RawValue("d"), processes.RawArray("q", len(ports))
        self._addresses = list(ports)
        forwarding = processes.Process(target=self._forward, args=[ports], daemon=True)
        forwarding.start()
        self.close = forwarding.kill

    def turn_on(self, delay, gigabits):
        """`delay` is in seconds, each way, and each host sends at most `gigabits` a second."""
        self._delay.value = delay
        for address, run in self._runners.items():
            run(*f"tc qdisc replace dev wire root tbf rate {gigabits}gbit burst 256k limit 16m".split())
            run(*f"ip route replace {GATEWAY[:-1]}0/25 dev wire src {address}".split())

    def bytes_sent(self):
        """Returns each host's total, by its address."""
        return dict(zip(self._addresses, self._bytes))

    def _forward(self, ports):
        buffers.keep_freed_memory()
        by_destination = {socket.inet_aton(address): port for address, port in ports.items()}
        sources, travelling = list(ports.values()), deque()
        while True:
            wait = max(0, travelling[0][0] - time.perf_counter()) if travelling else None
            for port in select.select(sources, [], [], wait)[0]:
                packet = os.read(port, _MAX_BYTES)
                self._bytes[sources.index(port)] += len(packet) - _HEADER_BYTES
                travelling.append((time.perf_counter() + self._delay.value, packet))
            while travelling and travelling[0][0] <= time.perf_counter():
                _, packet = travelling.popleft()
                if destination := by_destination.get(packet[_DESTINATION]):
                    os.write(destination, packet)


def _plug_in(pid):
    """Makes a device in the namespace of a process, or else in this one, and returns its other end."""
    port = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH", b"wire", _TUN_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(port, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTS)
    if pid:
        subprocess.run(["ip", "link", "set", "wire", "netns", str(pid)], check=True)
    return port
