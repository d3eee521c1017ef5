"""A real nginx on loopback, as a gRPC reverse proxy in front of a coordinator."""

import contextlib
import os
import re
import shutil
import socket
import subprocess

import pytest

from tests.server.support import ROOT, eventually, free_port

PROGRAM = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
needs_nginx = pytest.mark.skipif(PROGRAM is None, reason="nginx is not installed")

_CONFIG = """
daemon off;
master_process off;
{user}
pid nginx.pid;
error_log error.log info;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen {address} http2;
        {location}
    }}
}}
"""


def documented_location():
    """Returns the block that the manual gives."""
    (block,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    return block


def default_location(settings=""):
    return f"location / {{ grpc_pass grpc://127.0.0.1:7420; {settings} }}"


class Nginx:
    def __init__(self, folder, upstream, location):
        self._folder, self._port = folder, free_port()
        self.address = f"127.0.0.1:{self._port}"
        location = location.replace("127.0.0.1:7420", upstream)
        # Under root, nginx looks up its default group, which some systems lack.
        user = "user root;" if os.geteuid() == 0 else ""
        (folder / "nginx.conf").write_text(_CONFIG.format(user=user, address=self.address, location=location))

    def __enter__(self):
        self._process = subprocess.Popen(
            [PROGRAM, "-p", self._folder, "-c", "nginx.conf", "-e", "error.log"], stderr=subprocess.DEVNULL
        )
        eventually(self._listens)
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    @property
    def log(self):
        return (self._folder / "error.log").read_text()

    def _listens(self):
        assert self._process.poll() is None, self.log
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
            return True
